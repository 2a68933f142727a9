"""PyTorch's caching allocator, with its default settings and one stream.

`max_memory_allocated` counts whole blocks, and a block can be up to 1 MiB larger than what was asked for. Blocks are
cut from segments, and a segment cannot be given back to the driver while any part of it is in use.
"""

from bisect import bisect_left, insort
from dataclasses import dataclass

MIB = 1 << 20
_ROUNDING = 512
_SMALL, _SMALL_SEGMENT = MIB, 2 * MIB
_MEDIUM, _MEDIUM_SEGMENT = 10 * MIB, 20 * MIB
_LARGE_ROUNDING = 2 * MIB


@dataclass(slots=True, eq=False)
class Block:
    address: int
    size: int
    small: bool
    segment_size: int
    used: bool = False
    before: "Block | None" = None
    after: "Block | None" = None


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Allocator:
    def __init__(self) -> None:
        self.allocated_bytes = 0
        self.pinned_bytes = 0  # in segments that are at least partly in use
        self._end = 0
        self._free: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}

    def allocate(self, nbytes: int) -> Block:
        size = _round_up(max(nbytes, 1), _ROUNDING)
        small = size <= _SMALL
        pool = self._free[small]
        best = bisect_left(pool, (size,))
        block = pool.pop(best)[2] if best < len(pool) else self._new_segment(size, small)
        if block.size == block.segment_size:
            self.pinned_bytes += block.size
        spare = block.size - size
        if spare >= _ROUNDING if small else spare > _SMALL:
            rest = Block(block.address + size, spare, small, block.segment_size, before=block, after=block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            insort(pool, (rest.size, rest.address, rest))
        block.used = True
        self.allocated_bytes += block.size
        return block

    def _new_segment(self, size: int, small: bool) -> Block:
        size = _SMALL_SEGMENT if small else _MEDIUM_SEGMENT if size < _MEDIUM else _round_up(size, _LARGE_ROUNDING)
        self._end += size
        return Block(self._end - size, size, small, size)

    def free(self, block: Block) -> None:
        self.allocated_bytes -= block.size
        block.used = False
        pool = self._free[block.small]
        for neighbour in (block.before, block.after):
            if neighbour is None or neighbour.used:
                continue
            del pool[bisect_left(pool, (neighbour.size, neighbour.address))]
            first, second = (neighbour, block) if neighbour.address < block.address else (block, neighbour)
            first.size, first.after = first.size + second.size, second.after
            if second.after:
                second.after.before = first
            block = first
        if block.size == block.segment_size:
            self.pinned_bytes -= block.size
        insort(pool, (block.size, block.address, block))
