"""The CUDA calls of a recorded step: which launch its kernels, and in which the host waits for the GPU."""

from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Bools, Floats, Ints
from kerbitat.record import HostCall, Kernel, Profile
from kerbitat.simulate.arrays import floats, ints, running_max_before
from kerbitat.simulate.constants import STAGED_COPY_BYTES
from kerbitat.simulate.engine import QUEUE_LAUNCHES, TRANSFER
from kerbitat.simulate.from_trace.launches import IDLE_US
from kerbitat.simulate.from_trace.steps import Step
from kerbitat.simulate.from_trace.streams import Streams
from kerbitat.simulate.from_trace.syncs import SYNC_KINDS, SyncTargets
from kerbitat.simulate.spans import Spans

_NO_CALL = -1
_LOADER_REGION = "enumerate(DataLoader)#"  # PyTorch's own name for it

# All chosen.
_OWN_CALL_US = 6.0  # what a call that waits, or launches a graph, costs by itself
_FULL_QUEUE_LAUNCHES = QUEUE_LAUNCHES / 2  # With more pending, the queue may be full.
_BLOCKED_CALL_US = 50.0  # A call that then lasts longer was waiting for room.


class RecordedWait(NamedTuple):
    """The host stops until some items have ended."""

    before: int  # the next item that it launches
    recorded_at_us: float
    items: list[int]


@dataclass(frozen=True)
class HostCalls:
    # For each call
    start_us: Floats
    end_us: Floats
    driving: Bools  # made by one of `threads`, and holding back the step for as long as it lasts
    launching: Bools  # launches a kernel, not a CUDA graph

    # For each kernel
    issued_us: Floats  # when its launch call returned
    in_graph: Bools

    threads: Ints  # those that launch the step's work
    waits: list[RecordedWait]  # in their order
    waiting: Spans  # the time that is not the host's own work


def host_calls_of(profile: Profile, step: Step, streams: Streams, has_host: bool) -> HostCalls:
    call_of_item = step.launch - step.first_call
    is_in_step = (step.launch >= 0) & (call_of_item >= 0) & (call_of_item < len(step.calls))
    if has_host and not is_in_step.any():
        return _unrecorded_calls(step)
    return _recorded_calls(profile, step, streams, np.where(is_in_step, call_of_item, _NO_CALL))


def _recorded_calls(profile: Profile, step: Step, streams: Streams, call_of_item: Ints) -> HostCalls:
    start_us = floats(step.calls, "start_us")
    end_us = np.minimum(start_us + floats(step.calls, "duration_us"), step.end_us)
    has_call = call_of_item != _NO_CALL
    launch_calls = call_of_item[has_call]
    launches = np.bincount(launch_calls, minlength=len(step.calls)) > 0
    launches_graph = np.zeros_like(launches)
    launches_graph[launches] = ["GraphLaunch" in step.calls[index].name for index in np.flatnonzero(launches).tolist()]

    thread = ints(step.calls, "thread")
    threads = np.unique(thread[launches] if launches.any() else thread)
    driving = np.isin(thread, threads)

    # A blocked call is a wait, but for its own cost. The first are those that waited for room in the launch queue.
    launched_before = np.searchsorted(step.launched_us, start_us)
    ended_before = np.searchsorted(np.sort(step.kernel_end_us), start_us)
    found_queue_full = launched_before - ended_before > _FULL_QUEUE_LAUNCHES
    is_long = end_us - start_us > _BLOCKED_CALL_US
    blocked = launches_graph | (driving & found_queue_full & is_long)
    own_us = np.full(len(step.calls), _OWN_CALL_US)

    # Threads share one timeline, as they share Python's lock. One that waits while another launches holds none back.
    stops_launches = driving & (np.searchsorted(step.launched_us, end_us) == launched_before)
    targets = SyncTargets(profile, step, streams)
    waits = []
    for index, call in enumerate(step.calls):
        if call.kind == "stall":
            blocked[index] = True
            own_us[index] = 0.0
        elif call.kind in SYNC_KINDS:
            blocked[index] = stops_launches[index]
            driving[index] = stops_launches[index]
            if stops_launches[index]:
                next_item = int(launched_before[index])
                waits.append(RecordedWait(next_item, call.start_us, targets.of(call, next_item)))

    for item in np.flatnonzero((step.lane == TRANSFER) & has_call).tolist():
        index = call_of_item[item]
        if _copy_blocks_host(step.kernels[item], step.calls[index]):
            blocked[index] = True
            waits.append(RecordedWait(item + 1, float(end_us[index]), [item]))

    blocked_from_us = np.minimum(start_us + own_us, end_us)
    issued_us = step.launched_us.copy()
    issued_us[has_call] = end_us[launch_calls]
    in_graph = np.zeros_like(has_call)
    in_graph[has_call] = launches_graph[launch_calls]
    return HostCalls(
        start_us=start_us,
        end_us=end_us,
        driving=driving,
        launching=launches & ~launches_graph,
        issued_us=issued_us,
        in_graph=in_graph,
        threads=threads,
        waits=sorted(waits, key=attrgetter("before", "recorded_at_us")),
        waiting=Spans(blocked_from_us[blocked], end_us[blocked]) | _loading(profile, step),
    )


def _copy_blocks_host(copy: Kernel, call: HostCall) -> bool:
    if copy.kind == "p2p":
        return False
    if copy.is_pageable:
        return copy.kind == "d2h" or copy.nbytes > STAGED_COPY_BYTES
    return "Memcpy" in call.name and "Async" not in call.name and "Graph" not in call.name


def _loading(profile: Profile, step: Step) -> Spans:
    """When the host waited for a batch, if the loaders were timed apart: that time is added back for each GPU."""
    is_timed_apart = profile.loader_wait_ms > 0 or any(not loader.workers for loader in profile.loading)
    regions = [region for region in profile.regions if is_timed_apart and region.name.startswith(_LOADER_REGION)]
    start_us = floats(regions, "start_us")
    end_us = start_us + floats(regions, "duration_us")
    return Spans(np.clip(start_us, step.begin_us, step.end_us), np.clip(end_us, step.begin_us, step.end_us))


def _unrecorded_calls(step: Step) -> HostCalls:
    """With no launch recorded, the host is taken to work just while the GPU idles, and to wait for it otherwise."""
    end_us = step.kernel_end_us
    items = len(end_us)
    busy_until_us = np.maximum.accumulate(end_us)
    last_to_end = np.maximum.accumulate(np.where(end_us == busy_until_us, np.arange(items), 0))

    # A burst is a run of kernels with no idle time among them. The host waits for the end of each.
    burst_firsts = np.flatnonzero(step.start_us - running_max_before(end_us) > IDLE_US)
    burst_lasts = np.append(burst_firsts[1:], items) - 1
    waits = [
        RecordedWait(last + 1, float(busy_until_us[last]), [int(last_to_end[last])]) for last in burst_lasts.tolist()
    ]
    return HostCalls(
        start_us=np.zeros(0),
        end_us=np.zeros(0),
        driving=np.zeros(0, bool),
        launching=np.zeros(0, bool),
        issued_us=step.launched_us,
        in_graph=np.zeros(items, bool),
        threads=np.zeros(0, np.int64),
        waits=waits,
        waiting=Spans(step.start_us[burst_firsts], busy_until_us[burst_lasts]),
    )
