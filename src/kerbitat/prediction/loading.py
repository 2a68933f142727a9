"""Whether a step's data loaders keep a GPU fed.

Workers make batches beside the step, so the slower of the two sets the pace. A loader with no workers makes its batch
in the loop itself, after the host has launched the step before and while the GPU finishes that:

    step = max(fed step, time until the host returns + own loading, workers' loading / workers)
"""

from math import ceil, exp
from typing import NamedTuple

from kerbitat.prediction.explain import duration
from kerbitat.prediction.results import DataLoading
from kerbitat.record import Profile

_NOTABLE = 0.05  # of the step. A dry run's timing of a loader varies, and so a shorter wait is left out of its answer.
# Chosen: the ends of the 90% range. A dry run times the loader on another machine than the one that will run the job.
_SPREAD = {"dry": exp(0.5), "live": exp(0.15)}


class Pace(NamedTuple):
    step_ms: float
    low_ms: float
    high_ms: float


class Loaders:
    def __init__(self, profile: Profile, scale: float) -> None:
        """`scale` is the factor on each batch's time, for another batch size or another host."""
        self._is_dry = profile.origin == "dry"
        self._spread = _SPREAD.get(profile.origin, 1.0)
        self._work = [(scale * one.batch_ms * one.batches, one) for one in profile.loading]
        self._scale = scale

    def paced(self, fed: Pace, return_ms: float) -> tuple[Pace, DataLoading | None]:
        """The step as the loaders allow it, given how it would run if they never kept it waiting."""
        if not self._work:
            return fed, None
        return_share = return_ms / fed.step_ms
        pace = Pace(
            self._step_ms(fed.step_ms, return_share, 1.0),
            self._step_ms(fed.low_ms, return_share, 1 / self._spread),
            self._step_ms(fed.high_ms, return_share, self._spread),
        )
        if self._is_dry and pace.step_ms < (1 + _NOTABLE) * fed.step_ms:
            pace = fed
        work_ms, slowest = max(self._work, key=lambda pair: pair[0] / max(pair[1].workers, 1))
        loading = DataLoading(
            batch_ms=self._scale * slowest.batch_ms,
            workers=slowest.workers,
            workers_needed=max(1, ceil(work_ms / fed.step_ms)),
            wait_ms=pace.step_ms - fed.step_ms,
            fed_step_ms=fed.step_ms,
        )
        return pace, loading

    def _step_ms(self, fed_ms: float, return_share: float, slowness: float) -> float:
        own_ms = sum(work_ms for work_ms, loader in self._work if not loader.workers)
        workers_ms = max((work_ms / loader.workers for work_ms, loader in self._work if loader.workers), default=0.0)
        return max(fed_ms, return_share * fed_ms + slowness * own_ms, slowness * workers_ms)


def is_starved(loading: DataLoading | None) -> bool:
    return loading is not None and loading.wait_ms > _NOTABLE * loading.fed_step_ms


def explain_loading(loading: DataLoading, gpu: str) -> str:
    makers = f"{loading.workers} worker{'s' * (loading.workers > 1)}" if loading.workers else "no workers"
    return (
        f"The data loader starves the {gpu}: a batch takes {duration(loading.batch_ms)} to load, and it has {makers}. "
        f"With num_workers={loading.workers_needed}, and a core for each, the step would take "
        f"{duration(loading.fed_step_ms)} instead of {duration(loading.fed_step_ms + loading.wait_ms)}."
    )
