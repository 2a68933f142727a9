"""From the storages that a dry run saw to those that a GPU would hold."""

from collections import defaultdict

from kerbitat.capture.dry.storages import Block
from kerbitat.record import Allocation, Call, Op
from kerbitat.record.events import Category


def _category(block: Block) -> Category:
    return block.category or ("activations" if block.phase == "forward" and block.batched else "temporaries")


def _accumulate_in_place(allocations: list[Allocation], calls: list[Call], ops: list[Op]) -> None:
    """Autograd sums two gradients into one of them, except when a dispatch mode is watching."""
    dying = defaultdict(list)
    for allocation in allocations:
        dying[allocation.last_op].append(allocation)
    for total in allocations:
        index = total.first_op
        if 0 < index < len(ops) and ops[index].phase == "backward" and calls[ops[index].call].name == "aten::add":
            for part in dying[index]:
                if part.nbytes == total.nbytes and 0 <= part.first_op < index:
                    part.last_op = index - 1
                    break


def allocations_of(blocks: list[Block], calls: list[Call], ops: list[Op]) -> list[Allocation]:
    allocations = []
    for block in blocks:
        first = min(block.first_op, len(ops) - 1)
        last = -1 if block.last_op < 0 else max(first, block.last_op)
        category = _category(block)
        allocations.append(Allocation(block.nbytes, category, first, last, block.dtype, block.batched, block.number))
    _accumulate_in_place(allocations, calls, ops)
    return allocations
