"""What repeats among a script's steps, and so which of those that were watched make up the mean step."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise

from kerbitat.capture.dry.cutting import Ranges
from kerbitat.capture.dry.tape import Tape
from kerbitat.record import Call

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


def positions_by_kind(kinds: Sequence[Hashable]) -> dict[Hashable, list[int]]:
    positions = defaultdict(list)
    for position, kind in enumerate(kinds):
        positions[kind].append(position)
    return positions


def is_overdue(positions: list[int], steps: int) -> bool:
    """Whether a kind of step would have come again by now, if it recurred."""
    longest_gap = max((later - earlier for earlier, later in pairwise(positions)), default=positions[0] + 1)
    return steps - 1 - positions[-1] > longest_gap + (1 if len(positions) > 1 else 0)


def counted_steps(kinds: Sequence[Hashable], shapes: Sequence[int], has_ended: bool) -> list[int]:
    """The steps whose mean is that of a long run. `kinds` tell steps apart by their ops, and `shapes` by all.

    They are whole periods of whatever recurs. Left out are the warm-up and, unless the script was seen to its end,
    kinds of step that have stopped coming.
    """
    if len(kinds) <= WARM_UP_STEPS:
        return [len(kinds) - 1]
    positions = positions_by_kind(kinds)
    is_second_unique = positions[kinds[1]] == [1]
    first = 2 if is_second_unique else 1
    stale = {kind for kind, found in positions.items() if not has_ended and is_overdue(found, len(kinds))}
    counted = [position for position in range(first, len(kinds)) if kinds[position] not in stale]
    periods = [_period(found, len(kinds)) for kind, found in positions.items() if kind not in stale]
    period = max(*periods, _exact_period([shapes[position] for position in counted]))
    whole = len(counted) // period * period
    return counted[len(counted) - whole :] if whole else counted


def _period(positions: list[int], steps: int) -> int:
    """The regular gap of a kind of step, or else 1."""
    gaps = {later - earlier for earlier, later in pairwise(positions)}
    if len(gaps) != 1:
        return 1
    (gap,) = gaps
    return gap if positions[0] <= gap and positions[-1] + gap >= steps else 1


def _exact_period(shapes: list[int]) -> int:
    return next((gap for gap in range(1, len(shapes) // 2 + 1) if shapes[gap:] == shapes[:-gap]), 1)
