"""Which part of a recording is the step, as arrays."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from kerbitat.cost.costs import Floats, Ints
from kerbitat.errors import InputError
from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.record import HostCall, Kernel, Op, Profile
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE, TRANSFER

IDLE_US = 10.0  # a kernel that starts this long after the one before it was not waiting in the queue
_OVERTAKEN_US = 1000.0  # between launches that still compete for the GPU as one batch of work
_SHORTEST_US = 0.01  # old traces round short kernels to nothing
_START = attrgetter("start_us")

_SEVERAL_DEVICES = NoticeKind(
    "several_devices",
    Weight.MINOR,
    "The recording holds devices {devices}. This is the step of the busiest, device {device}; choose another with "
    "--device.",
)
_STEPS_DIFFER = NoticeKind(
    "recorded_steps_differ",
    Weight.MAJOR,
    "The recorded steps differ: their mean is {ratio:.2f} times the typical one that is predicted. If the long ones "
    "recur, as with gradient accumulation, use --step all for their sum.",
)


def floats(events: Sequence[Any], name: str) -> Floats:
    return np.fromiter(map(attrgetter(name), events), np.float64, len(events))


def ints(events: Sequence[Any], name: str) -> Ints:
    return np.fromiter(map(attrgetter(name), events), np.int64, len(events))


def lane_of(kernel: Kernel) -> int:
    if kernel.collective or kernel.name.startswith("nccl"):
        return COMMUNICATION
    return TRANSFER if kernel.kind in ("h2d", "d2h", "p2p") else COMPUTE


@dataclass(frozen=True)
class Step:
    """One step on one device. Kernels are in the order of their launch; times are as recorded."""

    begin_us: float
    end_us: float
    indices: Ints  # into Profile.kernels
    kernels: list[Kernel]
    launched_us: Floats  # when the launch call began
    start_us: Floats
    duration_us: Floats
    launch: Ints  # into Profile.host_calls, or -1
    first_call: int  # the index in Profile.host_calls of calls[0]
    calls: list[HostCall]  # of all threads
    ops: list[Op]
    one_of_many: bool
    description: str
    notices: list[Notice]


def select_step(profile: Profile, step: int | str | None = None, device: int | None = None) -> Step:
    notices: list[Notice] = []
    indices = _on_device(profile, device, notices)
    kernels = [profile.kernels[i] for i in indices.tolist()]
    start, duration, launch = floats(kernels, "start_us"), floats(kernels, "duration_us"), ints(kernels, "launch")
    duration = np.maximum(duration, _SHORTEST_US)
    launched = _launch_times(profile, start, duration, launch, ints(kernels, "stream"))
    if profile.steps and step != "all":
        number, description = _choose(profile, step, launched, duration, notices)
        mark = profile.steps[number]
        begin, end = mark.start_us, mark.start_us + mark.duration_us
        chosen = np.flatnonzero((launched >= begin) & (launched < end))
    else:
        if step not in (None, "all", 0):
            raise InputError(f"There is no step {step}: the recording has no step marks. Leave the step out.")
        begin, end = _extent(profile, launched)
        chosen = np.arange(len(kernels))
        description = "The whole recording is taken as one step."
    if not len(chosen):
        raise InputError(f"Step {step} has no GPU work. Choose another, or leave the step out for a typical one.")
    launched[chosen] = _deferred([kernels[i] for i in chosen.tolist()], launched[chosen])
    chosen = chosen[np.lexsort((start[chosen], launched[chosen]))]
    first_call = bisect_left(profile.host_calls, begin, key=_START)
    return Step(
        begin_us=begin,
        end_us=end,
        indices=indices[chosen],
        kernels=[kernels[i] for i in chosen.tolist()],
        launched_us=launched[chosen],
        start_us=start[chosen],
        duration_us=duration[chosen],
        launch=launch[chosen],
        first_call=first_call,
        calls=profile.host_calls[first_call : bisect_left(profile.host_calls, end, key=_START)],
        ops=profile.ops[bisect_left(profile.ops, begin, key=_START) : bisect_left(profile.ops, end, key=_START)],
        one_of_many=len(chosen) < len(kernels) and len(profile.steps) > 1,
        description=description,
        notices=notices,
    )


def _on_device(profile: Profile, device: int | None, notices: list[Notice]) -> Ints:
    devices = ints(profile.kernels, "device")
    present, which = np.unique(devices, return_inverse=True)
    listed = ", ".join(map(str, present.tolist()))
    if device is None:
        device = int(present[np.bincount(which, floats(profile.kernels, "duration_us")).argmax()])
        if len(present) > 1:
            notices.append(_SEVERAL_DEVICES(devices=listed, device=device))
    elif device not in present:
        raise InputError(f"Device {device} did no work in this recording. Choose one of {listed}.")
    return np.flatnonzero(devices == device)


def _launch_times(profile: Profile, start: Floats, duration: Floats, launch: Ints, stream: Ints) -> Floats:
    """Each kernel's launch. Where that was not recorded, it lies between those of its neighbours on the stream."""
    known = launch >= 0
    if not known.any():
        return start.copy()
    launched = np.full(len(start), np.nan)
    launched[known] = floats([profile.host_calls[i] for i in launch[known].tolist()], "start_us")
    for one in np.unique(stream[~known]):
        mine = np.flatnonzero(stream == one)
        idle = start[mine] - np.append(-np.inf, (start + duration)[mine][:-1]) > IDLE_US
        earliest = np.maximum.accumulate(np.where(known[mine], launched[mine], np.where(idle, start[mine], -np.inf)))
        latest = np.minimum.accumulate(np.where(known[mine], launched[mine], np.inf)[::-1])[::-1]
        launched[mine] = np.where(known[mine], launched[mine], np.minimum(earliest, latest))
    return launched


def _deferred(kernels: list[Kernel], launched: Floats) -> Floats:
    """The GPU may take kernels from several streams out of turn. One that was overtaken counts as launched later.

    `kernels` are sorted by start. cuDNN spreads a grouped convolution over streams that then run one at a time.
    """
    stream = ints(kernels, "stream")
    if (stream == stream[0]).all():
        return launched
    computes = np.array([lane_of(kernel) == COMPUTE for kernel in kernels])
    overtaker = np.maximum.accumulate(np.where(computes, launched, -np.inf))
    launched = np.where(computes & (overtaker - launched < _OVERTAKEN_US), overtaker, launched)
    for one in np.unique(stream):
        launched[stream == one] = np.maximum.accumulate(launched[stream == one])
    return launched


def _extent(profile: Profile, launched: Floats) -> tuple[float, float]:
    begin, end = float(launched.min()), float(launched.max())
    for events in (profile.ops, profile.host_calls, profile.steps):
        if events:
            begin = min(begin, events[0].start_us)
            end = max(end, events[-1].start_us + events[-1].duration_us)
    return begin, float(np.nextafter(end, np.inf))


def _choose(
    profile: Profile, step: int | str | None, launched: Floats, duration: Floats, notices: list[Notice]
) -> tuple[int, str]:
    count = len(profile.steps)
    if isinstance(step, int):
        if step >= count:
            raise InputError(f"There is no step {step}: the recording has {count}, numbered from 0 to {count - 1}.")
        return step, f"This is step {step} of the {count} recorded, counted from 0."
    order = np.argsort(launched, kind="stable")
    begins, lengths = floats(profile.steps, "start_us"), floats(profile.steps, "duration_us")
    first, last = np.searchsorted(launched[order], [begins, begins + lengths])
    total = np.append(0.0, np.cumsum(duration[order]))
    launches, times = last - first, np.maximum(lengths, total[last] - total[first])
    if not launches.any():
        raise InputError("No marked step holds GPU work. Take the whole recording as one step with --step all.")
    # A profiler's first and last step are often cut short, and must not set the median.
    whole = np.flatnonzero(launches >= 0.9 * np.median(launches[launches > 0]))
    number = int(whole[np.argsort(times[whole], kind="stable")[(len(whole) - 1) // 2]])
    if len(whole) > 1 and times[whole].mean() > 1.15 * times[number]:
        notices.append(_STEPS_DIFFER(ratio=float(times[whole].mean() / times[number])))
    return number, f"This is step {number}, the median in length of the {count} recorded; choose another with --step."
