"""A step's schedule with the cost of each of its items on the target GPUs: what is simulated."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from kerbitat.cost.costs import BASES, Costs, Floats, Ints
from kerbitat.gpus import Gpu
from kerbitat.ops import FAMILIES
from kerbitat.record import Call, Profile
from kerbitat.simulate.engine import Schedule

_PER_GPU = ("time_us", "memory_share", "launches", "tensor_cores")


@dataclass(frozen=True)
class PricedStep:
    profile: Profile  # of a dry run: with the batch and precision asked for
    gpus: list[Gpu]
    schedule: Schedule
    costs: Costs
    op: Ints  # each item's index in profile.ops, or -1
    label: list[str]  # its kernel's name, or ""
    recorded_us: Floats | None  # its time on the source GPU
    device_sigma: Floats  # [G] log-scale errors of device time
    host_sigma: Floats  # and of host time
    source: Gpu | None = None
    source_us: float | None = None
    correction: float = 1.0  # on the simulated step
    idle_us: float = 0.0  # the part of the host's time that is not spent on launching: loading data, CPU ops
    rewrite: Callable[[Call], Call] | None = None  # from the profile's calls to those that were priced
    explanation: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def occupied_us(self, columns: slice = slice(None)) -> Floats:
        """[N, G] each item's time, with the gaps before its kernels."""
        return np.ascontiguousarray(
            (self.costs.time_us[columns] + self.costs.launches[columns] * self.schedule.gap_us).T
        )

    def with_costs(self, **changes: Any) -> "PricedStep":
        return replace(self, costs=replace(self.costs, **changes))

    def noting(self, *, explanation: str = "", warning: str = "") -> "PricedStep":
        return replace(
            self,
            explanation=[*self.explanation, explanation] if explanation else self.explanation,
            warnings=[*self.warnings, warning] if warning else self.warnings,
        )


def uniform_costs(time_us: Floats, family: str, basis: str, memory_share: float = 0.0) -> Costs:
    """Items of one kernel each, of which only the times [G, N] are known."""
    count = time_us.shape[1]
    return Costs(
        time_us=time_us,
        memory_share=np.full(time_us.shape, memory_share),
        launches=np.ones(time_us.shape),
        flops=np.zeros(count),
        nbytes=np.zeros(count),
        tensor_cores=np.zeros(time_us.shape, bool),
        family=np.full(count, FAMILIES.index(family)),
        basis=np.full(count, BASES.index(basis)),
        op_number=np.arange(count),
        notices=[[] for _ in time_us],
    )


def without_first_gpu(costs: Costs) -> Costs:
    changes: dict[str, Any] = {name: getattr(costs, name)[1:] for name in (*_PER_GPU, "notices")}
    return replace(costs, **changes)


def with_items(costs: Costs, before: Ints, added: Costs) -> Costs:
    """`costs` with each added item inserted before the item that `before` names."""
    arrays = [entry.name for entry in fields(costs) if entry.name in (*_PER_GPU, "flops", "nbytes", "family", "basis")]
    changes: dict[str, Any] = {
        name: np.insert(getattr(costs, name), before, getattr(added, name), axis=-1) for name in arrays
    }
    return replace(costs, **changes)
