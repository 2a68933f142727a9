"""What repeats among a script's steps, and so which of those that were watched make up the mean step."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain, pairwise
from math import lcm
from typing import NamedTuple, TypeVar

from kerbitat.capture.dry.cutting import Ranges
from kerbitat.capture.dry.tape import Tape
from kerbitat.record import Call

K = TypeVar("K", bound=Hashable)

WARM_UP_STEPS = 2  # The first makes the optimizer's state, and loops often log or check something after it.


class Signatures:
    """Hashes of runs of ops. Scalars such as the learning rate are left out, since they change no op's time."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._by_shapes: list[int] = []
        self._by_name: list[int] = []

    def of_shapes(self, ranges: Ranges) -> int:
        return self._hash(ranges, self._by_shapes)

    def of_names(self, ranges: Ranges) -> int:
        return self._hash(ranges, self._by_name)

    def _hash(self, ranges: Ranges, by_call: list[int]) -> int:
        if len(by_call) < len(self._tape.calls):
            new_calls: list[Call] = list(self._tape.calls)[len(by_call) :]
            self._by_shapes += (hash((call.name, call.tensors, call.outputs)) for call in new_calls)
            self._by_name += (hash(call.name) for call in new_calls)
        ops = self._tape.ops
        return hash(tuple((by_call[op.call], op.replayed) for one in ranges for op in ops[one.start : one.stop]))


def positions_by_kind(kinds: Sequence[K]) -> dict[K, list[int]]:
    positions = defaultdict(list)
    for position, kind in enumerate(kinds):
        positions[kind].append(position)
    return positions


def is_overdue(positions: list[int], steps: int) -> bool:
    """Whether a kind of step would have come again by now, if it recurred."""
    longest_gap = max((later - earlier for earlier, later in pairwise(positions)), default=positions[0] + 1)
    return steps - 1 - positions[-1] > longest_gap + (1 if len(positions) > 1 else 0)


class Kind(NamedTuple):
    """What a step does, whatever its shapes."""

    generates: bool
    op_counts: frozenset[tuple[str, int]]

    def contains(self, other: "Kind") -> bool:
        return self.generates >= other.generates and Counter(dict(self.op_counts)) >= Counter(dict(other.op_counts))

    @property
    def size(self) -> tuple[bool, int]:
        return self.generates, sum(count for _, count in self.op_counts)


def counted_steps(kinds: Sequence[Kind], shapes: Sequence[int], has_ended: bool) -> list[int]:
    """The steps whose mean is that of a long run. `shapes` tell apart the steps of one kind.

    They are whole periods of whatever recurs. Left out are the warm-up and, unless the script was seen to its end,
    kinds of step that have stopped coming.
    """
    if len(kinds) <= WARM_UP_STEPS:
        return [len(kinds) - 1]
    first = 2 if kinds.count(kinds[1]) == 1 else 1
    occurrences = _occurrences(kinds)
    stale = {kind for kind, found in occurrences.items() if not has_ended and is_overdue(found, len(kinds))}
    counted = [position for position in range(first, len(kinds)) if kinds[position] not in stale]

    heaviest_first = sorted(occurrences.keys() - stale, key=lambda kind: kind.size, reverse=True)
    gaps = [_period(occurrences[kind], len(kinds)) for kind in heaviest_first]
    period = 1
    for gap in (*gaps, _exact_period([shapes[position] for position in counted])):
        if lcm(period, gap) <= len(counted):
            period = lcm(period, gap)
    return counted[len(counted) % period :]


def _occurrences(kinds: Sequence[Kind]) -> dict[Kind, list[int]]:
    """Where two periods meet, as when a step that generates also logs, that rarer kind stands for each of them."""
    exact = positions_by_kind(kinds)
    occurrences = {}
    for kind, found in exact.items():
        rarer = (other for other in exact if len(exact[other]) < len(found) and other.contains(kind))
        occurrences[kind] = sorted(chain(found, *(exact[other] for other in rarer)))
    return occurrences


def _period(positions: list[int], steps: int) -> int:
    """The regular gap of a kind of step, or else 1."""
    gaps = {later - earlier for earlier, later in pairwise(positions)}
    if len(gaps) != 1:
        return 1
    (gap,) = gaps
    return gap if positions[0] <= gap and positions[-1] + gap >= steps else 1


def _exact_period(shapes: list[int]) -> int:
    return next((gap for gap in range(1, len(shapes) // 2 + 1) if shapes[gap:] == shapes[:-gap]), 1)
