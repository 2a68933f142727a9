"""What a live loop's data loaders do to its step.

Workers fill a queue while the first, slow steps run, so a loader that falls behind shows only once that has drained.
After that its batches come in bursts, one from each worker, and only the mean over whole rounds is the step.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from kerbitat.capture.loading import Loader
from kerbitat.record import Loading

# All chosen.
_NOTABLE = 0.05  # of the step
_MAY_FALL_BEHIND = 0.8  # the workers' time for a step's batches, over the step. Passing them on takes time too.
_LONG_WAIT = 0.25  # of the step
_ROUNDS = 4  # that are timed once the queue has drained
_FEWEST_STARVED_STEPS = 12


class LoopStep(NamedTuple):
    wall_ms: float
    wait_ms: float  # for batches
    draws: Counter[Loader]


class Feeding:
    """The loaders' part in the steps that were timed."""

    def __init__(self, steps: Sequence[LoopStep]) -> None:
        self._steps = steps
        self._fed_ms = median(step.wall_ms - step.wait_ms for step in steps)
        self._rates: dict[Loader, float] = {}  # batches in a step, of the loaders that most steps draw from
        for loader in {loader for step in steps for loader in step.draws}:
            if rate := median(step.draws[loader] for step in steps):
                self._rates[loader] = rate
        self._round = max((loader.workers for loader in self._rates), default=0) or 1

    def _load_ms(self, loader: Loader) -> float:
        """Workers that started before they were watched are not timed. Then only the waits tell."""
        if loader.batch_s is None:
            is_waited_for = any(step.wait_ms > _LONG_WAIT * self._fed_ms for step in self._steps[1:])
            return self._fed_ms if is_waited_for else 0.0
        return 1e3 * loader.batch_s * self._rates[loader] / max(loader.workers, 1)

    def _may_starve(self) -> bool:
        return any(loader.workers and self._load_ms(loader) > _MAY_FALL_BEHIND * self._fed_ms for loader in self._rates)

    def _starved_steps(self) -> Sequence[LoopStep]:
        """Whole rounds, from just after the first wait."""
        waits = (index for index, step in enumerate(self._steps) if step.wait_ms > _NOTABLE * self._fed_ms)
        later = self._steps[next(waits, len(self._steps)) + 1 :]
        return later[: len(later) // self._round * self._round]

    def needs_more_steps(self) -> bool:
        return self._may_starve() and len(self._starved_steps()) < max(_ROUNDS * self._round, _FEWEST_STARVED_STEPS)

    def result(self) -> tuple[list[Loading], float]:
        """The loaders, and the mean wait for them. That is zero if it is short enough to count as the host's work."""
        slowest = max(self._rates, key=self._load_ms, default=None)
        if slowest is None:
            return [], 0.0
        steps = (self._starved_steps() if self._may_starve() else None) or self._steps
        least_wait_ms = self._load_ms(slowest) - self._fed_ms if slowest.workers else 0.0  # once the queue has drained
        wait_ms = max(fmean(step.wait_ms for step in steps), least_wait_ms)
        is_notable = wait_ms > _NOTABLE * self._fed_ms
        if is_notable and self._may_starve() and slowest.workers:  # The pace of the loop is that of this loader.
            batch_ms = (self._fed_ms + wait_ms) * slowest.workers / self._rates[slowest]
            return [Loading(batch_ms, self._rates[slowest], slowest.workers)], wait_ms
        loading = [
            Loading(1e3 * loader.batch_s, rate, loader.workers)
            for loader, rate in self._rates.items()
            if loader.batch_s and (loader.workers or is_notable)
        ]
        return loading, wait_ms if any(not one.workers for one in loading) else 0.0
