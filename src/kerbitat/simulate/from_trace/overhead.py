"""The host's own work in a recorded step: its time less its waits for the GPU, and less the profiler's overhead.

The step is cut into intervals at the times that the schedule needs: each launch, each wait, and its end. In each one,

    work     = max(recorded - overhead, _LEAST_KEPT * recorded),  where `recorded` is without waits
    overhead = near * (busy_share + slow_share * ln(slowness))
             + in_calls * api_share
             + ops * op_us + tensors * tensor_us + launches * launch_us
             + near * start_share, up to the first launch, and start_us once
             + what recording Python's calls has added

with the fitted constants of `Overhead`. The overhead arises at events, which are the starts of ops and of CUDA calls,
so `near` is only the time close before one. Loading data, a long op on the CPU or a sleep has no events inside it, and
keeps its length.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import structs

from kerbitat.cost.costs import Floats, Ints
from kerbitat.record import Profile
from kerbitat.simulate.arrays import floats, ints
from kerbitat.simulate.constants import Overhead
from kerbitat.simulate.from_trace.host_calls import HostCalls
from kerbitat.simulate.from_trace.steps import Step
from kerbitat.simulate.spans import Spans

# Chosen. `Overhead` was fitted with them, so a change needs a refit.
_NEAR_EVENT_US = 100.0  # on a host of the usual speed
_LEAST_KEPT = 0.2  # of an interval's recorded time
_LEAST_LAUNCHES = 20  # Fewer do not tell a host's speed.
_LEAST_SLOWNESS = 0.1

_MOST_SLOWNESS = 1.8  # measured: that of the slowest host in the fit
_IDLE_STRETCH_US = 3000.0  # chosen: longer than any pause of autograd or an optimizer between two ops

# Chosen, for recordings with other options than those of the fit.
_SHARE_WITHOUT_SHAPES = 0.85  # of the overhead near events
_SHARE_WITHOUT_OPS = 0.3
_PYTHON_EVENT_US = 0.6  # what `with_stack` adds for each Python call

_TINY_US = 1e-9  # keeps a division finite


@dataclass(frozen=True)
class HostWork:
    """The host's time in each of the step's intervals, and the amount there of each cause of overhead."""

    recorded_us: Floats  # without waits
    causes: Floats  # [intervals, fields of Overhead] what each constant is multiplied by
    python_us: Floats  # the overhead of recording Python's calls
    idle_us: float  # in long stretches without events, over the whole step
    slowness: float  # the length of this host's launch calls over that of the usual ones

    def done_us(self, overhead: Overhead) -> Floats:
        """The host's unprofiled work up to the end of each interval."""
        overhead_us = self.causes @ np.array(structs.astuple(overhead)) + self.python_us
        work_us = np.maximum(self.recorded_us - overhead_us, _LEAST_KEPT * self.recorded_us)
        return np.cumsum(work_us)


class _Ops(NamedTuple):
    start_us: Floats
    tensors: Floats  # how many tensors' shapes were recorded with each


def host_work(
    profile: Profile, step: Step, calls: HostCalls, interval_ends_us: Floats, usual_launch_us: float
) -> HostWork:
    """`interval_ends_us` are sorted, and the last is the end of the step."""
    slowness = _slowness(calls, usual_launch_us)
    bounded_slowness = np.clip(slowness, 1.0, _MOST_SLOWNESS)
    ops = _ops_on(calls.threads, profile, step)
    call_start_us = calls.start_us[calls.driving]
    calling_or_waiting = Spans(call_start_us, calls.end_us[calls.driving]) | calls.waiting

    def in_each_interval(spans: Spans) -> Floats:
        return np.diff(spans.covered_before(interval_ends_us), prepend=0.0)

    waited_us = in_each_interval(calls.waiting)
    in_calls_us = in_each_interval(calling_or_waiting) - waited_us
    recorded_us = np.maximum(np.diff(interval_ends_us, prepend=step.begin_us) - waited_us, 0.0)

    # A stretch is the time from one event to the next, less that in calls and waits. The step's end closes the last.
    event_us = np.sort(np.concatenate([ops.start_us, call_start_us, interval_ends_us[-1:]]), kind="stable")
    stretch_us = np.diff(event_us - calling_or_waiting.covered_before(event_us), prepend=step.begin_us)
    near_each_event_us = np.clip(stretch_us, 0, _NEAR_EVENT_US * bounded_slowness)
    near_so_far_us = np.append(0.0, np.cumsum(near_each_event_us))
    events_so_far = np.searchsorted(event_us, interval_ends_us, side="right")
    near_us = np.diff(near_so_far_us[events_so_far], prepend=0.0) * _share_for_options(ops)

    def count(times_us: Floats, weights: Floats | None = None) -> Floats:
        """By interval. Each thing costs less on a fast host; what it costs more on a slow one is in `slow_share`."""
        intervals = len(interval_ends_us)
        interval = np.minimum(np.searchsorted(interval_ends_us, times_us), intervals - 1)
        return np.bincount(interval, weights, minlength=intervals).astype(float) * min(slowness, 1.0)

    first_launch_interval = np.searchsorted(interval_ends_us, step.launched_us[0])
    is_at_start = np.arange(len(interval_ends_us)) <= first_launch_interval
    cause_of = {
        "busy_share": near_us,
        "slow_share": near_us * np.log(bounded_slowness),
        "api_share": in_calls_us,
        "op_us": count(ops.start_us),
        "tensor_us": count(ops.start_us, weights=ops.tensors),
        "launch_us": count(calls.start_us[calls.launching]),
        "start_us": count(step.launched_us[:1]),
        "start_share": near_us * is_at_start,
    }
    return HostWork(
        recorded_us=recorded_us,
        causes=np.column_stack([cause_of[constant] for constant in Overhead.__struct_fields__]),
        python_us=_python_overhead_us(profile, step, slowness, near_us),
        idle_us=float(stretch_us[stretch_us > _IDLE_STRETCH_US].sum()),
        slowness=slowness,
    )


def _slowness(calls: HostCalls, usual_launch_us: float) -> float:
    launch_us = (calls.end_us - calls.start_us)[calls.launching]
    if len(launch_us) < _LEAST_LAUNCHES:
        return 1.0
    median_us = float(np.median(launch_us))
    if not median_us:  # The trace's clock is too coarse to tell.
        return 1.0
    return max(_LEAST_SLOWNESS, median_us / usual_launch_us)


def _ops_on(threads: Ints, profile: Profile, step: Step) -> _Ops:
    is_on_threads = np.isin(ints(step.ops, "thread"), threads)
    tensors_of_call = np.array([sum(map(len, call.tensors)) for call in profile.calls], float)
    call_of_op = ints(step.ops, "call")[is_on_threads]
    return _Ops(start_us=floats(step.ops, "start_us")[is_on_threads], tensors=tensors_of_call[call_of_op])


def _share_for_options(ops: _Ops) -> float:
    """How much of the overhead near events there is with the options that the profiler was given."""
    if ops.tensors.any():
        return 1.0
    return _SHARE_WITHOUT_SHAPES if len(ops.start_us) else _SHARE_WITHOUT_OPS


def _python_overhead_us(profile: Profile, step: Step, slowness: float, near_us: Floats) -> Floats:
    """A profile keeps only the number of Python's calls. They are taken to lie where the other events do."""
    events_in_step = profile.python_events * len(step.ops) / max(1, len(profile.ops))
    total_us = events_in_step * _PYTHON_EVENT_US * slowness
    return total_us * near_us / max(near_us.sum(), _TINY_US)
