"""The op costs of one GPU, each worked out once however many layouts use it."""

from collections.abc import Sequence

import numpy as np

from kerbitat.cost import BASES, price_calls
from kerbitat.cost.costs import Floats
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu
from kerbitat.record import Call


class OpPrices:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.notes: dict[str, None] = {}  # what the cost model had to assume, in order
        self._known: dict[Call, list[float]] = {}

    def of(self, calls: Sequence[Call]) -> Floats:
        """[4, calls]: microseconds, the share of them that memory takes, FLOPs and bytes."""
        if new := list(dict.fromkeys(call for call in calls if call not in self._known)):
            costs = price_calls(new, [self.gpu])
            if (costs.basis == BASES.index("fallback")).any():
                raise InputError("A layer of this job is too large to price. Lower its micro_batch or its sequence.")
            rows = np.column_stack([costs.time_us[0], costs.memory_share[0], costs.flops, costs.nbytes])
            self._known.update(zip(new, rows.tolist(), strict=True))
            self.notes.update(dict.fromkeys(costs.notes[0]))
        return np.array([self._known[call] for call in calls]).T
