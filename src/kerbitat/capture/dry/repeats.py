"""Ops that were put on the tape again, by a replay. They are the same objects, and still refer to the first run.

Their references are corrected only for the few stretches that become a profile, which keeps a replay cheap.
"""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from kerbitat.record import Op

Numbers = dict[int, int]  # from the numbers of the first run's storages to those of the replay's


class Repeat(NamedTuple):
    places: range  # on the tape
    shift: int  # from the places of the first run
    forward_shift: int  # likewise, for the forward pass that a backward pass belongs to
    numbers: Numbers

    def corrected(self, op: Op) -> Op:
        forward_op = op.forward_op
        if forward_op >= 0:
            is_inside = forward_op + self.shift in self.places
            forward_op += self.shift if is_inside else self.forward_shift
        reads = tuple(self.numbers.get(number, number) for number in op.reads)
        writes = tuple(self.numbers.get(number, number) for number in op.writes)
        after = tuple(place + self.shift for place in op.after)
        return replace(op, reads=reads, writes=writes, forward_op=forward_op, after=after)


def corrected_ops(ops: list[Op], repeats: list[Repeat], places: range) -> Iterator[Op]:
    for place in places:
        begun = bisect_right(repeats, place, key=lambda repeat: repeat.places.start)
        latest = repeats[begun - 1] if begun else None
        yield latest.corrected(ops[place]) if latest and place in latest.places else ops[place]
