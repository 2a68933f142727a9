"""The copies that attention needs in fp32 alone, when its query has time as its outermost axis.

That is how `nn.MultiheadAttention` calls it. The 16-bit kernels give their results in the query's layout. The fp32
kernel puts the batch first, so its result is copied back once, and each of its three gradients twice.
"""

from collections import defaultdict
from dataclasses import replace

from msgspec import structs

from kerbitat.ops import arguments_of
from kerbitat.ops.builtin.copies import CLONE
from kerbitat.ops.layouts import axes
from kerbitat.record import Tensor, make_call
from kerbitat.simulate.graph import Node, WorkGraph
from kerbitat.simulate.what_if.dropped_copies import without_copies

_TIME_AXIS = -2  # of [batch, heads, time, width]
_COPIES_OF_A_GRADIENT = 2


def _reordered_results(node: Node) -> list[tuple[int, Tensor]]:
    """With their storages."""
    op = arguments_of(node.call) if node.call else None
    if op is None or op.spec.family != "attention":
        return []
    query = op.call.tensor(0)
    if query is None or not axes(query) or axes(query)[-1].dim != _TIME_AXIS or query.shape[0] == 1:
        return []
    results = list(zip(node.writes, op.call.outputs, strict=True))
    return results[:3] if op.spec.is_backward else results[:1]


def without_reordering(graph: WorkGraph) -> WorkGraph:
    reordered: set[int] = set()
    clones = set()
    for node in graph.nodes:
        reordered.update(storage for storage, _ in _reordered_results(node))
        if node.call and node.call.name == CLONE and node.reads[0] in reordered:
            clones.add(node.id)
            reordered.add(node.writes[0])
    return without_copies(graph, clones)


def with_reordering(graph: WorkGraph) -> WorkGraph:
    ids = graph.new_ids()
    by_storage = {allocation.storage: allocation for allocation in graph.allocations}
    clones = defaultdict(list)
    allocations = list(graph.allocations)
    for node in graph.nodes:
        is_backward = node.forward_op >= 0
        for storage, result in _reordered_results(node):
            call = make_call(CLONE, result, outputs=(Tensor(result.shape, result.dtype),))
            for _ in range(_COPIES_OF_A_GRADIENT if is_backward else 1):
                clones[node.id].append(structs.replace(node, id=next(ids), call=call, reads=(storage,), writes=(-1,)))
            if not is_backward and storage in by_storage:  # The next layer keeps the copy, and attention the result.
                allocations.append(structs.replace(by_storage[storage], storage=-1))
    return replace(graph, allocations=allocations).with_nodes_added(clones)
