"""Cuts a stretch of the tape out as a profile of its own."""

from bisect import bisect_right
from collections import Counter
from itertools import accumulate, chain

import numpy as np
from msgspec.structs import replace

from kerbitat.capture import this_host
from kerbitat.capture.dry.allocations import allocations_of
from kerbitat.capture.dry.history import Pass, batch_of
from kerbitat.capture.dry.repeats import corrected_ops
from kerbitat.capture.dry.storages import Block
from kerbitat.capture.dry.tape import Tape
from kerbitat.record import Op, Profile, Settings

Ranges = tuple[range, ...]  # of ops, in order

_LASTING = ("weights", "optimizer")  # These are freed only because the script ends.


class Cutter:
    """Made once the ops that it is to cut have all run."""

    def __init__(self, tape: Tape, end_op: int, blocks: list[Block], passes: list[Pass]) -> None:
        self._calls = list(tape.calls)
        self._ops = ops = tape.ops[:end_op]
        self._repeats = tape.repeats
        self._tape = tape
        self._passes = passes
        self._blocks = [block for block in blocks if block.nbytes]
        self._first = np.fromiter((block.first_op for block in self._blocks), np.int64, len(self._blocks))
        self._last = np.fromiter((min(block.last_op, len(ops)) for block in self._blocks), np.int64, len(self._blocks))
        nbytes = np.fromiter((block.nbytes for block in self._blocks), np.float64, len(self._blocks))
        born = np.bincount(self._first, nbytes, len(ops) + 2)
        freed = np.bincount(np.maximum(self._last, self._first) + 1, nbytes, len(ops) + 2)
        self._held_bytes = np.cumsum(born - freed)
        self._bytes_before = np.append(0.0, np.cumsum(born))
        self._pass_starts = [one.first_op for one in passes]

    def peak_bytes(self, ranges: Ranges) -> float:
        """The storages' own bytes, with no workspaces and no rounding: enough to tell which stretch is the fullest."""
        return max((float(self._held_bytes[one.start : one.stop].max()) for one in ranges if one), default=0.0)

    def allocated_bytes(self, ranges: Ranges) -> float:
        """All that is allocated on the way, which is a measure of the work."""
        return float(sum(self._bytes_before[one.stop] - self._bytes_before[one.start] for one in ranges))

    def passes_in(self, ranges: Ranges) -> list[Pass]:
        found = []
        for one in ranges:
            first, end = (bisect_right(self._pass_starts, position - 1) for position in (one.start, one.stop))
            found += self._passes[first:end]
        return found

    def op_counts(self, ranges: Ranges) -> frozenset[tuple[str, int]]:
        names = (self._calls[op.call].name for one in ranges for op in self._ops[one.start : one.stop])
        return frozenset(Counter(names).items())

    def has_gpu_work(self, ranges: Ranges) -> bool:
        return any(self._calls[self._ops[index].call].tensors for one in ranges for index in one)

    def profile(self, ranges: Ranges, name: str, settings: Settings) -> Profile:
        call_numbers: dict[int, int] = {}
        storage_numbers = {-1: -1}
        ops = self._ops_in(ranges, call_numbers, storage_numbers)
        calls = [self._calls[index] for index in call_numbers]
        blocks = self._blocks_in(ranges)
        for block in blocks:
            block.number = storage_numbers.get(block.number, -1)
        batch = batch_of(self.passes_in(ranges))
        return Profile(
            origin="dry",
            name=name,
            host=this_host.remembered(),
            settings=settings,
            calls=calls,
            ops=ops,
            allocations=allocations_of(blocks, calls, ops),
            batch=batch.samples or None,
            tokens=batch.tokens or None,
            rank=self._tape.rank,
            world_size=max(1, self._tape.world_size),
            ranks_per_batch=max((len(group.ranks) for group in self._tape.groups if group.shares_batch), default=1),
            groups=list(self._tape.groups),
        )

    def _ops_in(self, ranges: Ranges, call_numbers: dict[int, int], storage_numbers: dict[int, int]) -> list[Op]:
        """Their calls and storages are numbered anew from 0, in these mappings."""
        position_of = {place: position for position, place in enumerate(chain(*ranges))}

        def renumbered(storages: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(storage_numbers.setdefault(number, len(storage_numbers) - 1) for number in storages)

        return [
            replace(
                op,
                call=call_numbers.setdefault(op.call, len(call_numbers)),
                reads=renumbered(op.reads),
                writes=renumbered(op.writes),
                forward_op=position_of.get(op.forward_op, -1),
                after=tuple(position_of[place] for place in op.after if place in position_of),
            )
            for places in ranges
            for op in corrected_ops(self._ops, self._repeats, places)
        ]

    def _blocks_in(self, ranges: Ranges) -> list[Block]:
        """Those that live during the ranges, with their lives counted in the ranges' own ops."""
        starts, offsets = [one.start for one in ranges], [0, *accumulate(map(len, ranges))]
        begin, end = ranges[0].start, ranges[-1].stop

        def ops_before(position: int) -> int:
            index = bisect_right(starts, position) - 1
            return offsets[index] + min(position - starts[index], len(ranges[index]))

        is_alive = np.zeros(len(self._blocks), bool)
        for one in ranges:
            last_birth = one.stop if one.stop == len(self._ops) else one.stop - 1
            is_alive |= (self._first <= last_birth) & (np.maximum(self._last, self._first) >= one.start)
        blocks = []
        for block in map(self._blocks.__getitem__, np.flatnonzero(is_alive).tolist()):
            if block.last_op < begin:  # Freed before the first op, as zero_grad does.
                continue
            outlives = block.last_op >= end or (block.last_op == end - 1 and block.category in _LASTING)
            first_op = -1 if block.first_op < begin else ops_before(block.first_op)
            last_op = -1 if outlives else ops_before(block.last_op + 1) - 1
            blocks.append(replace(block, first_op=first_op, last_op=last_op))
        return blocks
