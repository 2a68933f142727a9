"""The passes, in the order in which they run."""

from collections.abc import Callable

from kerbitat.record import Profile
from kerbitat.simulate.graph import WorkGraph
from kerbitat.simulate.lowering import graph_of
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.what_if.batch.rewrite import at_batch
from kerbitat.simulate.what_if.fusion.rewrite import fused
from kerbitat.simulate.what_if.host import as_cuda_graph, at_host_speed
from kerbitat.simulate.what_if.parallel.rewrite import on_several_gpus
from kerbitat.simulate.what_if.precision.rewrite import in_precision

Pass = Callable[[WorkGraph, Scenario], WorkGraph]

# Autocast's casts grow with the batch, FSDP drops those of the weights, and those that are left are fused.
PASSES: tuple[Pass, ...] = (in_precision, at_batch, on_several_gpus, fused, as_cuda_graph, at_host_speed)


def graph_as_run(profile: Profile) -> WorkGraph:
    """With no what-if: only what the profile itself asks for, such as fusion."""
    return apply_scenario(graph_of(profile), Scenario())


def apply_scenario(graph: WorkGraph, scenario: Scenario) -> WorkGraph:
    for run_pass in PASSES:
        graph = run_pass(graph, scenario)
    return graph
