"""A step whose host does less: it replays a CUDA graph, or is faster."""

from dataclasses import replace

from msgspec import structs

from kerbitat.notices import NoticeKind, Weight
from kerbitat.simulate.graph import WorkGraph
from kerbitat.simulate.host import GRAPH_GAP_US, GRAPH_LAUNCH_US
from kerbitat.simulate.scenario import Scenario

_EDGE = 0.05  # chosen: a wait among this share of the first or last nodes can stay outside the graph
_GRAPH_SIGMA = 0.03  # chosen: log-scale error of device time

_WAITS_IN_GRAPH = NoticeKind(
    "waits_in_cuda_graph",
    Weight.CRITICAL,
    "The host waits for the GPU {times} in the middle of the step, as .item() does. A CUDA graph cannot hold such a "
    "wait: this time assumes that they are removed first.",
)


def as_cuda_graph(graph: WorkGraph, scenario: Scenario) -> WorkGraph:
    """One launch replays all kernels. The host keeps only the work that was not launching, such as loading data."""
    if not scenario.cuda_graphs:
        return graph
    nodes = []
    waits_inside = 0
    launch_us = graph.idle_us + GRAPH_LAUNCH_US
    for position, node in enumerate(graph.nodes):
        progress = (position + 1) / len(graph.nodes)
        is_at_end = progress >= 1 - _EDGE
        if progress > _EDGE and not is_at_end:
            waits_inside += len(node.waits)
        replayed = structs.replace(
            node,
            host_us=0.0 if position else launch_us,
            gap_us=min(node.gap_us, GRAPH_GAP_US),
            in_cuda_graph=True,
            waits=tuple(wait._replace(delay_us=0.0) for wait in node.waits if is_at_end),
        )
        nodes.append(replayed)

    graph = replace(graph, nodes=nodes, tail_us=0.0).doubted(_GRAPH_SIGMA)
    if waits_inside:
        times = f"{waits_inside} times" if waits_inside > 1 else "1 time"
        graph = graph.warned(_WAITS_IN_GRAPH(times=times, waits=waits_inside))
    return graph.explained("The step is taken to be replayed from one CUDA graph, which needs fixed shapes.")


def at_host_speed(graph: WorkGraph, scenario: Scenario) -> WorkGraph:
    if scenario.host_speed == 1:
        return graph
    return replace(graph, host_scale=graph.host_scale / scenario.host_speed)
