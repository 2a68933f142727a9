"""The time of ops on one GPU, each worked out once however many layouts use it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerbitat.cost import BASES, price_calls
from kerbitat.cost.costs import Floats
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu
from kerbitat.notices import Notice, distinct
from kerbitat.record import Call


class OpCosts(NamedTuple):
    """Of ops that are timed alone. Arrays are [calls]."""

    time_us: Floats
    memory_share: Floats  # of that time
    flops: Floats
    nbytes: Floats


class OpTimes:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.notices: list[Notice] = []  # what the cost model had to assume
        self._known: dict[Call, list[float]] = {}  # the fields of OpCosts

    def of(self, calls: Sequence[Call]) -> OpCosts:
        unknown = [call for call in calls if call not in self._known]
        if unknown:
            self._price(list(dict.fromkeys(unknown)))
        rows = np.array([self._known[call] for call in calls]).reshape(len(calls), len(OpCosts._fields))
        return OpCosts(*rows.T)

    def _price(self, calls: list[Call]) -> None:
        costs = price_calls(calls, [self.gpu])
        if (costs.basis == BASES.index("fallback")).any():
            raise InputError("A layer of this job is too large to price. Lower its micro_batch or its sequence.")
        only_gpu = 0
        by_gpu = costs.time_us, costs.memory_share, costs.flops, costs.nbytes
        priced = OpCosts(*(figures[only_gpu] for figures in by_gpu))
        self._known.update(zip(calls, np.column_stack(priced).tolist(), strict=True))
        self.notices = distinct(self.notices + costs.notices[only_gpu])
