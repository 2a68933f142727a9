"""Grouped matmuls as a loop on the host. This is the one case in which the host's work depends on the GPU."""

from collections import defaultdict
from dataclasses import replace

from msgspec import structs

from kerbitat.gpus import Gpu
from kerbitat.ops import arguments_of
from kerbitat.ops.builtin.matmul import GROUPED_MATMUL, expert_loop, has_grouped_kernels
from kerbitat.ops.lowering import ODD_ARGUMENTS
from kerbitat.ops.work import USERS_COSTS
from kerbitat.record import Call, Profile
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.graph import HostWait, Node, WorkGraph

_EXPLANATION = (
    "PyTorch has grouped matmul kernels only for bf16 on Hopper and data-centre Blackwell. Here it waits for the GPU "
    "at each grouped matmul, and then launches one matmul for each expert."
)


def split_by_grouped_kernels(profile: Profile, gpus: list[Gpu]) -> list[list[int]]:
    """The GPUs' positions, in groups that can share one timeline of the host."""
    may_differ = profile.origin == "dry" and _has_grouped_matmuls(profile)
    groups = defaultdict(list)
    for position, gpu in enumerate(gpus):
        groups[may_differ and has_grouped_kernels(gpu)].append(position)
    return list(groups.values())


def _has_grouped_matmuls(profile: Profile) -> bool:
    others = [*profile.peers, *(stretch.profile for stretch in profile.stretches)]
    return any(call.name == GROUPED_MATMUL for call in profile.calls) or any(map(_has_grouped_matmuls, others))


def with_expert_loops(graph: WorkGraph, gpu: Gpu) -> WorkGraph:
    """A trace keeps the launches and waits that it recorded. A CUDA graph cannot hold such a loop."""
    if graph.baseline or GROUPED_MATMUL in USERS_COSTS:
        return graph
    loops = {call: _loop_of(call, gpu) for call in graph.calls if call.name == GROUPED_MATMUL}
    if not any(loops.values()):
        return graph

    new_ids = graph.new_ids()
    nodes = []
    for node in graph.nodes:
        if node.call and not node.in_cuda_graph and (loop := loops.get(node.call)):
            # The last takes the op's id, since other nodes may wait for its result.
            ids = [*(next(new_ids) for _ in loop[:-1]), node.id]
            nodes += _unrolled(node, loop, ids)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes).explained(_EXPLANATION) if len(nodes) > len(graph.nodes) else graph


def _loop_of(call: Call, gpu: Gpu) -> list[Call]:
    try:
        return expert_loop(arguments_of(call), gpu)
    except ODD_ARGUMENTS:
        return []


def _unrolled(node: Node, loop: list[Call], ids: list[int]) -> list[Node]:
    """The loop is in C++, so its later matmuls cost the host only their launch."""
    read_back, first, *later = (structs.replace(node, id=id_, call=call) for id_, call in zip(ids, loop, strict=True))
    launch_us = fitted().op_host_us["further_launch"]
    waiting = structs.replace(read_back, waits=(HostWait((read_back.id,)),))
    return [waiting, first, *(structs.replace(matmul, host_us=launch_us) for matmul in later)]
