"""The one form that all measurements take: ops, the GPU that ran them, and the time that they took together."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kerbitat.gpus import Gpu
from kerbitat.ops import Lowered, Part, Target
from kerbitat.precision import FP32
from kerbitat.record import Call, Settings

GAP_US = 1.6  # between the kernels of a GPU-bound step


class Anchor(NamedTuple):
    """The same op, as it was measured on another GPU."""

    gpu: Gpu
    parts: tuple[Part, ...]
    time_us: float


class Run(NamedTuple):
    parts: tuple[Part, ...]
    times: float = 1.0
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
    launches: float = 0.0  # where they were counted


def runs_of(calls: Iterable[tuple[Call, float]], gpu: Gpu, settings: Settings) -> list[Run]:
    """Calls as the dispatcher shows them, with how often each runs."""
    target = Target(gpu, settings)
    return [Run(parts, times) for call, times in calls if (parts := tuple(Lowered(call).parts(target)))]


def rough_us(parts: Iterable[Part]) -> float:
    """On a middling GPU. This only ranks ops."""
    return sum(p.repeats * (2 + p.nbytes / 7e5 + p.flops / (1e7 if p.precision is FP32 else 6e7)) for p in parts)


def thinning(costs: list[float], least_share: float = 0.004) -> list[tuple[int, float]]:
    """The positions of a step's large ops, and of every fifth small one, which then stands for five."""
    order, total = sorted(range(len(costs)), key=lambda i: -costs[i]), sum(costs)
    small = [i for i in order if costs[i] < least_share * total]
    kept = [(i, 1.0) for i in order[: len(order) - len(small)]]
    for first in range(0, len(small), 5):
        five = small[first : first + 5]
        kept.append((five[len(five) // 2], sum(costs[i] for i in five) / costs[five[len(five) // 2]]))
    return kept


def balanced(observations: list[Observation]) -> list[Observation]:
    """So that a GPU with many rows in a dataset does not drown one with few."""
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for o in observations:
        totals[o.dataset, o.gpu.name] += o.weight
    for o in observations:
        o.weight /= totals[o.dataset, o.gpu.name] ** 0.7
    return observations
