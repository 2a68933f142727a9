"""Data loaders in a dry run: timed as they would run without it, and cut short once the loop has been seen."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kerbitat.capture.dry import private
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.history import Draw
from kerbitat.capture.loading import Loader, LoaderWatch, running_clock_s


class DryLoaders(LoaderWatch):
    # This machine may have fewer cores than the loader has workers, and the one with the GPU will not.
    clock = staticmethod(running_clock_s)
    prepare_worker = staticmethod(private.leave_modes)

    def __init__(self, run: Dispatcher) -> None:
        super().__init__()
        self._run = run
        self._counts_before: Counter[str] = Counter()
        self.ends_epoch: Callable[[Loader, int], bool] = lambda loader, drawn_in_epoch: False

    def before_draw(self, loader: Loader, drawn_in_epoch: int) -> None:
        if self.ends_epoch(loader, drawn_in_epoch):
            raise StopIteration
        self._counts_before = self._run.tape.python.counts.copy()

    def after_draw(self, loader: Loader) -> None:
        self._run.history.draws.append(Draw(loader, len(self._run.tape.ops)))
        self._run.tape.python.counts &= self._counts_before  # A loader's Python is timed.

    @contextmanager
    def around_fetch(self, loader: Loader) -> Iterator[None]:
        """The dry run slows every op. So once a first batch has stayed on the CPU, the others are made outside it."""
        if loader.draws and not loader.uses_gpu:
            with private.no_modes():
                yield
            return
        effort, gpu_ops = self._run.effort, self._run.gpu_ops
        yield
        loader.uses_gpu |= self._run.gpu_ops > gpu_ops
        if not loader.uses_gpu:
            self._run.effort = effort
