"""When the host launched each recorded kernel. The kernels stand in the order in which they started."""

import numpy as np

from kerbitat.cost.costs import Bools, Floats, Ints
from kerbitat.record import HostCall
from kerbitat.simulate.arrays import floats, positions_by_value, running_min_from

IDLE_US = 10.0  # chosen: a kernel that starts this long after the one before it was not waiting in the queue
_OVERTAKING_US = 1000.0  # chosen: launches this close together compete for the GPU as one batch of work


def launch_times(host_calls: list[HostCall], launch: Ints, stream: Ints, start_us: Floats, end_us: Floats) -> Floats:
    """When each kernel's launch call began. `launch` is that call's index, or -1 where it was not recorded."""
    is_recorded = launch >= 0
    if not is_recorded.any():
        return start_us.copy()
    launch_calls = [host_calls[index] for index in launch[is_recorded].tolist()]
    launched_us = np.full(len(launch), np.nan)
    launched_us[is_recorded] = floats(launch_calls, "start_us")
    if not is_recorded.all():
        for items in positions_by_value(stream).values():
            launched_us[items] = _filled_in(launched_us[items], start_us[items], end_us[items])
    return launched_us


def _filled_in(launched_us: Floats, start_us: Floats, end_us: Floats) -> Floats:
    """One stream's launches, with a guess for each that is NaN.

    A kernel that found its stream idle was launched as it started, and any other together with the kernel before it.
    None was launched after the next launch that is recorded.
    """
    is_recorded = ~np.isnan(launched_us)
    previous_end_us = np.append(-np.inf, end_us[:-1])
    found_idle = start_us - previous_end_us > IDLE_US
    own_guess_us = np.where(found_idle, start_us, -np.inf)
    earliest_us = np.maximum.accumulate(np.where(is_recorded, launched_us, own_guess_us))
    latest_us = running_min_from(np.where(is_recorded, launched_us, np.inf))
    return np.where(is_recorded, launched_us, np.minimum(earliest_us, latest_us))


def with_overtaken_deferred(launched_us: Floats, stream: Ints, computes: Bools) -> Floats:
    """The GPU may take kernels from several streams out of turn. One that was overtaken counts as launched later.

    cuDNN, for one, spreads a grouped convolution over streams that then run one at a time.
    """
    if (stream == stream[0]).all():
        return launched_us
    overtaker_us = np.maximum.accumulate(np.where(computes, launched_us, -np.inf))
    is_deferred = computes & (overtaker_us - launched_us < _OVERTAKING_US)
    deferred_us = np.where(is_deferred, overtaker_us, launched_us)
    # Whatever follows a deferred kernel on its stream stays behind it.
    for items in positions_by_value(stream).values():
        deferred_us[items] = np.maximum.accumulate(deferred_us[items])
    return deferred_us
