"""What autocast does to a step's storages: some shrink, casts make copies, and backward keeps those instead."""

from typing import NamedTuple

from msgspec import structs

from kerbitat.record import Allocation, Tensor
from kerbitat.simulate.graph import NO_NODE, Node, WorkGraph
from kerbitat.simulate.what_if.dtypes import FLOAT32, stored_as


class Copy(NamedTuple):
    """The result of one of autocast's casts."""

    node: int
    storage: int
    tensor: Tensor
    source: int  # the storage that it was cast from
    is_cached: bool  # A weight's copy is kept until the forward pass ends.


class _Uses:
    """Nodes go by their ids."""

    def __init__(self, graph: WorkGraph) -> None:
        self._position_of = graph.position_of
        self.last_user = {storage: node for node in graph.nodes for storage in (*node.reads, *node.writes)}
        self.end_of_phase: dict[int, int] = {}
        self._end_of_function: dict[int, int] = {}  # the last of the backward ops that belong to one forward op
        following = None
        for node in reversed(graph.nodes):
            is_same_phase = following is not None and following.phase == node.phase
            is_same_function = following is not None and NO_NODE != node.forward_op == following.forward_op
            self.end_of_phase[node.id] = self.end_of_phase[following.id] if following and is_same_phase else node.id
            self._end_of_function[node.id] = (
                self._end_of_function[following.id] if following and is_same_function else node.id
            )
            following = node

    def release(self, node: Node) -> int:
        """Autograd lets go of what a backward op has read once all the ops of that function have run."""
        return self._end_of_function[node.id]

    def later(self, *ids: int) -> int:
        return max(ids, key=self._position_of.__getitem__)


def allocations_under_autocast(
    before: WorkGraph, after: WorkGraph, dtype_of: dict[int, str], copies: list[Copy]
) -> list[Allocation]:
    old_uses, new_uses = _Uses(before), _Uses(after)
    cast_nodes = {copy.node for copy in copies}
    by_storage = {allocation.storage: allocation for allocation in before.allocations}

    def new_end(storage: int) -> int:
        user = new_uses.last_user[storage]
        return user.id if user.id in cast_nodes else new_uses.release(user)

    allocations = []
    for allocation in before.allocations:
        storage = allocation.storage
        if storage in dtype_of and allocation.dtype == FLOAT32:
            allocation = stored_as(allocation, dtype_of[storage])
        if storage in dtype_of and allocation.category == "gradients":  # Its copy is the weight's gradient now.
            allocation = structs.replace(allocation, category="temporaries", last_op=new_end(storage))
        elif (
            _is_kept_by_autograd(allocation, old_uses)
            and new_uses.last_user[storage].id != old_uses.last_user[storage].id
        ):
            allocation = structs.replace(allocation, last_op=new_end(storage))
        allocations.append(allocation)

    for copy in copies:
        source = by_storage.get(copy.source)
        maker = after.nodes[after.position_of[copy.node]]
        is_batched = source is None or source.batched
        allocation = Allocation(
            nbytes=copy.tensor.nbytes,
            category="activations" if is_batched and maker.forward_op == NO_NODE else "temporaries",
            first_op=copy.node,
            last_op=new_end(copy.storage),
            dtype=copy.tensor.dtype,
            batched=is_batched,
            storage=copy.storage,
        )
        if copy.is_cached:
            allocation.last_op = new_uses.later(allocation.last_op, new_uses.end_of_phase[copy.node])
        elif source and source.category == "gradients" and copy.tensor.dtype == FLOAT32:
            allocation.category = "gradients"
            allocation.last_op = source.last_op
        allocations.append(allocation)
    return allocations


def _is_kept_by_autograd(allocation: Allocation, uses: _Uses) -> bool:
    """It ends with its last use in backward, so nothing else holds it."""
    user = uses.last_user.get(allocation.storage) if allocation.storage >= 0 else None
    if user is None or user.phase != "backward" or allocation.last_op == NO_NODE:
        return False
    return uses.later(allocation.last_op, uses.release(user)) == uses.release(user)
