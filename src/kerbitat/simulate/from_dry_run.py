"""From a dry run to its work graph: one node for each op."""

from dataclasses import replace

from kerbitat.ops import Lowered, arguments_of
from kerbitat.ops.builtin.collectives import collective_of, whole_buffer_bytes
from kerbitat.ops.builtin.copies import Transfer
from kerbitat.record import Call, Group, Host, Profile
from kerbitat.simulate.constants import STAGED_COPY_BYTES, fitted
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE
from kerbitat.simulate.graph import Exchange, Gradient, HostWait, Node, WorkGraph
from kerbitat.simulate.host import GRAPH_GAP_US

_NOTHING_MEASURED = (
    "Nothing was measured: each op is priced from its shapes, and the host's time from the ops and Python."
)


def graph_of_dry_run(profile: Profile) -> WorkGraph:
    blocks_host = [_blocks_host(call) for call in profile.calls]
    gaps_us = [_gap_us(call) for call in profile.calls]
    groups = {number: group for number, group in enumerate(profile.groups) if len(group.ranks) > 1}
    nodes = [
        Node(
            id=index,
            call=profile.calls[op.call],
            phase=op.phase,
            module=op.module,
            line=op.line,
            recorded_op=index,
            exchange=exchange_of(profile.calls[op.call], groups[op.group]) if op.group in groups else None,
            stream=op.stream,
            lane=COMMUNICATION if op.group >= 0 else COMPUTE,
            after=op.after,
            waits=(HostWait((index,)),) if blocks_host[op.call] else (),
            gap_us=GRAPH_GAP_US if op.replayed else gaps_us[op.call],
            in_cuda_graph=op.replayed,
            compiled=op.compiled,
            python_calls=op.python_calls,
            host_work=op.host_work,
            is_fused=op.generated,
            reads=op.reads,
            writes=op.writes,
            forward_op=op.forward_op,
        )
        for index, op in enumerate(profile.ops)
    ]
    graph = WorkGraph(
        nodes=nodes,
        settings=profile.settings,
        allocations=profile.allocations,
        gradients=_gradients(profile),
        world_size=profile.world_size,
        is_pipelined=_is_in_a_loop(profile),
        explanation=(_NOTHING_MEASURED,),
    )
    return _on_host(graph, profile.host) if profile.host else graph


def _is_in_a_loop(profile: Profile) -> bool:
    """Nothing waits at the end of a script's step unless it does so itself. A pipeline's stages are played apart."""
    return profile.watched is not None and profile.watched.steps > 1 and not profile.peers


def exchange_of(call: Call, group: Group) -> Exchange:
    return Exchange(collective_of(call), whole_buffer_bytes(call), len(group.ranks), group)


def _on_host(graph: WorkGraph, host: Host) -> WorkGraph:
    usual_us = fitted().usual_launch_us
    graph = replace(graph, host_scale=host.launch_us / usual_us, host_gpu=host.gpu)
    return graph.explained(
        f"The host is that of the dry run's machine, which was measured to launch a tiny op in {host.launch_us:.1f} "
        f"µs. A usual one takes {usual_us:.1f}."
    )


def _gap_us(call: Call) -> float:
    """While one of an op's streams is between two kernels, its others keep the GPU busy."""
    op = arguments_of(call)
    streams = op.spec.streams(op) if op.spec.streams else 1
    return fitted().gap_us / max(1, streams)


def _blocks_host(call: Call) -> bool:
    op = arguments_of(call)
    if op.spec.waits_for_gpu:
        tensor = call.tensor(0)
        return tensor is None or not tensor.on_host
    is_asynchronous = op.has("non_blocking") and op.value("non_blocking") is True
    return any(not (is_asynchronous and _can_run_alone(transfer)) for transfer in Lowered(call).transfers)


def _can_run_alone(transfer: Transfer) -> bool:
    """From pageable memory, the host itself feeds the copy, whatever the call asks for."""
    return transfer.is_pinned or transfer.nbytes <= STAGED_COPY_BYTES


def _gradients(profile: Profile) -> list[Gradient]:
    """One that was there before the step and is freed in it belongs to the step before."""
    found = [
        Gradient(one.first_op, one.nbytes)
        for one in profile.allocations
        if one.category == "gradients" and (one.last_op < 0 or one.first_op >= 0)
    ]
    return sorted(found)
