"""Every valid layout of a job, in batches of arrays, and the distinct ways to place each on the GPUs."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from kerbitat.cluster.job.layout import (
    ORDERS,
    RECOMPUTE,
    SHARD_GRADIENTS,
    ZERO_STAGES,
    Layout,
    checked_value,
    default_dp_overlap,
    given_keys,
)
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.searching.splits import valid_splits
from kerbitat.cluster.step.layout_arrays import LayoutArrays, split_row
from kerbitat.cluster.step.rows import Mask, group_rows
from kerbitat.cost.costs import Ints

_SPLITS_IN_BATCH = 2500  # chosen
# Of orders that place GPUs alike, the first is taken. This puts the two that Megatron-LM has flags for first.
_ORDERS_BY_PREFERENCE = sorted(ORDERS, key=lambda order: "tp-cp" not in order)


class LayoutBatch(NamedTuple):
    layouts: LayoutArrays  # each in its first placement
    split: Ints  # [N] into `Space.splits`


class Placements(NamedTuple):
    """Arrays are [placements]."""

    row: Ints  # of the layout
    order: Ints  # one that gives this placement

    def take(self, chosen: Mask) -> "Placements":
        return Placements(self.row[chosen], self.order[chosen])


class Space:
    """A key of the job's layout is fixed, or chosen from the list that it holds."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.fixed = {key: _choices_in(key, given) for key, given in given_keys(job).items()}
        self.splits = valid_splits(job, self.fixed)
        self._tp_overlaps = self.fixed.get("tp_overlap", [False, True])
        self._dp_overlaps = self.fixed.get("dp_overlap", [True])
        self._zeros = self.fixed.get("zero", list(ZERO_STAGES))
        self._ways = [RECOMPUTE.index(way) for way in self.fixed.get("recompute", RECOMPUTE)]
        self._ep_overlaps = self.fixed.get("ep_overlap", [False, True] if job.model.experts else [False])
        self._orders = [ORDERS.index(order) for order in self.fixed.get("order", _ORDERS_BY_PREFERENCE)]

    def batches(self) -> Iterator[LayoutBatch]:
        """Each split with each set of options."""
        options = self._tp_overlaps, self._dp_overlaps, self._zeros, self._ways, self._ep_overlaps, self._orders[:1]
        option_rows = list(product(*options))
        option_columns = np.array(option_rows, dtype=np.int64).T  # [keys, sets of options]
        for start in range(0, len(self.splits), _SPLITS_IN_BATCH):
            splits = self.splits[start : start + _SPLITS_IN_BATCH]
            split_columns = np.array([split_row(split) for split in splits], dtype=np.int64).T
            layouts = LayoutArrays(
                *np.repeat(split_columns, len(option_rows), axis=1),
                *np.tile(option_columns, len(splits)),
            )
            if "tp_overlap" in self.fixed and "dp_overlap" not in self.fixed:
                layouts = layouts._replace(dp_overlap=default_dp_overlap(layouts))
            split_of_row = start + np.repeat(np.arange(len(splits)), len(option_rows))
            kept = ~self._repeats(layouts)
            yield LayoutBatch(layouts.take(kept), split_of_row[kept])

    def _repeats(self, layouts: LayoutArrays) -> Mask:
        """An option that would change nothing is tried with its first value only."""
        nothing_to_overlap = (layouts.tp == 1) | ~layouts.tp_can_overlap
        repeats = nothing_to_overlap & (layouts.tp_overlap != self._tp_overlaps[0])
        repeats |= ~layouts.ep_can_overlap & (layouts.ep_overlap != self._ep_overlaps[0])
        repeats |= (layouts.replicas == 1) & (layouts.zero != self._zeros[0])
        if "zero" not in self.fixed:
            repeats |= (layouts.pp > 1) & (layouts.zero >= SHARD_GRADIENTS)  # these save no more than ZeRO 1
        return repeats

    def placements(self, layouts: LayoutArrays) -> Placements:
        """Two orders give one placement if they put as many GPUs of each axis in a domain."""
        orders = np.array(self._orders)
        by_degrees = group_rows(layouts.tp, layouts.cp, layouts.dp, layouts.pp)
        group_count = len(by_degrees.first_row)
        # Each set of degrees in each order.
        trials = layouts.take(np.repeat(by_degrees.first_row, len(orders)))
        trials = trials._replace(order=np.tile(orders, group_count))
        inside = trials.in_domain(self.job.cluster.per_domain)
        by_placement = group_rows(trials.tp, trials.cp, trials.dp, inside.tp, inside.cp, inside.dp, inside.pp)

        is_new = np.zeros(trials.size, dtype=bool)
        is_new[by_placement.first_row] = True
        is_new_by_layout = is_new.reshape(group_count, len(orders))[by_degrees.group_of_row]  # [N, orders]
        row, order_index = np.nonzero(is_new_by_layout)
        return Placements(row, orders[order_index])

    def layout(self, batch: LayoutBatch, row: int, order: int | None = None) -> Layout:
        """One row of a batch, in its first placement unless `order` gives another."""
        layouts = batch.layouts
        return structs.replace(
            self.splits[batch.split[row]],
            tp_overlap=bool(layouts.tp_overlap[row]),
            dp_overlap=bool(layouts.dp_overlap[row]),
            zero=int(layouts.zero[row]),
            recompute=RECOMPUTE[layouts.recompute[row]],
            ep_overlap=bool(layouts.ep_overlap[row]),
            order=ORDERS[layouts.order[row] if order is None else order],
        )


def _choices_in(key: str, given: object) -> list[Any]:
    """Each value once. An empty list is checked as a value, which gives an error."""
    values = given if isinstance(given, list | tuple) and given else [given]
    return list(dict.fromkeys(checked_value(key, value) for value in values))
