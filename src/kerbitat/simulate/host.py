"""The host's time for ops that were not timed. It follows from their kinds, and from the Python between them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import numpy as np

from kerbitat.cost.costs import Floats
from kerbitat.ops import arguments_of, spec_of
from kerbitat.ops.builtin.lists import CPU_OPTIMIZER
from kerbitat.record import Call
from kerbitat.record.events import PYTHON_CALL
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.graph import NO_NODE, Node

LAUNCH_REFERENCE = "H100 SXM"  # the GPU with which the host's costs were measured
GRAPH_LAUNCH_US = 8.0  # chosen: the host's time to launch a CUDA graph
GRAPH_GAP_US = 0.3  # chosen: between two of its kernels
AUTOGRAD_THREAD = "autograd_thread"  # Waking it and coming back, with cold caches. Further passes find them warm.
_UNFITTED_US = {"weight_on_cpu": 0.22e-3}  # chosen: Adam moves 28 bytes for each, at about 130 GB/s

_LIBRARY_KINDS = ("gemm", "convolution", "attention")

# tracked: a forward op that autograd records
Mode = Literal["plain", "tracked", "backward", "compiled", "compiled_backward"]
Units = dict[str, float]  # amounts of the things whose times are in `Constants.op_host_us`


def host_units(call: Call, mode: Mode, launches: float) -> Units:
    """What an op asks of the host. Each unit includes the dispatch or autograd around it."""
    if call.name == CPU_OPTIMIZER:
        return {"weight_on_cpu": float(arguments_of(call).integer("weights"))}
    spec = spec_of(call.name)
    kind = "from_python" if call.name.startswith("triton::") else spec.host
    if kind == "collective":
        return {kind: 1.0}
    further = {"rnn_launch" if spec.family == "rnn" else "further_launch": max(0.0, launches - 1)}
    if mode in ("compiled", "compiled_backward"):  # It calls libraries as eager code does, with no autograd around.
        library_call = {kind: 1.0} | further if kind in _LIBRARY_KINDS else {"compiled_launch": launches}
        return library_call | {"compiled_backward": float(mode == "compiled_backward" and launches > 0)}
    if kind == "list":
        return {"list": 1.0, "listed_tensor": float(sum(map(len, call.tensors)))}
    unit = kind if launches else "view"
    if mode == "backward":
        return {f"{unit}_backward": 1.0} | further
    return {unit: 1.0, "tracked": float(mode == "tracked")} | further


def _modes(nodes: Sequence[Node]) -> list[Mode]:
    """A profile that does not link backward ops to forward ones is taken to track its whole forward pass."""
    differentiated = {node.forward_op for node in nodes} - {NO_NODE}
    tracks_all = not differentiated and any(node.phase == "backward" for node in nodes)

    def mode_of(node: Node) -> Mode:
        if node.compiled:
            return "compiled_backward" if node.phase == "backward" else "compiled"
        if node.phase == "backward":
            return "backward"
        is_tracked = node.recorded_op in differentiated or (tracks_all and node.phase == "forward")
        return "tracked" if is_tracked else "plain"

    return [mode_of(node) for node in nodes]


def units_by_node(nodes: Sequence[Node], launches: Floats) -> tuple[list[Units], list[int]]:
    """The distinct sets of units, and each node's index among them."""
    numbers: dict[tuple[Call | None, Mode, float], int] = {}
    number_of_node = []
    for node, mode, count in zip(nodes, _modes(nodes), launches.tolist(), strict=True):
        number_of_node.append(numbers.setdefault((node.call, mode, count), len(numbers)))
    units = [host_units(call, mode, count) if call else {} for call, mode, count in numbers]
    return units, number_of_node


def units_between_ops(nodes: Sequence[Node], usual_calls: float) -> dict[str, Floats]:
    """The amount of each before each node. Those made from one op share its own, and compiled code has no Python."""
    amounts: dict[str, Floats] = defaultdict(lambda: np.zeros(len(nodes)))
    in_backward = [position for position, node in enumerate(nodes) if node.phase == "backward" and node.host_us is None]
    if in_backward:
        amounts[AUTOGRAD_THREAD][in_backward[0]] += 0.5
        amounts[AUTOGRAD_THREAD][in_backward[-1]] += 0.5

    ops_seen = set()
    for position, node in enumerate(nodes):
        if node.call is None or node.is_left_to_fuse or node.recorded_op in ops_seen:
            continue
        ops_seen.add(node.recorded_op)
        is_in_python = node.phase == "forward" and not node.compiled
        amounts[PYTHON_CALL][position] = node.python_calls if node.python_calls >= 0 else usual_calls * is_in_python
        for unit, count in node.host_work:
            amounts[unit][position] = count
    return amounts


def modelled_host_us(nodes: Sequence[Node], launches: Floats) -> Floats:
    """For each node. A CUDA graph is launched once, with its first node."""
    us_of_unit = fitted().op_host_us | _UNFITTED_US
    distinct_units, number_of_node = units_by_node(nodes, launches)
    distinct_us = [sum(us_of_unit[unit] * amount for unit, amount in units.items()) for units in distinct_units]
    host_us = np.array(distinct_us, float)[number_of_node]
    for unit, amounts in units_between_ops(nodes, fitted().usual_python_calls).items():
        host_us += us_of_unit[unit] * amounts

    in_graph = np.array([node.in_cuda_graph for node in nodes])
    follows_graph_node = np.append(False, in_graph[:-1])
    host_us[in_graph] = 0.0
    host_us[in_graph & ~follows_graph_node] = GRAPH_LAUNCH_US
    return host_us
