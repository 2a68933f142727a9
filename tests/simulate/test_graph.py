"""What graph.py and passes.py promise, on recorded profiles under each what-if."""

from dataclasses import replace

import pytest
from msgspec import structs

from kerbitat.gpus import find
from kerbitat.precision import PRECISIONS
from kerbitat.record import DTYPE_BYTES
from kerbitat.simulate.graph import NO_NODE
from kerbitat.simulate.lowering import graph_of
from kerbitat.simulate.pricing.step import price
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.shapes import recorded_batch
from kerbitat.simulate.what_if.passes import PASSES, apply_scenario
from tests.simulate.building import SOURCE, Trace, mm
from tests.snapshot.cases import WHAT_IFS, profile_of


@pytest.mark.parametrize(("source", "options"), [(source, one) for source, each in WHAT_IFS.items() for one in each])
def test_the_passes_keep_a_graph_sound_and_leave_their_input_alone(source, options):
    profile = profile_of(source)
    before = replace(graph_of(profile), batch=options.get("recorded_batch") or recorded_batch(profile))
    nodes_before, allocations_before = list(before.nodes), list(before.allocations)

    after = apply_scenario(before, Scenario(**options))

    assert (before.nodes, list(before.allocations)) == (nodes_before, allocations_before)
    assert sorted(node.id for node in after.nodes) == list(range(len(after.nodes)))
    assert all(node.kernel or node.exchange or node.call for node in after.nodes)
    assert [node.kernel for node in after.nodes if node.kernel] == [node.kernel for node in nodes_before if node.kernel]
    for position, node in enumerate(after.nodes):
        assert all(after.position_of[awaited] < position for awaited in node.after)
        assert all(after.position_of[awaited] <= position for wait in node.waits for awaited in wait.nodes)
    for allocation in after.allocations:
        if allocation.last_op != NO_NODE:
            assert after.position_of[allocation.first_op] <= after.position_of[allocation.last_op]


@pytest.mark.parametrize("run_pass", PASSES)
@pytest.mark.parametrize("source", ["trace_resnet18", "dry_gpt2_fp32"])
def test_a_pass_that_is_not_asked_for_returns_its_graph(source, run_pass):
    graph = graph_of(profile_of(source))
    assert run_pass(graph, Scenario()) is graph


def test_a_recorded_kernel_is_repriced_whichever_pass_has_changed_its_call():
    graph = graph_of(Trace().launch(220, mm()).sync().profile())
    doubled = replace(graph, nodes=[structs.replace(node, call=mm(m=8192)) for node in graph.nodes])
    before_us, after_us = (price(one, [find(SOURCE)], Scenario()).costs.time_us.sum() for one in (graph, doubled))
    assert after_us == pytest.approx(2 * before_us, rel=0.1)


def test_every_precision_has_a_type_whose_size_is_known():
    assert {precision.dtype for precision in PRECISIONS.values()} <= set(DTYPE_BYTES)
