"""A step without some of its copies, where it is known how data flows: each copy is its source again."""

from dataclasses import replace

from msgspec import structs

from kerbitat.ops.builtin.views import ALIAS
from kerbitat.record import Allocation, Call
from kerbitat.simulate.graph import NO_NODE, WorkGraph


def without_copies(graph: WorkGraph, copying_nodes: set[int]) -> WorkGraph:
    source_of: dict[int, int] = {}  # by the copy's storage

    def original(storages: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(source_of.get(storage, storage) for storage in storages)

    nodes = []
    for node in graph.nodes:
        reads = original(node.reads)
        if node.call and node.id in copying_nodes:
            source_of[node.writes[0]] = reads[0]
            node = structs.replace(node, call=Call(ALIAS, node.call.tensors, (), node.call.outputs), host_us=0.0)
        nodes.append(structs.replace(node, reads=reads, writes=original(node.writes)))
    return replace(graph, nodes=nodes, allocations=_merged_allocations(graph, source_of))


def _merged_allocations(graph: WorkGraph, source_of: dict[int, int]) -> list[Allocation]:
    """A source lives for as long as any of its copies did."""

    def end_position(allocation: Allocation) -> int:
        return len(graph.nodes) if allocation.last_op == NO_NODE else graph.position_of[allocation.last_op]

    by_storage = {allocation.storage: allocation for allocation in graph.allocations if allocation.storage >= 0}
    for storage, source_storage in source_of.items():
        if storage not in by_storage or source_storage not in by_storage:
            continue
        copy, source = by_storage[storage], by_storage[source_storage]
        del by_storage[storage]
        by_storage[source_storage] = structs.replace(
            source,
            last_op=max(source, copy, key=end_position).last_op,
            category="gradients" if copy.category == "gradients" else source.category,
        )
    kept = (by_storage.get(one.storage) if one.storage >= 0 else one for one in graph.allocations)
    return [allocation for allocation in kept if allocation]
