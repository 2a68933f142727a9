"""Which part of a recording is the step, as arrays."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Floats, Ints
from kerbitat.errors import InputError
from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.record import HostCall, Kernel, Op, Profile
from kerbitat.record.collectives import collective_of_kernel
from kerbitat.record.events import SHORTEST_KERNEL_US, TRANSFER_KINDS
from kerbitat.simulate.arrays import floats, ints
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE, TRANSFER
from kerbitat.simulate.from_trace.launches import launch_times, with_overtaken_deferred

_WHOLE_STEP_LAUNCHES = 0.9  # chosen: a step with less than this share of the median's launches was cut short
_NOTABLY_UNEVEN = 1.15  # chosen: the steps' mean length over their median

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


@dataclass(frozen=True)
class Step:
    """One step on one device. Times are as recorded."""

    begin_us: float
    end_us: float

    # Its kernels, in the order of their launch. A kernel's position here is its item in the schedule.
    kernels: list[Kernel]
    indices: Ints  # into Profile.kernels
    launch: Ints  # into Profile.host_calls, or -1
    launched_us: Floats  # when the launch call began
    start_us: Floats
    duration_us: Floats
    stream: Ints
    lane: Ints

    first_call: int  # the index in Profile.host_calls of calls[0]
    calls: list[HostCall]  # of all threads
    ops: list[Op]
    one_of_many: bool  # Other steps of the recording hold kernels too.
    description: str
    notices: list[Notice]

    @cached_property
    def kernel_end_us(self) -> Floats:
        return self.start_us + self.duration_us


class _Window(NamedTuple):
    """The stretch of the recording that is taken as the step."""

    begin_us: float
    end_us: float
    description: str
    notices: list[Notice]


class _DeviceKernels(NamedTuple):
    indices: Ints  # into Profile.kernels
    notices: list[Notice]


def select_step(profile: Profile, step: int | str | None = None, device: int | None = None) -> Step:
    """`step` is a number, "all", or None for a typical one. `device` is None for the busiest."""
    on_device = _kernels_on(profile, device)
    kernels = [profile.kernels[index] for index in on_device.indices.tolist()]
    start_us = floats(kernels, "start_us")
    duration_us = np.maximum(floats(kernels, "duration_us"), SHORTEST_KERNEL_US)
    launch = ints(kernels, "launch")
    stream = ints(kernels, "stream")
    launched_us = launch_times(profile.host_calls, launch, stream, start_us, start_us + duration_us)

    if profile.steps and step != "all":
        if isinstance(step, int):
            window = _numbered_step(profile, step)
        else:
            window = _typical_step(profile, launched_us, duration_us)
        chosen = np.flatnonzero((launched_us >= window.begin_us) & (launched_us < window.end_us))
    elif step in (None, "all", 0):
        window = _whole_recording(profile, launched_us)
        chosen = np.arange(len(kernels))
    else:
        raise InputError(f"There is no step {step}: the recording has no step marks. Leave the step out.")
    if not len(chosen):
        raise InputError(f"Step {step} has no GPU work. Choose another, or leave the step out for a typical one.")

    lane = np.array([_lane_of(kernels[index]) for index in chosen.tolist()])
    deferred_us = with_overtaken_deferred(launched_us[chosen], stream[chosen], computes=lane == COMPUTE)
    launch_order = np.lexsort((start_us[chosen], deferred_us))
    chosen = chosen[launch_order]

    calls = _starting_in(profile.host_calls, window)
    return Step(
        begin_us=window.begin_us,
        end_us=window.end_us,
        kernels=[kernels[index] for index in chosen.tolist()],
        indices=on_device.indices[chosen],
        launch=launch[chosen],
        launched_us=deferred_us[launch_order],
        start_us=start_us[chosen],
        duration_us=duration_us[chosen],
        stream=stream[chosen],
        lane=lane[launch_order],
        first_call=calls.start,
        calls=profile.host_calls[calls],
        ops=profile.ops[_starting_in(profile.ops, window)],
        one_of_many=len(chosen) < len(kernels) and len(profile.steps) > 1,
        description=window.description,
        notices=on_device.notices + window.notices,
    )


def _lane_of(kernel: Kernel) -> int:
    if kernel.collective or collective_of_kernel(kernel.name):
        return COMMUNICATION
    return TRANSFER if kernel.kind in TRANSFER_KINDS else COMPUTE


def _starting_in(events: list[HostCall] | list[Op], window: _Window) -> slice:
    first = bisect_left(events, window.begin_us, key=attrgetter("start_us"))
    end = bisect_left(events, window.end_us, key=attrgetter("start_us"))
    return slice(first, end)


def _kernels_on(profile: Profile, device: int | None) -> _DeviceKernels:
    device_of_kernel = ints(profile.kernels, "device")
    devices, place_of_kernel = np.unique(device_of_kernel, return_inverse=True)
    listed = ", ".join(map(str, devices.tolist()))
    notices = []
    if device is None:
        busy_us = np.bincount(place_of_kernel, weights=floats(profile.kernels, "duration_us"))
        device = int(devices[busy_us.argmax()])
        if len(devices) > 1:
            notices.append(_SEVERAL_DEVICES(devices=listed, device=device))
    elif device not in devices:
        raise InputError(f"Device {device} did no work in this recording. Choose one of {listed}.")
    return _DeviceKernels(np.flatnonzero(device_of_kernel == device), notices)


def _whole_recording(profile: Profile, launched_us: Floats) -> _Window:
    begin_us = float(launched_us.min())
    last_us = float(launched_us.max())
    for events in (profile.ops, profile.host_calls, profile.steps):
        if events:
            begin_us = min(begin_us, events[0].start_us)
            last_us = max(last_us, events[-1].start_us + events[-1].duration_us)
    end_us = float(np.nextafter(last_us, np.inf))  # A window does not include its end.
    return _Window(begin_us, end_us, "The whole recording is taken as one step.", notices=[])


def _numbered_step(profile: Profile, number: int) -> _Window:
    count = len(profile.steps)
    if number >= count:
        raise InputError(f"There is no step {number}: the recording has {count}, numbered from 0 to {count - 1}.")
    mark = profile.steps[number]
    description = f"This is step {number} of the {count} recorded, counted from 0."
    return _Window(mark.start_us, mark.start_us + mark.duration_us, description, notices=[])


def _typical_step(profile: Profile, launched_us: Floats, duration_us: Floats) -> _Window:
    """The median in length. A step lasts as long as its mark on the host, or as its kernels if they take longer."""
    marked_begin_us = floats(profile.steps, "start_us")
    marked_us = floats(profile.steps, "duration_us")
    launch_order = np.argsort(launched_us, kind="stable")
    launches_before = np.searchsorted(launched_us[launch_order], marked_begin_us)
    launches_by_end = np.searchsorted(launched_us[launch_order], marked_begin_us + marked_us)
    launches = launches_by_end - launches_before
    if not launches.any():
        raise InputError("No marked step holds GPU work. Take the whole recording as one step with --step all.")
    kernel_time_us = np.append(0.0, np.cumsum(duration_us[launch_order]))  # of the first so many launches
    length_us = np.maximum(marked_us, kernel_time_us[launches_by_end] - kernel_time_us[launches_before])

    # A profiler's first and last step are often cut short, and must not set the median.
    usual_launches = np.median(launches[launches > 0])
    whole = np.flatnonzero(launches >= _WHOLE_STEP_LAUNCHES * usual_launches)
    by_length = whole[np.argsort(length_us[whole], kind="stable")]
    number = int(by_length[(len(whole) - 1) // 2])

    notices = []
    mean_us = length_us[whole].mean()
    if len(whole) > 1 and mean_us > _NOTABLY_UNEVEN * length_us[number]:
        notices.append(_STEPS_DIFFER(ratio=float(mean_us / length_us[number])))
    count = len(profile.steps)
    description = f"This is step {number}, the median in length of the {count} recorded; choose another with --step."
    return _numbered_step(profile, number)._replace(description=description, notices=notices)
