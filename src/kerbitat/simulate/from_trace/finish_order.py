"""Which kernels of other streams had finished when a kernel started.

A kernel has *finished* once it and all before it on its stream have ended. A kernel's *predecessor* on another stream
is the last there that was launched before it and had finished when it started: the one that it may have waited for.

There is one for each kernel and stream, which is too many where streams are many. So no search here goes through all
streams: each goes back from the kernel's start, through what had finished last.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Bools, Floats, Ints
from kerbitat.simulate.arrays import running_min_from
from kerbitat.simulate.from_trace.steps import Step
from kerbitat.simulate.from_trace.streams import JITTER_US, NO_ITEM, Streams


class Dependency(NamedTuple):
    waiter: int
    awaited: int


class FinishOrder:
    """A kernel's *rank* is its place in the order in which the step's kernels finished."""

    def __init__(self, step: Step, streams: Streams) -> None:
        self._step = step
        self._streams = streams
        finished_us = streams.running_max(step.kernel_end_us)
        self._item_at_rank = np.argsort(finished_us, kind="stable")
        self._finished_at_rank_us = finished_us[self._item_at_rank]
        self._finished_by_start = self._count_finished(step.start_us + JITTER_US)

    def recent_predecessors(self, waiters: Ints, within_us: float) -> Iterator[Dependency]:
        """Those that ended less than that time before each of these kernels started."""
        step = self._step
        stream = self._streams.of_item
        first_ranks = self._count_finished(step.start_us[waiters] - within_us - JITTER_US)
        rank_of_item = np.argsort(self._item_at_rank)
        for waiter, first_rank in zip(waiters.tolist(), first_ranks.tolist(), strict=True):
            finished = self._finished_by_start[waiter]
            for item in self._item_at_rank[first_rank:finished].tolist():
                if item > waiter or stream[item] == stream[waiter]:
                    continue
                follower = self._streams.next[item]
                is_superseded = follower != NO_ITEM and follower < waiter and rank_of_item[follower] < finished
                if not is_superseded and step.start_us[waiter] - step.kernel_end_us[item] < within_us:
                    yield Dependency(waiter, item)

    def all_predecessors(self, waits: Bools, is_awaitable: Bools) -> Iterator[Dependency]:
        """Makes each kernel that `waits` depend on each of its predecessors that `is_awaitable`.

        Where A is a predecessor of B and of C, and C waits for B, C's wait for A is implied and need not be given. So
        the search ends at what B has waited for, and gives about as many dependencies as kernels ran side by side.
        """
        if not waits.any():
            return
        implied_ranks = self._implied_ranks(waits, is_awaitable)
        # A kernel's implied ranks hold only for one that started later, and so saw at least as many finished.
        implied_from = self._streams.running_max(self._finished_by_start * waits)
        implied_by_stream = self._implied_by_own_stream(waits, implied_ranks, implied_from)

        # Most kernels need no search: no other stream has finished anything since the kernel before them started.
        waiters = np.flatnonzero(waits & (self._end_of_other_streams_ranks() > implied_by_stream))
        waiters = waiters[np.argsort(self._finished_by_start[waiters], kind="stable")]
        earliest_waiters_to_come = running_min_from(waiters)

        stream = self._streams.of_item.tolist()
        item_at_rank = self._item_at_rank.tolist()
        latest = _LatestFinished(item_at_rank, stream, is_awaitable.tolist())
        for waiter, earliest_waiter in zip(waiters.tolist(), earliest_waiters_to_come.tolist(), strict=True):
            finished = int(self._finished_by_start[waiter])
            latest.advance(finished, earliest_waiter)
            implied = int(implied_by_stream[waiter])
            for rank in latest.ranks_from_last():
                if rank < implied:
                    break
                item = item_at_rank[rank]
                if stream[item] == stream[waiter]:
                    continue
                predecessor = item if item < waiter else self._last_before(waiter, stream[item])
                if predecessor != NO_ITEM and is_awaitable[predecessor]:
                    yield Dependency(waiter, predecessor)
                    if implied_from[predecessor] <= finished:
                        implied = max(implied, int(implied_ranks[predecessor]))

    def _count_finished(self, by_us: Floats) -> Ints:
        return np.searchsorted(self._finished_at_rank_us, by_us, side="right")

    def _last_before(self, waiter: int, stream: int) -> int:
        """The stream's last kernel that was launched before the waiter."""
        items = self._streams.items_on[stream]
        count = items.searchsorted(waiter)
        return int(items[count - 1]) if count else NO_ITEM

    def _implied_ranks(self, waits: Bools, is_awaitable: Bools) -> Ints:
        """For each kernel, the number of ranks that need no further wait from whatever runs after it.

        Their kernels had finished when it started, and the awaitable ones were launched before it. A kernel that does
        not wait itself has those of the kernels before it on its stream.
        """
        step = self._step
        finished = self._count_finished(np.minimum(step.start_us + JITTER_US, step.kernel_end_us))
        awaitable_at_rank = np.where(is_awaitable[self._item_at_rank], self._item_at_rank, NO_ITEM)
        last_launched_by_rank = np.maximum.accumulate(awaitable_at_rank)
        launched_before = np.searchsorted(last_launched_by_rank, np.arange(len(waits)))
        return self._streams.running_max(np.minimum(finished, launched_before) * waits)

    def _implied_by_own_stream(self, waits: Bools, implied_ranks: Ints, implied_from: Ints) -> Ints:
        """For each kernel, the ranks that need no wait from it because it follows the kernel before on its stream."""
        previous = self._streams.previous
        # With no launch between them, it has the same predecessors as that one among all that had finished by then.
        follows_waiter_at_once = waits[previous] & (previous + 1 == np.arange(len(waits)))
        inherited = np.where(follows_waiter_at_once, self._finished_by_start[previous], implied_ranks[previous])
        inherits = (previous != NO_ITEM) & (implied_from[previous] <= self._finished_by_start)
        return np.where(inherits, inherited, 0)

    def _end_of_other_streams_ranks(self) -> Ints:
        """For each kernel, one past the last rank that another stream had finished when it started."""
        stream = self._streams.of_item
        stream_at_rank = stream[self._item_at_rank]
        begins_run = np.append(True, np.diff(stream_at_rank) != 0)  # of ranks on one stream
        run_begin = np.maximum.accumulate(np.where(begins_run, np.arange(len(stream)), 0))

        finished = self._finished_by_start
        last_rank = np.maximum(finished - 1, 0)
        is_last_own = stream_at_rank[last_rank] == stream
        return np.where(is_last_own, run_begin[last_rank], finished)


class _LatestFinished:
    """The last kernel that each stream has finished, as time goes on."""

    def __init__(self, item_at_rank: list[int], stream: list[int], is_awaitable: list[bool]) -> None:
        self._item_at_rank = item_at_rank
        self._stream = stream
        self._is_awaitable = is_awaitable
        self._finished = 0
        self._rank_by_stream: OrderedDict[int, int] = OrderedDict()  # in the order of those ranks

    def advance(self, finished: int, earliest_waiter: int) -> None:
        """To when so many kernels have finished. No waiter from then on was launched before `earliest_waiter`."""
        for rank in range(self._finished, finished):
            item = self._item_at_rank[rank]
            stream = self._stream[item]
            self._rank_by_stream.pop(stream, None)
            # A waiter that was launched before this kernel has an earlier predecessor, which may be awaitable.
            if self._is_awaitable[item] or earliest_waiter < item:
                self._rank_by_stream[stream] = rank
        self._finished = finished

    def ranks_from_last(self) -> Iterator[int]:
        return reversed(self._rank_by_stream.values())
