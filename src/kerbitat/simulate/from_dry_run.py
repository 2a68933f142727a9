"""From a dry run to its work graph: one node for each op, on one stream."""

from kerbitat.ops import Lowered, arguments_of
from kerbitat.record import Call, Profile
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.graph import Gradient, HostWait, Node, WorkGraph
from kerbitat.simulate.host import GRAPH_GAP_US

_NOTHING_MEASURED = "Nothing was measured: each op is priced from its shapes, and the host's time from the ops' kinds."


def graph_of_dry_run(profile: Profile) -> WorkGraph:
    blocks_host = [_blocks_host(call) for call in profile.calls]
    gap_us = fitted().gap_us
    nodes = [
        Node(
            id=index,
            call=profile.calls[op.call],
            phase=op.phase,
            module=op.module,
            line=op.line,
            recorded_op=index,
            waits=(HostWait((index,)),) if blocks_host[op.call] else (),
            gap_us=GRAPH_GAP_US if op.replayed else gap_us,
            in_cuda_graph=op.replayed,
            compiled=op.compiled,
            reads=op.reads,
            writes=op.writes,
            gradient_of=op.gradient_of,
        )
        for index, op in enumerate(profile.ops)
    ]
    return WorkGraph(
        nodes=nodes,
        settings=profile.settings,
        allocations=profile.allocations,
        gradients=_gradients(profile),
        explanation=(_NOTHING_MEASURED,),
    )


def _blocks_host(call: Call) -> bool:
    op = arguments_of(call)
    if op.spec.waits_for_gpu:
        tensor = call.tensor(0)
        return tensor is not None and not tensor.on_host
    return bool(Lowered(call).transfers) and call.value(2) is not True


def _gradients(profile: Profile) -> list[Gradient]:
    """One that was there before the step and is freed in it belongs to the step before."""
    found = [
        Gradient(one.first_op, one.nbytes)
        for one in profile.allocations
        if one.category == "gradients" and (one.last_op < 0 or one.first_op >= 0)
    ]
    return sorted(found)
