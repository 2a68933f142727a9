"""From a graph's nodes to the arrays that the engine plays."""

import numpy as np

from kerbitat.cost.costs import Costs, Floats, Ints
from kerbitat.simulate.engine import COMMUNICATION, TRANSFER, Schedule, Wait
from kerbitat.simulate.graph import Node, WorkGraph
from kerbitat.simulate.host import modelled_host_us


def schedule_of(graph: WorkGraph, costs: Costs, launches: Floats, reference_us: Floats) -> Schedule:
    """`launches` and `reference_us` are each node's kernels and their time on the host's reference GPU."""
    nodes, position_of = graph.nodes, graph.position_of
    host_us = np.array([node.host_us for node in nodes], float)
    is_modelled = np.isnan(host_us)
    if is_modelled.any():
        host_us = np.where(is_modelled, modelled_host_us(nodes, launches), host_us)
    done_us = np.cumsum(host_us)

    # An op of many kernels keeps the GPU busy while the host is still launching the rest.
    later_kernels_share = 1 - 1 / np.maximum(launches, 1)
    head_start_us = np.minimum(host_us, reference_us) * later_kernels_share * is_modelled

    waits = [
        Wait(
            before=position + 1,
            at_us=float(done_us[position]) + wait.delay_us,
            items=[position_of[awaited] for awaited in wait.nodes],
            closing=wait.is_closing,
        )
        for position, node in enumerate(nodes)
        for wait in node.waits
    ]
    after = {position_of[node.id]: [position_of[awaited] for awaited in node.after] for node in nodes if node.after}
    is_queued = np.array([not node.in_cuda_graph for node in nodes])
    schedule = Schedule(
        issue_us=done_us - head_start_us,
        host_us=float(done_us[-1]) + graph.tail_us,
        gap_us=np.array([node.gap_us for node in nodes]),
        stream=np.array([node.stream for node in nodes]),
        lane=_lanes(nodes, costs),
        slots=launches * is_queued,
        after=after,
        waits=waits,
        pipelined=graph.is_pipelined,
    )
    return schedule.with_host_scaled(graph.host_scale)


def _lanes(nodes: list[Node], costs: Costs) -> Ints:
    """A recorded kernel has its lane. Of an op, the cost model tells."""
    lanes = np.array([node.lane for node in nodes])
    is_op = np.array([node.kernel is None for node in nodes])
    lanes[is_op & costs.is_of("transfer")] = TRANSFER
    lanes[is_op & costs.is_of("communication")] = COMMUNICATION
    return lanes
