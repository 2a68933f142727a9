"""The schedule of a recorded step."""

from dataclasses import dataclass, replace
from itertools import takewhile
from math import prod

import numpy as np
from numpy.typing import NDArray

from kerbitat.cost.costs import Floats, Ints
from kerbitat.record import HostCall, Kernel, Profile
from kerbitat.simulate.constants import Constants
from kerbitat.simulate.engine import QUEUE_LAUNCHES, TRANSFER, Schedule, Wait
from kerbitat.simulate.from_trace.overhead import HostCalls, HostWork, Spans, host_work
from kerbitat.simulate.from_trace.steps import IDLE_US, Step, floats, ints, lane_of
from kerbitat.simulate.from_trace.streams import dependencies, stream_members

_SYNCS = ("device_sync", "stream_sync", "event_sync")
_LOADER_REGION = "enumerate(DataLoader)#"  # PyTorch's own name for it
_CALL_US = 6.0  # what a call that waits, or launches a graph, costs by itself
_BLOCKED_US = 50.0  # a launch that lasts longer with a full queue was waiting for room
_STAGED_BYTES = 65536  # up to this size, a copy from pageable memory is buffered and returns at once
_CLOCK_SKEW_US = 20.0
_STOPPING_US = 600.0  # a shorter time after the closing sync is the profiler's, as it stops
_MOST_BY_BLOCKS = 0.15  # of a kernel's time


@dataclass(frozen=True)
class Replay:
    """A step, read once, from which its schedule follows for any constants."""

    step: Step
    stream: Ints
    lane: Ints
    in_graph: NDArray[np.bool_]
    after: dict[int, list[int]]
    awaited: list[tuple[int, int, list[int], bool]]  # a Wait's fields, with a knot for its time
    issue_knot: Ints
    work: HostWork
    recorded_gap_us: Floats  # NaN where the kernel was not next in the queue; negative where it started early
    has_host: bool
    pipelined: bool
    blocks: Floats  # of each kernel, where the profiler timed each of them

    def schedule(self, constants: Constants) -> Schedule:
        clock = self.work.clock(constants.overhead) * self.has_host
        gaps = np.where(np.isnan(self.recorded_gap_us), constants.gap_us, np.maximum(self.recorded_gap_us, 0.0))
        return Schedule(
            issue_us=np.maximum.accumulate(clock[self.issue_knot]),
            host_us=float(clock[-1]),
            gap_us=gaps,
            stream=self.stream,
            lane=self.lane,
            slots=np.where(self.in_graph, 0.0, 1.0),
            after=self.after,
            waits=[Wait(before, float(clock[knot]), items, ends) for before, knot, items, ends in self.awaited],
            pipelined=self.pipelined,
        )

    def unprofiled_share(self, constants: Constants, sms: int) -> Floats:
        """The factor on each kernel's recorded time that gives the time for which it holds up its stream."""
        duration_us = np.maximum(self.step.duration_us, 1e-3)
        by_blocks_us = np.minimum(constants.block_overhead_us * self.blocks / sms, _MOST_BY_BLOCKS * duration_us)
        early_us = -np.minimum(np.nan_to_num(self.recorded_gap_us), 0.0)
        return np.maximum(
            0.05, 1 - (early_us + by_blocks_us + constants.graph_overhead_us * self.in_graph) / duration_us
        )


def replay_of(profile: Profile, step: Step, usual_launch_us: float) -> Replay:
    has_host = profile.origin != "ncu"  # Nsight Compute runs each kernel alone, so its clock means nothing
    pipelined = step.one_of_many and profile.step_ms is None
    closing = None if pipelined else _closing_sync(step)
    if closing and step.end_us - closing.start_us - closing.duration_us < _STOPPING_US:
        calls_before = [call for call in step.calls if call.start_us <= closing.start_us]
        step = replace(step, end_us=min(step.end_us, closing.start_us + closing.duration_us), calls=calls_before)
    stream = ints(step.kernels, "stream") * has_host
    lane = np.fromiter(map(lane_of, step.kernels), np.int64, len(stream))
    call = np.where(step.launch >= 0, step.launch - step.first_call, len(step.calls))
    call[(call < 0) | (call > len(step.calls))] = len(step.calls)
    launched_by = np.bincount(call, minlength=len(step.calls) + 1)[:-1]
    is_graph = np.zeros(len(step.calls) + 1, bool)
    is_graph[[i for i in np.flatnonzero(launched_by).tolist() if "GraphLaunch" in step.calls[i].name]] = True

    if launched_by.any() or not has_host:
        calls, waits = _host_calls(profile, step, stream, lane, call, launched_by > 0, is_graph[:-1])
        issued_us = np.where(call < len(step.calls), np.append(calls.end_us, 0.0)[call], step.launched_us)
    else:
        (calls, waits), issued_us = _unseen_host(step), step.launched_us
    wanted = np.concatenate([issued_us, [at_us for _, at_us, _ in waits], [step.end_us]])
    knots, knot_of = np.unique(np.minimum(wanted, step.end_us), return_inverse=True)
    awaited = [
        (before, int(knot), items, closing is not None and at_us >= closing.start_us)
        for (before, at_us, items), knot in zip(waits, knot_of[len(call) :], strict=False)
    ]
    after = dependencies(profile, step, stream, lane)
    return Replay(
        step=step,
        stream=stream,
        lane=lane,
        in_graph=is_graph[call],
        after=after,
        awaited=awaited,
        issue_knot=knot_of[: len(call)],
        work=host_work(profile, step, calls, knots, usual_launch_us),
        recorded_gap_us=_gaps(step, stream, issued_us, is_graph[call] | (step.launch < 0), after)
        if has_host
        else np.full(len(call), np.nan),
        has_host=has_host,
        pipelined=pipelined,
        blocks=np.array([prod(kernel.grid) for kernel in step.kernels], float) * has_host,
    )


def _closing_sync(step: Step) -> HostCall | None:
    """The wait for the GPU with which whoever recorded the step ended it."""
    last_us = max(step.launched_us[-1], step.ops[-1].start_us if step.ops else -np.inf)
    after = takewhile(lambda call: call.start_us > last_us, reversed(step.calls))
    return min((call for call in after if call.kind == "device_sync"), key=lambda call: call.start_us, default=None)


def _gaps(
    step: Step, stream: Ints, issued_us: Floats, queued: NDArray[np.bool_], after: dict[int, list[int]]
) -> Floats:
    order = np.argsort(stream, kind="stable")
    end = step.start_us + step.duration_us
    free = np.full(len(stream), -np.inf)
    free[order[1:]] = np.where(np.diff(stream[order]) == 0, end[order[:-1]], -np.inf)
    for item, awaited in after.items():
        free[item] = max(free[item], *(end[other] for other in awaited))
    gap = step.start_us - free
    return np.where(((issued_us < free) | queued) & (gap < IDLE_US), gap, np.nan)


def _host_calls(
    profile: Profile,
    step: Step,
    stream: Ints,
    lane: Ints,
    call_of: Ints,
    launches: NDArray[np.bool_],
    is_graph: NDArray[np.bool_],
) -> tuple[HostCalls, list[tuple[int, float, list[int]]]]:
    """The step's CUDA calls, and for each that waits: the next item, the time and the items that it waits for."""
    start, thread = floats(step.calls, "start_us"), ints(step.calls, "thread")
    end = np.minimum(start + floats(step.calls, "duration_us"), step.end_us)
    threads = np.unique(thread[launches] if launches.any() else thread)
    driving = np.isin(thread, threads)
    launched = np.searchsorted(step.launched_us, start)
    pending = launched - np.searchsorted(np.sort(step.start_us + step.duration_us), start)
    blocked = is_graph | (driving & (pending > QUEUE_LAUNCHES / 2) & (end - start > _BLOCKED_US))
    own_us = np.full(len(start), _CALL_US)
    targets = _SyncTargets(profile, step, stream)
    # Threads share one timeline, as they share Python's lock. One that waits while another launches holds none back.
    alone = driving & (np.searchsorted(step.launched_us, end) == launched)
    waits = []
    for index, call in enumerate(step.calls):
        if call.kind == "stall":
            blocked[index], own_us[index] = True, 0.0
        elif call.kind in _SYNCS and alone[index]:
            blocked[index] = True
            waits.append((int(launched[index]), call.start_us, targets.of(call, int(launched[index]))))
        elif call.kind in _SYNCS:
            driving[index] = blocked[index] = False
    for item in np.flatnonzero((lane == TRANSFER) & (call_of < len(start))).tolist():
        index = call_of[item]
        if _blocks_host(step.kernels[item], step.calls[index]):
            blocked[index] = True
            waits.append((item + 1, float(end[index]), [item]))
    waits.sort(key=lambda wait: wait[:2])
    loading_start, loading_end = _loading_spans(profile, step)
    waiting_start = np.append(np.minimum(start + own_us, end)[blocked], loading_start)
    waiting = Spans(waiting_start, np.append(end[blocked], loading_end))
    return HostCalls(start, end, driving, launches & ~is_graph, threads, waiting), waits


def _loading_spans(profile: Profile, step: Step) -> tuple[Floats, Floats]:
    """When the host waited for a batch, if the loaders were timed apart: `loading` adds that back for each GPU."""
    is_apart = profile.loader_wait_ms > 0 or any(not loader.workers for loader in profile.loading)
    regions = [region for region in profile.regions if is_apart and region.name.startswith(_LOADER_REGION)]
    start_us = floats(regions, "start_us")
    end_us = start_us + floats(regions, "duration_us")
    return np.clip(start_us, step.begin_us, step.end_us), np.clip(end_us, step.begin_us, step.end_us)


def _unseen_host(step: Step) -> tuple[HostCalls, list[tuple[int, float, list[int]]]]:
    """With no launch recorded, the host is taken to work just while the GPU idles, and to wait for it otherwise."""
    end_us = step.start_us + step.duration_us
    reach_us = np.maximum.accumulate(end_us)
    last = np.maximum.accumulate(np.where(end_us == reach_us, np.arange(len(end_us)), 0))
    firsts = np.flatnonzero(step.start_us - np.append(-np.inf, reach_us[:-1]) > IDLE_US)
    ends = np.append(firsts[1:], len(end_us))
    waits = [(end, float(reach_us[end - 1]), [int(last[end - 1])]) for end in ends.tolist()]
    none = np.zeros(0, bool)
    waiting = Spans(step.start_us[firsts], reach_us[ends - 1])
    return HostCalls(np.zeros(0), np.zeros(0), none, none, np.zeros(0, np.int64), waiting), waits


def _blocks_host(copy: Kernel, call: HostCall) -> bool:
    if copy.kind == "p2p":
        return False
    if "pageable" in copy.name.lower():
        return copy.kind == "d2h" or copy.nbytes > _STAGED_BYTES
    return "Memcpy" in call.name and "Async" not in call.name and "Graph" not in call.name


class _SyncTargets:
    """The items that a synchronising call waits for."""

    def __init__(self, profile: Profile, step: Step, stream: Ints) -> None:
        self._calls = profile.host_calls
        self._members = stream_members(step, stream)
        self._end_us = step.start_us + step.duration_us

    def of(self, call: HostCall, launched: int) -> list[int]:
        if call.kind == "device_sync":
            return self._last(list(self._members), call.start_us)
        named = self._calls[call.waits_for] if call.kind == "event_sync" and call.waits_for >= 0 else call
        if named.stream >= 0 and (named is not call or call.kind == "stream_sync"):
            return self._last([named.stream], min(named.start_us, call.start_us))
        returned_us = call.start_us + call.duration_us + _CLOCK_SKEW_US
        if call.kind == "stream_sync" and launched and self._end_us[launched - 1] <= returned_us:
            return [launched - 1]  # PyTorch synchronises the stream on which it has just queued a copy
        recent = np.arange(max(0, launched - 2 * QUEUE_LAUNCHES), launched)
        ended = recent[(self._end_us[recent] <= returned_us) & (self._end_us[recent] > call.start_us)]
        if call.kind == "stream_sync" and not len(ended):
            return [launched - 1] if launched and len(self._members) == 1 else []
        return [int(ended[self._end_us[ended].argmax()])] if len(ended) else []

    def _last(self, streams: list[int], before_us: float) -> list[int]:
        members = [self._members[one] for one in streams if one in self._members]
        counts = [(items, int(launched_us.searchsorted(before_us))) for items, launched_us in members]
        return [int(items[count - 1]) for items, count in counts if count]
