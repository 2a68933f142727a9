"""An estimate of what torch.compile makes of a dry run's compiled ops: fewer kernels, and fewer storages."""

from dataclasses import replace

from msgspec import structs

from kerbitat.notices import NoticeKind, Weight
from kerbitat.ops import arguments_of
from kerbitat.ops.builtin.pointwise import FUSED
from kerbitat.ops.builtin.views import ALIAS
from kerbitat.record import Call, make_call
from kerbitat.simulate.graph import WorkGraph
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.what_if.fusion_plan import FusedKernel, FusionPlan

_ABSORBED = Call(ALIAS)
_ESTIMATED = NoticeKind(
    "fusion_estimated",
    Weight.MINOR,
    "torch.compile's fusion is reflected in the time as an estimate: the compiler was not run.",
)


def fused(graph: WorkGraph, scenario: Scenario) -> WorkGraph:
    """The recording says which ops are compiled, so this pass asks nothing of the scenario."""
    if not any(node.compiled for node in graph.nodes):
        return graph
    plan = FusionPlan(graph.nodes)
    nodes = list(graph.nodes)
    for position, call in plan.library_calls.items():
        nodes[position] = structs.replace(nodes[position], call=_as_compiled(call))
    for kernel in plan.kernels:
        *absorbed, last = sorted(kernel.positions)
        for position in absorbed:
            nodes[position] = structs.replace(nodes[position], call=_ABSORBED)
        nodes[last] = structs.replace(nodes[last], call=_fused_call(kernel))
    graph = replace(graph, nodes=nodes)
    return graph.warned(_ESTIMATED()) if plan.kernels else graph


def _as_compiled(call: Call) -> Call:
    op = arguments_of(call)
    return op.spec.when_compiled(op) if op.spec.when_compiled else call


def _fused_call(kernel: FusedKernel) -> Call:
    reads = [*kernel.reads.values()] * kernel.passes
    return make_call(FUSED, reads, kernel.writes, kernel.elements, len(kernel.positions), kernel.reduces)
