"""The answer of the cost model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kerbitat.notices import Notice
from kerbitat.ops import FAMILIES

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# "measured": a recorded time, rescaled by the op's shapes or kernel's name. "modelled": from shapes alone.
# "fallback": nothing is known but the recorded time, or the op has no cost rule.
BASES = ("measured", "modelled", "fallback")
MEASURED, MODELLED, FALLBACK = range(len(BASES))

_FOR_EACH_GPU = ("time_us", "memory_share", "launches", "tensor_cores", "flops", "nbytes")
_FOR_ALL_GPUS = ("family", "basis")


@dataclass(frozen=True)
class Costs:
    """The cost of N items (calls or recorded kernels) on G GPUs. Arrays are [N], or [G, N] where marked."""

    time_us: Floats  # [G, N] on the device, without the gaps between kernels
    memory_share: Floats  # [G, N] the part of that time that faster DRAM would shorten, 0 to 1
    launches: Floats  # [G, N] kernels that the item launches; 0 for a view
    tensor_cores: Bools  # [G, N]
    flops: Floats  # [G, N] A GPU that lacks a fused kernel does other work.
    nbytes: Floats  # [G, N]
    family: Ints  # index into FAMILIES
    basis: Ints  # index into BASES
    op_number: Ints  # the same for items that are runs of one op
    notices: list[list[Notice]]  # for each GPU, what had to be assumed

    def is_of(self, *families: str) -> Bools:
        return np.isin(self.family, [FAMILIES.index(family) for family in families])

    def on_gpus(self, chosen: slice) -> "Costs":
        return replace(self, **{name: getattr(self, name)[chosen] for name in (*_FOR_EACH_GPU, "notices")})


def costs_of_times(time_us: Floats, family: str, basis: int, memory_share: float = 0.0) -> Costs:
    """Items of one kernel each, of which only the times [G, N] are known."""
    count = time_us.shape[1]
    return Costs(
        time_us=time_us,
        memory_share=np.full(time_us.shape, memory_share),
        launches=np.ones(time_us.shape),
        tensor_cores=np.zeros(time_us.shape, bool),
        flops=np.zeros(time_us.shape),
        nbytes=np.zeros(time_us.shape),
        family=np.full(count, FAMILIES.index(family)),
        basis=np.full(count, basis),
        op_number=np.arange(count),
        notices=[[] for _ in time_us],
    )


def interleaved(groups: Sequence[tuple[Ints, Costs]]) -> Costs:
    """One list of items from several. Each comes with the positions that its items take there."""
    if len(groups) == 1:
        return groups[0][1]
    order = np.argsort(np.concatenate([positions for positions, _ in groups]))
    arrays = {
        name: np.concatenate([getattr(costs, name) for _, costs in groups], axis=-1)[..., order]
        for name in (*_FOR_EACH_GPU, *_FOR_ALL_GPUS)
    }
    distinct_numbers = [len(groups) * costs.op_number + group for group, (_, costs) in enumerate(groups)]
    notices_by_gpu = zip(*(costs.notices for _, costs in groups), strict=True)
    return Costs(
        **arrays,
        op_number=np.concatenate(distinct_numbers)[order],
        notices=[[notice for notices in own for notice in notices] for own in notices_by_gpu],
    )
