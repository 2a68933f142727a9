"""How the streams of a recorded step wait for one another and share the GPU."""

from collections import defaultdict
from math import prod

import numpy as np
from numpy.typing import NDArray

from kerbitat.cost.costs import Floats, Ints
from kerbitat.record import Profile
from kerbitat.simulate.engine import COMPUTE
from kerbitat.simulate.from_trace.steps import Step

_WAKE_US = 8.0  # a kernel held back by an event starts within this time of it
_JITTER_US = 0.5


def dependencies(profile: Profile, step: Step, stream: Ints, lane: Ints) -> dict[int, list[int]]:
    """For each kernel, those on other streams that it waits for.

    Most traces show that a stream waited but not for what, so this is read from the recorded times. Compute kernels
    that did not overlap keep their order, since they would share the GPU otherwise. A copy or a collective is waited
    for, or waits, only where the trace shows a wait.
    """
    streams = np.unique(stream)
    if len(streams) == 1:
        return {}
    stated, waited = _stated_waits(profile, step, stream)
    after = defaultdict(list, stated)
    start, end = step.start_us, step.start_us + step.duration_us
    position = np.arange(len(stream))
    by_stream = np.argsort(stream, kind="stable")
    follows = np.append(False, np.diff(stream[by_stream]) == 0)
    could_start = step.launched_us.copy()
    could_start[by_stream[follows]] = np.maximum(could_start[by_stream], np.roll(end[by_stream], 1))[follows]
    rank = np.searchsorted(streams, stream)
    for other in streams:
        theirs = np.flatnonzero(stream == other)
        ended = np.searchsorted(np.maximum.accumulate(end[theirs]), start + _JITTER_US, side="right")
        latest = np.minimum(ended, np.searchsorted(theirs, position)) - 1
        awaited = theirs[latest]
        woken = (start - end[awaited] < _WAKE_US) & (end[awaited] - could_start > 2 * _WAKE_US)
        computes = (lane == COMPUTE) & (lane[awaited] == COMPUTE)
        awaited = np.where((latest >= 0) & (stream != other) & (computes | waited | woken), awaited, -1)
        # A wait that an earlier kernel of the same stream has already made adds nothing.
        keyed = (rank * (len(stream) + 1) + awaited + 1)[by_stream]
        new = by_stream[keyed > np.append(0, np.maximum.accumulate(keyed)[:-1])]
        for item in new[awaited[new] >= 0].tolist():
            after[item].append(int(awaited[item]))
    return dict(after)


def stream_members(step: Step, stream: Ints) -> dict[int, tuple[Ints, Floats]]:
    """For each stream, its kernels and their launch times."""
    members = {int(one): np.flatnonzero(stream == one) for one in np.unique(stream)}
    return {one: (items, step.launched_us[items]) for one, items in members.items()}


def _stated_waits(profile: Profile, step: Step, stream: Ints) -> tuple[dict[int, list[int]], NDArray[np.bool_]]:
    """The waits whose streams the trace names, and the kernels that follow one whose streams it does not."""
    stated: dict[int, list[int]] = defaultdict(list)
    waited = np.zeros(len(stream), bool)
    members = stream_members(step, stream)
    waits = [call for call in step.calls if call.kind == "stream_wait"]
    following = np.searchsorted(step.launched_us, [call.start_us for call in waits]).tolist()
    for call, item in zip(waits, following, strict=True):
        record = profile.host_calls[call.waits_for] if call.waits_for >= 0 else None
        if record is not None and record.stream >= 0 and call.stream >= 0:
            if record.stream in members and call.stream in members and record.stream != call.stream:
                (before, before_us), (behind, behind_us) = members[record.stream], members[call.stream]
                awaited = int(np.searchsorted(before_us, min(record.start_us, call.start_us))) - 1
                waiting = int(np.searchsorted(behind_us, call.start_us))
                if awaited >= 0 and waiting < len(behind):
                    first, second = int(before[awaited]), int(behind[waiting])
                    if step.start_us[first] + step.duration_us[first] <= step.start_us[second] + _WAKE_US:
                        stated[second].append(first)
        elif item < len(stream) and not _inside_collective(step, item - 1, call.op):
            waited[item] = True
    return stated, waited


def _inside_collective(step: Step, item: int, op: int) -> bool:
    """NCCL ties up its own streams after a launch, which holds back no kernel of the model."""
    return item >= 0 and op >= 0 and step.kernels[item].op == op and bool(step.kernels[item].collective)


class Sharing:
    """Kernels that ran side by side. Their recorded times hold the source GPU's crowding; fewer SMs mean more."""

    def __init__(self, step: Step, stream: Ints, lane: Ints, shaped_op: Ints) -> None:
        """An op with shapes is priced as a whole, with any overlap among its own kernels. Others have -1 there."""
        by_op = np.argsort(shaped_op, kind="stable")
        forks = shaped_op[by_op][1:][(np.diff(shaped_op[by_op]) == 0) & (np.diff(stream[by_op]) != 0)]
        items = np.flatnonzero((lane == COMPUTE) & ~np.isin(shaped_op, forks[forks >= 0]))
        if len(np.unique(stream[items])) < 2:
            items = items[:0]
        items = items[np.argsort(step.start_us[items], kind="stable")]
        start, end = step.start_us[items], (step.start_us + step.duration_us)[items]
        overlaps = start[1:] < np.maximum.accumulate(end)[:-1] - _JITTER_US
        crowded = (np.append(overlaps, False) | np.append(False, overlaps))[: len(items)]
        self.items, start, end = items[crowded], start[crowded], end[crowded]
        self._blocks = np.array([max(1, prod(step.kernels[i].grid)) for i in self.items.tolist()], float)
        self._start, self._end = start, end

    def stretch(self, source_sms: int, sms: Floats) -> Floats:
        """[len(items), G] how much longer each kernel takes than it would with the source's crowding."""
        fill = np.minimum(1.0, self._blocks[:, None] / np.append(source_sms, sms))
        edges = np.concatenate([self._start, self._end])
        order = np.argsort(edges, kind="stable")
        demand = np.maximum(1.0, np.cumsum(np.concatenate([fill, -fill])[order], axis=0))
        served = np.zeros_like(demand)
        served[order[1:]] = np.cumsum(demand[:-1] * np.diff(edges[order])[:, None], axis=0)
        crowding = served[len(fill) :] - served[: len(fill)]
        return crowding[:, 1:] / crowding[:, :1]
