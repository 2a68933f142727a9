"""How the streams of a recorded step wait for one another.

Most traces show that a stream waited but not for what, so much of this is read from the recorded times. A kernel waits

1. for what the trace says that it waits for;
2. for all its predecessors (see `finish_order.py`), if it follows a wait whose streams the trace does not name;
3. for its predecessors that compute, if it computes too: they did not overlap, and would share the GPU otherwise;
4. for a predecessor whose end woke it: it could have started well before, and started just then.

So a copy or a collective waits, or is waited for, only where the trace shows a wait.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Bools
from kerbitat.record import HostCall, Profile
from kerbitat.simulate.engine import COMPUTE
from kerbitat.simulate.from_trace.finish_order import Dependency, FinishOrder
from kerbitat.simulate.from_trace.steps import Step
from kerbitat.simulate.from_trace.streams import JITTER_US, NO_ITEM, Streams

_WAKE_US = 8.0  # chosen: a kernel that is held back by an event starts within this time of it
_HELD_BACK_US = 2 * _WAKE_US  # chosen: a shorter delay before a kernel's start is no sign of a wait


class _RecordedWaits(NamedTuple):
    named: list[Dependency]
    follows_unnamed: Bools  # for each kernel, whether it is the first after a wait whose streams are not known


def dependencies(profile: Profile, step: Step, streams: Streams) -> dict[int, list[int]]:
    """For each kernel, those on other streams that it waits for. Waits that others imply may be left out."""
    if len(streams) == 1:
        return {}
    recorded = _recorded_waits(profile, step, streams)
    order = FinishOrder(step, streams)
    computes = step.lane == COMPUTE
    inferred = {
        *order.all_predecessors(waits=recorded.follows_unnamed, is_awaitable=np.ones_like(computes)),
        *order.all_predecessors(waits=computes, is_awaitable=computes),
        *_wakings(step, streams, order),
    }
    after = defaultdict(list)
    for waiter, awaited in [*recorded.named, *_without_repeats(inferred, streams)]:
        after[waiter].append(awaited)
    return dict(after)


def _recorded_waits(profile: Profile, step: Step, streams: Streams) -> _RecordedWaits:
    named = []
    follows_unnamed = np.zeros(len(step.kernels), bool)
    waits = [call for call in step.calls if call.kind == "stream_wait"]
    next_items = np.searchsorted(step.launched_us, [wait.start_us for wait in waits]).tolist()
    for wait, next_item in zip(waits, next_items, strict=True):
        record = profile.host_calls[wait.waits_for] if wait.waits_for >= 0 else None
        if record is not None and record.stream >= 0 and wait.stream >= 0:
            if dependency := _named_dependency(record, wait, step, streams):
                named.append(dependency)
        elif next_item < len(step.kernels) and not _is_inside_collective(wait, step, last_item=next_item - 1):
            follows_unnamed[next_item] = True
    return _RecordedWaits(named, follows_unnamed)


def _named_dependency(record: HostCall, wait: HostCall, step: Step, streams: Streams) -> Dependency | None:
    """From the last kernel before an event was recorded to the first after the wait for it, if their times agree."""
    if record.stream == wait.stream:
        return None
    awaited = streams.last_launched_before(record.stream, min(record.start_us, wait.start_us))
    waiter = streams.first_launched_from(wait.stream, wait.start_us)
    if NO_ITEM in (awaited, waiter):
        return None
    has_waited = step.kernel_end_us[awaited] <= step.start_us[waiter] + _WAKE_US
    return Dependency(waiter, awaited) if has_waited else None


def _is_inside_collective(wait: HostCall, step: Step, last_item: int) -> bool:
    """NCCL ties up its own streams after a launch, which holds back no kernel of the model."""
    if last_item < 0 or wait.op < 0:
        return False
    last_kernel = step.kernels[last_item]
    return last_kernel.op == wait.op and bool(last_kernel.collective)


def _wakings(step: Step, streams: Streams, order: FinishOrder) -> Iterator[Dependency]:
    could_start_us = np.maximum(step.launched_us, streams.previous_end_us)
    held_back = np.flatnonzero(step.start_us + JITTER_US - could_start_us > _HELD_BACK_US)
    for dependency in order.recent_predecessors(held_back, within_us=_WAKE_US):
        if step.kernel_end_us[dependency.awaited] - could_start_us[dependency.waiter] > _HELD_BACK_US:
            yield dependency


def _without_repeats(found: Iterable[Dependency], streams: Streams) -> Iterator[Dependency]:
    """A wait that an earlier kernel of the same stream has already made adds nothing."""
    stream = streams.of_item.tolist()
    last_awaited: dict[tuple[int, int], int] = {}  # by the waiter's stream and the other
    for dependency in sorted(found):
        pair = (stream[dependency.waiter], stream[dependency.awaited])
        if dependency.awaited > last_awaited.get(pair, NO_ITEM):
            last_awaited[pair] = dependency.awaited
            yield dependency
