"""From lists of events to arrays."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from kerbitat.cost.costs import Floats, Ints


def floats(events: Sequence[Any], field: str) -> Floats:
    return np.fromiter(map(attrgetter(field), events), np.float64, len(events))


def ints(events: Sequence[Any], field: str) -> Ints:
    return np.fromiter(map(attrgetter(field), events), np.int64, len(events))


def positions_by_value(values: Ints) -> dict[int, Ints]:
    """Where each distinct value stands, in ascending order."""
    order = np.argsort(values, kind="stable")
    distinct, firsts = np.unique(values[order], return_index=True)
    groups = np.split(order, firsts)[1:]
    return dict(zip(distinct.tolist(), groups, strict=True))


def running_max_before(values: Floats) -> Floats:
    """At each position, the largest of the earlier values. At the first it is minus infinity."""
    return np.maximum.accumulate(np.append(-np.inf, values))[:-1]


def running_min_from(values: np.ndarray) -> np.ndarray:
    """At each position, the smallest of that value and the later ones."""
    return np.minimum.accumulate(values[::-1])[::-1]
