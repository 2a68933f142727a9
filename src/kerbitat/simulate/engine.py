"""The order of a step's launches and waits, and when each ends, given how long each takes.

Every time in a step is a maximum of sums. Along a run of launches on one stream that makes two running maxima, one
for the host and one for the stream, which numpy works out for all GPUs at once.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Floats, Ints

COMPUTE, TRANSFER, COMMUNICATION = range(3)
QUEUE_LAUNCHES = 1024  # the driver holds the host back once this many launches are pending


class Wait(NamedTuple):
    """The host stops until some items have ended."""

    before: int  # the next item that it launches
    at_us: float  # its own work so far
    items: list[int]
    closing: bool = False  # after the step has returned, to time it


@dataclass(frozen=True)
class Schedule:
    """N items of device work in the order of their launch. An item only ever waits for earlier ones."""

    issue_us: Floats  # the host's own work, without waits, until the item is launched
    host_us: float  # and until the step returns
    gap_us: Floats  # idle time before each kernel of the item, even when it is next in the queue
    stream: Ints
    lane: Ints  # COMPUTE, TRANSFER or COMMUNICATION
    slots: Floats  # places that the item takes in the launch queue
    after: dict[int, list[int]] = field(default_factory=dict)  # the items on other streams that an item waits for
    waits: list[Wait] = field(default_factory=list)
    pipelined: bool = False  # the next step starts while the GPU still works on this one

    def __len__(self) -> int:
        return len(self.stream)

    def stalled_us(self, least_us: float) -> float:
        """The host's time in pauses of at least that length between launches."""
        pauses = np.diff(self.issue_us, prepend=0.0, append=self.host_us)
        return float(pauses[pauses >= least_us].sum())

    def with_host_scaled(self, factor: float) -> "Schedule":
        waits = [wait._replace(at_us=wait.at_us * factor) for wait in self.waits]
        return replace(self, issue_us=self.issue_us * factor, host_us=self.host_us * factor, waits=waits)

    def with_host_added(self, extra_us: Floats) -> "Schedule":
        """With more host work before each item. A negative amount takes away at most the work that was there."""
        added = np.append(0.0, np.cumsum(np.maximum(extra_us, -np.diff(self.issue_us, prepend=0.0))))
        waits = [wait._replace(at_us=wait.at_us + added[wait.before]) for wait in self.waits]
        return replace(self, issue_us=self.issue_us + added[1:], host_us=self.host_us + added[-1], waits=waits)

    @cached_property
    def makes_room(self) -> Ints:
        """For each item, the one that must end before the queue has room for it, or -1."""
        taken = np.cumsum(self.slots)
        return np.searchsorted(taken, taken - self.slots - QUEUE_LAUNCHES + 1, side="right") - 1

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """Ranges of items within which nothing is waited for but the item before and items of earlier runs."""
        cuts = {0, len(self), *self.after, *(wait.before for wait in self.waits)}
        cuts.update((np.flatnonzero(np.diff(self.stream)) + 1).tolist())
        cut = 0
        while cut < len(self):
            cut = max(cut + 1, int(np.searchsorted(self.makes_room, cut)))
            cuts.add(cut)
        return list(pairwise(sorted(cuts)))


class Outcome(NamedTuple):
    """Arrays have one column for each case that was simulated."""

    step_us: Floats  # [C]
    return_us: Floats  # [C] when the step returns: with the host's waits, but before a closing one
    end_us: Floats  # [N, C]
    held_us: Floats | None  # [N, C] how long the host has waited in all when it launches the item


def simulate(schedule: Schedule, occupied_us: Floats, host_scale: Floats, keep_host: bool = False) -> Outcome:
    """`occupied_us` [N, C] is each item's time with its gaps, and `host_scale` [C] a factor on all host work."""
    idle = np.zeros_like(host_scale)
    first = _play(schedule, occupied_us, host_scale, idle, keep_host)
    if not schedule.pipelined:
        return first
    # In a loop that never waits for the end of a step, each step finds the GPU still busy with the one before.
    backlog = first.step_us - first.return_us
    second = _play(schedule, occupied_us, host_scale, backlog, False)
    return first._replace(step_us=np.maximum(second.return_us, second.step_us - backlog))


def _play(schedule: Schedule, occupied_us: Floats, host_scale: Floats, backlog: Floats, keep_host: bool) -> Outcome:
    end = np.empty(occupied_us.shape)
    held_log = np.empty(occupied_us.shape) if keep_host else None
    held = np.zeros_like(host_scale)
    free: dict[int, Floats] = {}
    waits, stream, makes_room = schedule.waits, schedule.stream.tolist(), schedule.makes_room
    issue_us = schedule.issue_us[:, None]
    next_wait = 0

    def wait_before(item: int, held: Floats, closing: bool = False) -> Floats:
        nonlocal next_wait
        while next_wait < len(waits) and waits[next_wait].before <= item and (closing or not waits[next_wait].closing):
            wait = waits[next_wait]
            next_wait += 1
            for awaited in wait.items:
                held = np.maximum(held, end[awaited] - wait.at_us * host_scale)
        return held

    for low, high in schedule.runs:
        held = wait_before(low, held)
        launched = issue_us[low:high] * host_scale
        if makes_room[low] < 0:
            held_here = held[None]
        else:
            held_here = np.maximum(end[makes_room[low:high]] - launched, held)
            np.maximum.accumulate(held_here, axis=0, out=held_here)
            held = held_here[-1]
        launched += held_here
        if held_log is not None:
            held_log[low:high] = held_here
        ready = free.get(stream[low], backlog)
        for awaited in schedule.after.get(low, ()):
            ready = np.maximum(ready, end[awaited])
        if high - low == 1:
            end[low] = np.maximum(launched[0], ready) + occupied_us[low]
        else:
            total = np.cumsum(occupied_us[low:high], axis=0)
            idled = np.maximum(launched - total + occupied_us[low:high], ready)
            end[low:high] = total + np.maximum.accumulate(idled, axis=0)
        free[stream[low]] = end[high - 1]
    held = wait_before(len(schedule), held)
    returned = (waits[next_wait].at_us if next_wait < len(waits) else schedule.host_us) * host_scale + held
    done = schedule.host_us * host_scale + wait_before(len(schedule), held, closing=True)
    return Outcome(np.max([done, *free.values()], axis=0), returned, end, held_log)


def covered_us(start_us: Floats, end_us: Floats) -> Floats:
    """The length of the union of the intervals in each column."""
    if not len(start_us):
        return np.zeros(start_us.shape[1:])
    starts, ends = np.sort(start_us, axis=0, kind="stable"), np.sort(end_us, axis=0, kind="stable")
    return ends[-1] - starts[0] - np.maximum(starts[1:] - ends[:-1], 0).sum(axis=0)
