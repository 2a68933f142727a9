"""What a priced step comes to on each GPU, in figures that can be added up over several steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import BASES, Floats
from kerbitat.prediction.ranges import time_step
from kerbitat.prediction.results import Bound
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE, TRANSFER, covered_us
from kerbitat.simulate.pricing.priced import PricedStep

DEVICE_BOUNDS: tuple[Bound, ...] = ("compute", "memory", "transfer", "communication")


class StepTimes(NamedTuple):
    """Each array has the GPUs on its first axis."""

    step_us: Floats
    low_us: Floats
    high_us: Floats
    return_us: Floats  # when the host has launched all of it
    busy_us: Floats  # while any kernel runs
    host_us: Floats
    idle_us: Floats  # the part of the host's time that launches nothing
    host_bound_us: Floats  # the part of the step that follows the host's speed
    us_by_bound: Floats  # [G, DEVICE_BOUNDS]
    us_by_basis: Floats  # [G, BASES]
    launches: Floats
    flops: Floats
    moved_bytes: Floats


def times_of(priced: PricedStep) -> StepTimes:
    costs, timing = priced.costs, time_step(priced)
    us_by_bound, busy_us = _device_times(priced, timing.end_us)
    each_gpu = np.ones(len(priced.gpus))
    return StepTimes(
        step_us=timing.step_us,
        low_us=timing.low_us,
        high_us=timing.high_us,
        return_us=timing.return_us,
        busy_us=busy_us,
        host_us=each_gpu * priced.schedule.host_us,
        idle_us=each_gpu * priced.idle_us,
        host_bound_us=timing.host_weight * timing.step_us,
        us_by_bound=us_by_bound,
        us_by_basis=costs.time_us @ np.eye(len(BASES))[costs.basis],
        launches=costs.launches.sum(axis=1),
        flops=each_gpu * costs.flops.sum(),
        moved_bytes=each_gpu * costs.nbytes.sum(),
    )


def weighted_sum(terms: Sequence[tuple[float, StepTimes]]) -> StepTimes:
    """The ends of the ranges add up too, since the steps' errors come from the same model and the same host."""
    weighted = ([weight * figure for figure in times] for weight, times in terms)
    return StepTimes(*(np.sum(figures, axis=0) for figures in zip(*weighted, strict=True)))


def _device_times(priced: PricedStep, end_us: Floats) -> tuple[Floats, Floats]:
    """For each GPU, the time that each kind of work alone holds it, and the time for which any kernel runs."""
    schedule, costs, occupied_us = priced.schedule, priced.costs, priced.occupied_us()
    one_stream = len(np.unique(schedule.stream)) == 1

    def covered(lengths_us: Floats, last_lane: int) -> Floats:
        chosen = schedule.lane <= last_lane
        return chosen @ lengths_us if one_stream else covered_us((end_us - lengths_us)[chosen], end_us[chosen])

    computing, copying, communicating = (covered(occupied_us, lane) for lane in (COMPUTE, TRANSFER, COMMUNICATION))
    on_sms = schedule.lane == COMPUTE
    memory = (costs.time_us * costs.memory_share) @ on_sms / np.maximum(on_sms @ occupied_us, 1e-9)
    by_bound = [computing * (1 - memory), computing * memory, copying - computing, communicating - copying]
    return np.maximum(np.column_stack(by_bound), 0.0), covered(costs.time_us.T, COMMUNICATION)
