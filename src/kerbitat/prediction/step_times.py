"""What a priced step comes to on each GPU, in figures that can be added up over several steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import BASES, Floats
from kerbitat.prediction.ranges import Timing, time_step
from kerbitat.prediction.results import Bound
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE, TRANSFER, Schedule, covered_us
from kerbitat.simulate.pricing.priced import PricedStep

DEVICE_BOUNDS: tuple[Bound, ...] = ("compute", "memory", "transfer", "communication")
NEARLY_ZERO = 1e-9  # stands in for a time of zero that is divided by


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

    def on_gpu(self, index: int) -> "StepTimes":
        """Without that axis."""
        return StepTimes(*(figure[index] for figure in self))

    @property
    def host_weight(self) -> float:
        """Of one GPU. 0: only a faster GPU shortens the step; 1: only a faster host does."""
        return float(self.host_bound_us / self.step_us)


def times_of(priced: PricedStep) -> StepTimes:
    costs = priced.costs
    timing = time_step(priced)
    each_gpu = np.ones(len(priced.gpus))
    has_basis = np.eye(len(BASES))[costs.basis]  # [N, BASES]
    return StepTimes(
        step_us=timing.step_us,
        low_us=timing.low_us,
        high_us=timing.high_us,
        return_us=timing.return_us,
        busy_us=_in_use_us(priced.schedule, costs.time_us.T, timing.end_us, last_lane=COMMUNICATION),
        host_us=each_gpu * priced.schedule.host_us,
        idle_us=each_gpu * priced.idle_us,
        host_bound_us=timing.host_weight * timing.step_us,
        us_by_bound=_us_by_bound_beside_traffic(priced, timing),
        us_by_basis=costs.time_us @ has_basis,
        launches=costs.launches.sum(axis=1),
        flops=costs.flops.sum(axis=1),
        moved_bytes=costs.nbytes.sum(axis=1),
    )


def weighted_sum(terms: Sequence[tuple[float, StepTimes]]) -> StepTimes:
    """The ends of the ranges add up too, since the steps' errors come from the same model and the same host."""
    weighted_steps = [[weight * figure for figure in times] for weight, times in terms]
    figures_by_field = zip(*weighted_steps, strict=True)
    return StepTimes(*(np.sum(figures, axis=0) for figures in figures_by_field))


def _us_by_bound_beside_traffic(priced: PricedStep, timing: Timing) -> Floats:
    """Where it is known, communication is all that the collectives add to the step, by slowing kernels too."""
    if priced.without_traffic is None:
        return _us_by_bound(priced, timing.end_us)
    alone = priced.without_traffic.played()
    us_by_bound = _us_by_bound(priced.without_traffic, alone.end_us)
    us_by_bound[:, DEVICE_BOUNDS.index("communication")] = np.maximum(timing.step_us - alone.step_us, 0.0)
    return us_by_bound


def _us_by_bound(priced: PricedStep, end_us: Floats) -> Floats:
    """[G, DEVICE_BOUNDS] A copy counts only where no kernel hides it, and a collective only where neither does."""
    schedule = priced.schedule
    occupied_us = priced.occupied_us()
    kernels_us = _in_use_us(schedule, occupied_us, end_us, last_lane=COMPUTE)
    with_copies_us = _in_use_us(schedule, occupied_us, end_us, last_lane=TRANSFER)
    with_collectives_us = _in_use_us(schedule, occupied_us, end_us, last_lane=COMMUNICATION)

    is_kernel = schedule.lane == COMPUTE
    memory_us = (priced.costs.time_us * priced.costs.memory_share) @ is_kernel
    memory_share = memory_us / np.maximum(is_kernel @ occupied_us, NEARLY_ZERO)
    us_by_bound = {
        "compute": kernels_us * (1 - memory_share),
        "memory": kernels_us * memory_share,
        "transfer": with_copies_us - kernels_us,
        "communication": with_collectives_us - with_copies_us,
    }
    return np.maximum(np.column_stack([us_by_bound[bound] for bound in DEVICE_BOUNDS]), 0.0)


def _in_use_us(schedule: Schedule, length_us: Floats, end_us: Floats, last_lane: int) -> Floats:
    """[G] for how long any item of the lanes up to that one runs. The items' lengths and ends are [N, G]."""
    is_counted = schedule.lane <= last_lane
    if len(np.unique(schedule.stream)) == 1:  # Nothing overlaps, and a sum is much quicker.
        return is_counted @ length_us
    start_us = end_us - length_us
    return covered_us(start_us[is_counted], end_us[is_counted])
