"""What a dry run's streams take from one another while they overlap.

The engine lets streams overlap freely. So the step is played once to see what runs beside what, and then:

- A kernel on the main stream takes longer by the time of the kernels beside it, since they share the whole GPU.
- A kernel and a collective each lose a share of the time in which both run, to NCCL's SMs and its traffic through
  memory. That share is fitted on published training runs.

Ranks that communicate go at the pace of the slowest GPU among them.
"""

from dataclasses import replace
from math import log2

import numpy as np

from kerbitat.cost import training_runs
from kerbitat.cost.costs import Bools, Floats
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE
from kerbitat.simulate.graph import Node
from kerbitat.simulate.pricing.priced import PricedStep
from kerbitat.simulate.spans import Spans


def with_streams_sharing_the_gpu(priced: PricedStep) -> PricedStep:
    schedule = priced.schedule
    is_kernel = schedule.lane == COMPUTE
    is_recorded_exchange = (schedule.lane == COMMUNICATION) & (priced.graph.world_size > 1)
    work_by_stream = np.bincount(schedule.stream, priced.costs.time_us[0] * is_kernel)
    is_main = is_kernel & (schedule.stream == work_by_stream.argmax())
    is_aside = is_kernel & ~is_main & (priced.costs.time_us[0] > 0)
    if not is_recorded_exchange.any():
        return _slowed(priced, is_main, is_aside, 1.0)

    free = priced.with_times(priced.costs.time_us * ~is_recorded_exchange)
    without_traffic = _slowed(free, is_main, is_aside, 1.0)
    constants = training_runs.fitted()
    in_a_job = np.where(is_recorded_exchange, constants["collective"], 1.0)
    in_a_job += is_kernel * training_runs.straggler_share(priced.graph.world_size, constants)
    barriers_us = constants["barrier_us"] * np.array([_barriers(node) for node in priced.graph.nodes])
    busy = _slowed(priced.with_times(priced.costs.time_us * in_a_job + barriers_us), is_main, is_aside, 1.0)
    busy = _slowed(busy, is_kernel, is_recorded_exchange, constants["hidden_share"], both=True)
    return replace(busy, without_traffic=without_traffic)


def _barriers(node: Node) -> float:
    """As in `cluster/step/passes.py`: a collective inside a layer waits for the slowest of its ranks."""
    exchange = node.exchange
    if not (exchange and exchange.group and exchange.group.shares_batch) or exchange.collective == "send_recv":
        return 0.0
    return log2(exchange.gpus)


def _slowed(priced: PricedStep, these: Bools, by: Bools, share: float, both: bool = False) -> PricedStep:
    if not these.any() or not by.any():
        return priced
    time_us = priced.costs.time_us.copy()
    for gpu, end_us in enumerate(priced.played().end_us.T):
        start_us = end_us - time_us[gpu]
        time_us[gpu, these] += share * _beside_us(start_us, end_us, these, by)
        if both:
            time_us[gpu, by] += share * _beside_us(start_us, end_us, by, these)
    return priced.with_times(time_us)


def _beside_us(start_us: Floats, end_us: Floats, these: Bools, others: Bools) -> Floats:
    """For each of these items, how long any of the others runs meanwhile."""
    running = Spans(start_us[others], end_us[others])
    return running.covered_before(end_us[these]) - running.covered_before(start_us[these])
