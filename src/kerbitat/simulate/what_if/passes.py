"""The passes, in the order in which they run.

A pass:
- returns a new graph and changes nothing in the one it is given, which `graph_of` keeps for the next prediction;
- returns that same graph if the scenario does not ask for it;
- works on a trace too, or raises an `InputError`. Only a graph that `follows_data` has `reads` and `writes`;
- keeps the allocations in step with the calls. If `is_peak_measured`, it uses `with_peak_rescaled` for that;
- says what it did with `explained`, and adds its own error to the range with `doubted`.
"""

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

# Precision comes first, so that later passes resize its casts, drop those of sharded weights, and fuse the rest.
PASSES: tuple[Pass, ...] = (in_precision, at_batch, on_several_gpus, fused, as_cuda_graph, at_host_speed)


def graph_as_run(profile: Profile) -> WorkGraph:
    """With no what-if: only what the profile itself asks for, such as fusion."""
    return apply_scenario(graph_of(profile), Scenario())


def apply_scenario(graph: WorkGraph, scenario: Scenario) -> WorkGraph:
    for run_pass in PASSES:
        graph = run_pass(graph, scenario)
    return graph
