"""Sets of time intervals."""

import numpy as np

from kerbitat.cost.costs import Floats
from kerbitat.simulate.arrays import running_max_before


class Spans:
    """Intervals that may overlap."""

    def __init__(self, start_us: Floats, end_us: Floats) -> None:
        self._start_us = start_us
        self._end_us = end_us

    def __or__(self, other: "Spans") -> "Spans":
        return Spans(np.append(self._start_us, other._start_us), np.append(self._end_us, other._end_us))

    def covered_before(self, times_us: Floats) -> Floats:
        """How much of the time before each of these lies in at least one interval."""
        if not len(self._start_us):
            return np.zeros_like(times_us)
        order = np.argsort(self._start_us, kind="stable")
        start_us = self._start_us[order]
        end_us = np.maximum(start_us, self._end_us[order])

        # Each interval is cut down to what it adds to the earlier ones.
        new_from_us = np.maximum(start_us, running_max_before(end_us))
        new_until_us = np.maximum.accumulate(end_us)
        new_us = new_until_us - new_from_us
        total_us = np.cumsum(new_us)

        # The total rises along each of these pieces, and is flat between them.
        corners_us = np.column_stack([new_from_us, new_until_us]).ravel()
        total_at_corners_us = np.column_stack([total_us - new_us, total_us]).ravel()
        return np.interp(times_us, corners_us, total_at_corners_us)
