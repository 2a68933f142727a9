"""The one form that all measurements take: ops, the GPU that ran them, and the time that they took together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kerbitat.gpus import Gpu
from kerbitat.ops import Lowered, Part, Target
from kerbitat.precision import FP32
from kerbitat.record import Call, Settings

# Chosen: a middling GPU.
_ROUGH_LAUNCH_US = 2
_ROUGH_BYTES_PER_US = 7e5
_ROUGH_FP32_FLOPS_PER_US = 1e7
_ROUGH_OTHER_FLOPS_PER_US = 6e7

_SMALL_OP_SHARE = 0.004  # chosen: of its step's time
_SMALL_OPS_PER_SAMPLE = 5  # chosen
_MOST_GUESSED_SHARE = 0.02  # chosen: of a step's time, in ops that have no rule
_MOST_HOST_US_PER_LAUNCH = 30  # chosen: a step that is quicker than this may have waited for its host
_LEAST_COST_US = 1e-6  # keeps a view's cost above zero
_LEAST_SHARE_OF_KIND = 0.012  # chosen: of a dataset's weight
_MOST_FAVOUR = 8  # chosen: the factor on a rare op's weight
_BALANCE_EXPONENT = 0.7  # chosen: 0 gives every row the same say, and 1 every GPU


class Anchor(NamedTuple):
    """The same op, as it was measured on another GPU."""

    gpu: Gpu
    parts: tuple[Part, ...]
    time_us: float


class Run(NamedTuple):
    """One op of an observation."""

    parts: tuple[Part, ...]
    times: float = 1.0  # how often it runs
    anchor: Anchor | None = None


@dataclass(slots=True)
class Observation:
    dataset: str
    gpu: Gpu
    runs: list[Run]
    time_us: float
    name: str = ""  # observations of one name share their ops, and so a minibatch
    family: str = ""  # "" for an operator that belongs to no model
    weight: float = 1.0  # within its dataset
    fixed_us: float = 0.0  # of the time, what is not the ops': gaps, and copies from the host
    recipe: str = ""  # where the ops may not be quite those that were timed. An error that a recipe shares is dropped.
    launches: float = 0.0  # where they were counted
    sms: int = 0  # to which a green context confined the GPU; 0: all of them


class KeptOp(NamedTuple):
    position: int
    scale: float  # on its count, so that it stands for the ops that were dropped beside it


class CountedStep(NamedTuple):
    """A step that is known by its ops' shapes."""

    calls: list[tuple[Call, float]]  # its large ops and a sample of its small ones, with how often each counts
    launches: int

    @property
    def least_gpu_bound_us(self) -> float:
        return _MOST_HOST_US_PER_LAUNCH * self.launches


def counted_step(calls: Sequence[tuple[Call, int]], ranking_target: Target) -> CountedStep | None:
    """None if too much of it has no rule."""
    lowered = [Lowered(call) for call, _ in calls]
    counts = [times for _, times in calls]
    costs_us = [
        times * rough_us(op.parts(ranking_target)) + _LEAST_COST_US for op, times in zip(lowered, counts, strict=True)
    ]
    guessed_us = sum(cost_us for cost_us, op in zip(costs_us, lowered, strict=True) if op.is_guessed)
    if guessed_us > _MOST_GUESSED_SHARE * sum(costs_us):
        return None
    kept = [(calls[position][0], counts[position] * scale) for position, scale in subsample(costs_us)]
    return CountedStep(kept, launches=sum(times * len(op.steps) for op, times in zip(lowered, counts, strict=True)))


def runs_of(calls: Iterable[tuple[Call, float]], gpu: Gpu, settings: Settings) -> list[Run]:
    """`calls` are as the dispatcher shows them, each with how often it runs."""
    target = Target(gpu, settings)
    runs = []
    for call, times in calls:
        parts = tuple(Lowered(call).parts(target))
        if parts:
            runs.append(Run(parts, times))
    return runs


def rough_us(parts: Iterable[Part]) -> float:
    """On a middling GPU. This only ranks ops."""
    return sum(_rough_part_us(part) for part in parts)


def _rough_part_us(part: Part) -> float:
    flops_per_us = _ROUGH_FP32_FLOPS_PER_US if part.precision is FP32 else _ROUGH_OTHER_FLOPS_PER_US
    dram_us = part.nbytes / _ROUGH_BYTES_PER_US
    math_us = part.flops / flops_per_us
    return part.repeats * (_ROUGH_LAUNCH_US + dram_us + math_us)


def subsample(costs: list[float], small_share: float = _SMALL_OP_SHARE) -> list[KeptOp]:
    """A step's large ops, and a sample of its small ones. The total cost stays the same."""
    least_large_cost = small_share * sum(costs)
    by_falling_cost = sorted(range(len(costs)), key=lambda position: -costs[position])
    large = [position for position in by_falling_cost if costs[position] >= least_large_cost]
    small = by_falling_cost[len(large) :]

    kept = [KeptOp(position, 1.0) for position in large]
    for first in range(0, len(small), _SMALL_OPS_PER_SAMPLE):
        group = small[first : first + _SMALL_OPS_PER_SAMPLE]
        median = group[len(group) // 2]
        group_cost = sum(costs[position] for position in group)
        kept.append(KeptOp(median, group_cost / costs[median]))
    return kept


def favour_rare_ops(observations: list[Observation]) -> None:
    """Changes the weights of single ops, so that whole steps cannot put their errors down to a rare kind of op."""
    totals: dict[Hashable, float] = defaultdict(float)
    for observation in observations:
        totals[_kind_of_op(observation)] += observation.weight
    least_total = _LEAST_SHARE_OF_KIND * sum(totals.values())
    for observation in observations:
        factor = least_total / totals[_kind_of_op(observation)]
        observation.weight *= min(max(1.0, factor), _MOST_FAVOUR)


def _kind_of_op(observation: Observation) -> Hashable:
    part = observation.runs[0].parts[0]
    first_tag, _ = part.features[0]
    return part.network, first_tag, dict(part.features).get("backward")


def balance_gpus(observations: list[Observation]) -> None:
    """Changes the weights, so that a GPU with many rows in a dataset does not drown one with few."""
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for observation in observations:
        totals[observation.dataset, observation.gpu.name] += observation.weight
    for observation in observations:
        observation.weight /= totals[observation.dataset, observation.gpu.name] ** _BALANCE_EXPONENT
