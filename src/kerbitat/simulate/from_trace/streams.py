"""The order of a recorded step's kernels on each of its streams."""

import numpy as np

from kerbitat.cost.costs import Floats, Ints
from kerbitat.simulate.arrays import positions_by_value
from kerbitat.simulate.from_trace.steps import Step

NO_ITEM = -1
JITTER_US = 0.5  # chosen: kernels whose recorded times overlap by less than this ran one after the other


class Streams:
    """An item is a kernel's position in the step, so items stand in the order of their launch."""

    def __init__(self, step: Step, stream: Ints) -> None:
        self.of_item = stream
        self.items_on = positions_by_value(stream)
        self._launched_us = {one: step.launched_us[items] for one, items in self.items_on.items()}

        # Each item's neighbours on its stream.
        self.previous = np.full(len(stream), NO_ITEM)
        self.next = np.full(len(stream), NO_ITEM)
        for items in self.items_on.values():
            self.previous[items[1:]] = items[:-1]
            self.next[items[:-1]] = items[1:]
        self.previous_end_us: Floats = np.where(self.previous == NO_ITEM, -np.inf, step.kernel_end_us[self.previous])

    def __len__(self) -> int:
        return len(self.items_on)

    def running_max(self, values: np.ndarray) -> np.ndarray:
        """For each item, the largest value of it and of the earlier items on its stream."""
        largest = np.empty_like(values)
        for items in self.items_on.values():
            largest[items] = np.maximum.accumulate(values[items])
        return largest

    def last_launched_before(self, stream: int, time_us: float) -> int:
        if stream not in self.items_on:
            return NO_ITEM
        launches = self._launched_us[stream].searchsorted(time_us)
        return int(self.items_on[stream][launches - 1]) if launches else NO_ITEM

    def first_launched_from(self, stream: int, time_us: float) -> int:
        if stream not in self.items_on:
            return NO_ITEM
        items = self.items_on[stream]
        launches = self._launched_us[stream].searchsorted(time_us)
        return int(items[launches]) if launches < len(items) else NO_ITEM
