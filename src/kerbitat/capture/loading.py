"""Timing PyTorch's data loaders: how long a batch takes to make, and how long the loop waits for it."""

import multiprocessing
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils import fetch

from kerbitat.capture.patches import Patches

_FETCHERS = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
# Each worker has these numbers in shared memory. Its first batch is apart, as that opens files and fills caches.
_BATCHES, _FIRST_S, _LATER_S = range(3)
_SLOTS = 3


@dataclass(eq=False)
class Loader:
    """One DataLoader, over all of its epochs."""

    workers: int
    length: int | None  # batches in an epoch
    timings: Any = field(repr=False)
    draws: int = 0
    waited_s: float = 0.0  # by the loop, leaving out the start of each epoch
    uses_gpu: bool = False  # Its dataset is there, so that a dry run cannot time it.

    @property
    def batch_s(self) -> float | None:
        """The mean time that one worker, or else the loop itself, takes to make a batch."""
        batches, first_s, later_s = (self.timings[slot::_SLOTS] for slot in range(_SLOTS))
        started = sum(map(bool, batches))
        if not started or self.uses_gpu:
            return None
        later = sum(batches) - started
        return float(sum(later_s) / later if later else sum(first_s) / started)


def running_clock_s() -> float:
    """Wall time, less the time for which this thread has waited for a core. Only Linux tells that."""
    try:
        with open("/proc/thread-self/schedstat", "rb") as statistics:
            queued_ns = int(statistics.read().split()[1])
    except (OSError, IndexError):
        queued_ns = 0
    return time.perf_counter() - queued_ns / 1e9


def _timed_fetch(timings: Any, worker: int, clock: Callable[[], float], original: Any, /, *args: Any) -> Any:
    start_s = clock()
    batch = original(*args)
    base = worker * _SLOTS
    timings[base + (_LATER_S if timings[base + _BATCHES] else _FIRST_S)] += clock() - start_s
    timings[base + _BATCHES] += 1
    return batch


@dataclass
class _WorkerStart:
    """Takes the place of a loader's `worker_init_fn`. It is pickled where workers are spawned."""

    users_own: Callable[[int], None] | None
    timings: Any
    clock: Callable[[], float]
    prepare: Callable[[], None] | None

    def __call__(self, worker: int) -> None:
        if self.prepare:
            self.prepare()
        for fetcher in _FETCHERS:
            Patches().wrap(fetcher, "fetch", partial(_timed_fetch, self.timings, worker, self.clock))
        if self.users_own:
            self.users_own(worker)


class LoaderWatch:
    """Follows every DataLoader once installed. A dry run overrides the hooks below."""

    clock = staticmethod(time.perf_counter)
    prepare_worker: Callable[[], None] | None = None

    def __init__(self) -> None:
        self.loaders: list[Loader] = []
        self._known: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()  # by loader and by iterator
        self._drawing = threading.local()

    def install(self, patches: Patches) -> None:
        patches.wrap(DataLoader, "_get_iterator", self._get_iterator)
        patches.wrap(dataloader._BaseDataLoaderIter, "__next__", self._next)
        for fetcher in _FETCHERS:
            patches.wrap(fetcher, "fetch", self._fetch_here)

    def before_draw(self, loader: Loader, drawn_in_epoch: int) -> None:
        """May raise StopIteration, to end the epoch."""

    def after_draw(self, loader: Loader) -> None:
        pass

    def around_fetch(self, loader: Loader) -> AbstractContextManager[object]:
        """What a loader with no workers makes its batch in."""
        return nullcontext()

    def _loader_of(self, owner: Any, workers: int) -> Loader:
        if owner not in self._known:
            try:
                length = len(owner)
            except (TypeError, NotImplementedError):
                length = None
            timings = multiprocessing.RawArray("d", _SLOTS * workers) if workers else [0.0] * _SLOTS
            self._known[owner] = Loader(workers, length, timings)
            self.loaders.append(self._known[owner])
        return self._known[owner]

    def _get_iterator(self, original: Any, owner: Any) -> Any:
        loader, users_own = self._loader_of(owner, owner.num_workers), owner.worker_init_fn
        if 0 < owner.num_workers <= loader.workers:
            owner.worker_init_fn = _WorkerStart(users_own, loader.timings, self.clock, self.prepare_worker)
        try:
            iterator = original(owner)
        finally:
            owner.worker_init_fn = users_own
        self._known[iterator] = loader
        return iterator

    def _next(self, original: Any, iterator: Any) -> Any:
        if getattr(self._drawing, "loader", None) is not None:  # a loader inside another's dataset
            return original(iterator)
        loader, drawn_in_epoch = self._loader_of(iterator, iterator._num_workers), iterator._num_yielded
        self.before_draw(loader, drawn_in_epoch)
        self._drawing.loader, start_s = loader, time.perf_counter()
        try:
            batch = original(iterator)
        finally:
            self._drawing.loader = None
        if drawn_in_epoch or not loader.workers:
            loader.waited_s += time.perf_counter() - start_s
        loader.draws += 1
        self.after_draw(loader)
        return batch

    def _fetch_here(self, original: Any, /, *args: Any) -> Any:
        loader = getattr(self._drawing, "loader", None)
        if loader is None or loader.workers or getattr(self._drawing, "is_fetching", False):
            return original(*args)
        self._drawing.is_fetching = True
        try:
            with self.around_fetch(loader):
                return _timed_fetch(loader.timings, 0, self.clock, original, *args)
        finally:
            self._drawing.is_fetching = False
