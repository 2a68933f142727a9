"""The cost of collectives on the target's links."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from kerbitat.cost import training_runs
from kerbitat.cost.collectives import Fabric, collective_us, fabric_of, with_logs
from kerbitat.cost.costs import MODELLED, Costs, Floats, costs_of_times
from kerbitat.gpus import Gpu
from kerbitat.record import Group
from kerbitat.simulate.engine import COMPUTE
from kerbitat.simulate.from_trace.baseline import Baseline, source_gpu
from kerbitat.simulate.from_trace.lowering import recorded_exchanges
from kerbitat.simulate.graph import Exchange, Node
from kerbitat.simulate.scenario import Scenario

_SHORTEST_US = 1.0


def fabric_for(gpu: Gpu, scenario: Scenario) -> Fabric:
    fabric = fabric_of(gpu, scenario.gpus_per_node, scenario.network_gb_s_per_node)
    return with_logs(fabric, scenario.nccl_logs, gpu)


def cost_of_exchanges(nodes: list[Node], fabrics: list[Fabric]) -> Costs:
    exchanges = [node.exchange for node in nodes if node.exchange]
    time_us = np.array([_transfer_us(exchanges, fabric) for fabric in fabrics])
    return costs_of_times(time_us, "communication", MODELLED)


def _transfer_us(exchanges: Sequence[Exchange], fabric: Fabric) -> Floats:
    collectives = np.array([exchange.collective for exchange in exchanges])
    sizes = np.array([exchange.nbytes for exchange in exchanges])
    gpus = np.array([exchange.gpus for exchange in exchanges])
    per_domain = np.array([gpus_in_one_domain(exchange.group, fabric.domain) for exchange in exchanges])
    time_us = np.zeros(len(exchanges))
    for collective in set(collectives.tolist()):
        chosen = collectives == collective
        time_us[chosen] = collective_us(collective, sizes[chosen], gpus[chosen], fabric, per_domain[chosen])
    return np.maximum(time_us, _SHORTEST_US)


@lru_cache(maxsize=1024)
def gpus_in_one_domain(group: Group | None, domain: int) -> float:
    """Of a group, on average. Ranks fill one domain after another, as torchrun numbers them."""
    if group is None:
        return domain
    return len(group.ranks) / len({rank // domain for rank in group.ranks})


def as_in_a_training_run(costs: Costs, nodes: list[Node]) -> Costs:
    """With the added collectives and the kernels slowing each other, by the equations of `cluster/step/timing.py`."""
    constants = training_runs.fitted()
    is_exchange = np.array([node.exchange is not None for node in nodes])
    is_beside = np.array([node.beside_traffic for node in nodes])
    traffic_us = costs.time_us[:, is_exchange].sum(axis=1, keepdims=True)
    window_us = np.maximum(costs.time_us[:, is_beside].sum(axis=1, keepdims=True), _SHORTEST_US)
    hidden_us = np.minimum(traffic_us, window_us / constants["collective"])

    time_us = costs.time_us.copy()
    # DDP's buckets queue up. Each of FSDP's collectives starts when a block does, and so waits for its slowest GPU.
    is_sharding = np.array([bool(node.exchange and node.exchange.collective != "all_reduce") for node in nodes])
    time_us[:, is_sharding] *= constants["collective"]
    lost_us = constants["hidden_share"] * hidden_us  # by each side
    time_us[:, is_beside] *= 1 + lost_us / window_us
    time_us[:, is_exchange] *= 1 + lost_us / time_us[:, is_exchange].sum(axis=1, keepdims=True)
    return replace(costs, time_us=time_us)


def with_recorded_exchanges_repriced(
    costs: Costs, nodes: list[Node], recorded_us: Floats, baseline: Baseline, fabrics: list[Fabric]
) -> Costs:
    """What a recorded collective took beyond its transfer was a wait for other ranks, which scales like compute."""
    positions = [position for position, node in enumerate(nodes) if node.exchange]
    exchanges = [node.exchange for node in nodes if node.exchange]
    has_size = [bool(node.kernel and node.kernel.nbytes) for node in nodes if node.exchange]

    source_fabric = fabric_of(source_gpu(baseline.profile))
    source_transfer_us = _transfer_us(list(recorded_exchanges(baseline).values()), source_fabric)
    whole_us = recorded_us[positions]
    moving_us = np.where(has_size, np.minimum(whole_us, source_transfer_us), whole_us)
    waiting_us = whole_us - moving_us

    computes = np.array([node.lane == COMPUTE for node in nodes])
    time_us = costs.time_us.copy()
    for index, fabric in enumerate(fabrics):
        link_slowdown = _transfer_us(exchanges, fabric) / source_transfer_us
        compute_slowdown = time_us[index, computes].sum() / recorded_us[computes].sum() if computes.any() else 1.0
        time_us[index, positions] = moving_us * link_slowdown + waiting_us * compute_slowdown
    return replace(costs, time_us=time_us)
