"""Decides how long a script is watched.

A plain loop is watched for as long as that is cheap, which replay makes it. One whose steps differ is watched until
each kind of step has come again, or is overdue. Cost is counted in ops, so that every machine gives the same answer;
the clock only ends waits for slow loaders, and for scripts that have gone on to something else.
"""

import gc
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import takewhile
from types import FrameType
from typing import Any, NoReturn

from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.history import OptimizerStep, Pass
from kerbitat.capture.dry.tape import frames
from kerbitat.capture.dry.whole.loaders import DryLoaders
from kerbitat.capture.dry.whole.patterns import Signatures, is_overdue, positions_by_kind
from kerbitat.capture.failures import Author, author_of
from kerbitat.capture.loading import Loader
from kerbitat.capture.patches import Patches
from kerbitat.capture.script import StopScript, run_script
from kerbitat.capture.script_steps import StepBy

# All of these are chosen. An effort of 10,000 ops takes about a second.
SETTLED_STEPS = 3  # After so many there is an answer, whatever happens next.
_FEWEST_STEPS = 6  # which shows work that is done in every fourth
_FEWEST_UNEVEN_STEPS = 16  # where batches differ in their shapes
_LONGEST_AWAITED_PERIOD = 64  # of passes that the first step had, and no later one
_PLAIN_EFFORT = 10_000
_PLAIN_SHARE = 0.3  # or this share of the effort until the steps settled, if that is more
_IRREGULAR_EFFORT = 150_000
_IRREGULAR_SHARE = 1.5
_HARD_LIMIT = 3  # times the irregular effort, within a step
_MAX_OPS = 4_000_000  # on the tape, which takes about a gigabyte
_LOADER_WAIT_S = 2.0
_PATIENCE_S = 60.0
_IDLE_S = 10.0
_HURRIED_BATCHES = 2  # from each loader, in each epoch
_HURRIED_EPOCHS = 3  # which is what Trainer runs by default


def _is_in_script(frame: FrameType) -> bool:
    return frame.f_code is not run_script.__code__


class Watch:
    def __init__(
        self, run: Dispatcher, loaders: DryLoaders, by: StepBy, limit: int | str | None, may_hurry: bool
    ) -> None:
        """`limit` is a number of steps, or "all". It `may_hurry` if the script's end can do no harm."""
        self._run, self._loaders, self._by, self._may_hurry = run, loaders, by, may_hurry
        self._limit = "all" if by == "script" else limit
        self.signatures = Signatures(run.tape)
        self.stopped_at: int | None = None  # the place on the tape
        self.was_cut_between_steps = False
        self.hurried_from: int | None = None
        self.stack: list[tuple[str, int]] = []  # the user's lines that were running then, from the inside out
        self.on_step: Callable[[], None] = lambda: None
        self._counts: Counter[int] = Counter()  # of each optimizer's steps, or else of each model's calls
        self._is_training = self._is_finished = False
        self._kinds: list[Hashable] = []
        self._shapes: list[int] = []
        self._models: list[frozenset[tuple[int, bool]]] = []
        self._step_start, self._first_pass = 0, 0
        self._settled_effort, self._settled_s, self._settled_wait_s = 0, 0.0, 0.0
        self._began_s = self._progress_s = time.monotonic()
        self._progress = self._hurried_steps = 0
        self._hurried_epochs: Counter[Loader] = Counter()

    @property
    def steps(self) -> int:
        return len(self._kinds)

    @property
    def has_answer(self) -> bool:
        awaits_training = self._run.history.has_optimizer and not self._is_training and self._by != "module"
        return self.steps >= SETTLED_STEPS and not awaits_training and self._by != "script"

    def install(self, patches: Patches) -> None:
        self._run.history.listener = self._after
        self._loaders.ends_epoch = self._ends_epoch
        patches.wrap(subprocess.Popen, "__init__", self._unless_hurried)
        patches.wrap(os, "system", self._unless_hurried)
        patches.when_imported(
            "http.client", lambda http: patches.wrap(http.HTTPConnection, "connect", self._unless_hurried)
        )
        if hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread() and not self._limit:
            patches.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, self._on_tick))
            patches.callback(signal.setitimer, signal.ITIMER_REAL, *signal.setitimer(signal.ITIMER_REAL, 1.0, 1.0))

    def finish(self) -> None:
        """The script has returned, so there is nothing left to stop."""
        self._is_finished = True

    def _stop(self) -> NoReturn:
        """Raised again at each later step, should the script swallow it."""
        if self.stopped_at is None:
            self.stopped_at = len(self._run.tape.ops)
            places = ((frame.f_code.co_filename, frame.f_lineno) for frame in takewhile(_is_in_script, frames()))
            self.stack = [place for place in places if author_of(place[0]) is Author.USER]
            self.was_cut_between_steps = self.stopped_at > self._step_start
        raise StopScript

    def _after(self, event: Pass | OptimizerStep) -> None:
        if self.stopped_at is not None or len(self._run.tape.ops) > _MAX_OPS:
            self._stop()
        if isinstance(event, OptimizerStep) and self._by != "module" and not self._is_training:
            self._begin_training()
        if isinstance(event, OptimizerStep) == self._is_training:
            actor = event.optimizer if isinstance(event, OptimizerStep) else event.model
            self._counts[actor] += 1
            if self._counts[actor] > self.steps:
                self._end_step()
                if not self._run.tape.is_capturing_graph and self._has_seen_enough():
                    self._hurry_or_stop()
        if self.has_answer and not self._limit and self._effort() > _HARD_LIMIT * self._irregular_budget():
            self._hurry_or_stop()

    def _begin_training(self) -> None:
        """What seemed to be steps of inference were part of the first training step."""
        self._is_training = True
        self._counts.clear()
        self._kinds, self._shapes, self._models = [], [], []
        self._step_start = self._first_pass = 0

    def _end_step(self) -> None:
        run = self._run
        ops, passes = (range(self._step_start, len(run.tape.ops)),), run.history.passes[self._first_pass :]
        self._step_start, self._first_pass = len(run.tape.ops), len(run.history.passes)
        models = frozenset((one.model, one.has_grad) for one in passes)
        self._models.append(models)
        self._kinds.append(models if any(one.continues for one in passes[1:]) else self.signatures.of_names(ops))
        self._shapes.append(self.signatures.of_shapes(ops))
        run.tape.begin_step()
        self.on_step()
        if self.steps < SETTLED_STEPS:
            gc.collect()  # What set-up has left in cycles would go at some point of a real run too.
        if self.steps == SETTLED_STEPS:
            self._settled_effort, self._settled_s, self._settled_wait_s = run.effort, time.monotonic(), self._waited_s()

    def _effort(self) -> int:
        return self._run.effort - self._settled_effort

    def _waited_s(self) -> float:
        return sum(loader.waited_s for loader in self._loaders.loaders)

    def _irregular_budget(self) -> float:
        return max(_IRREGULAR_EFFORT, _IRREGULAR_SHARE * self._settled_effort)

    def _has_seen_enough(self) -> bool:
        if self._limit:
            return isinstance(self._limit, int) and self.steps >= self._limit and (self.has_answer or self._is_training)
        if self.steps < _FEWEST_STEPS:
            return False
        if self._effort() > self._irregular_budget():
            return True
        if not self.has_answer:
            return False
        if self.hurried_from is not None:  # A loop that counts its own steps may draw from no loader that has ended.
            return self.steps - self._hurried_steps > _HURRIED_BATCHES * (_HURRIED_EPOCHS + 1)
        is_cheap = self._effort() < max(_PLAIN_EFFORT, _PLAIN_SHARE * self._settled_effort)
        if is_cheap and self._waited_s() - self._settled_wait_s < _LOADER_WAIT_S:
            return False
        return not self._awaits_more()

    def _awaits_more(self) -> bool:
        if len(set(self._shapes[2:])) > 1 and self.steps < _FEWEST_UNEVEN_STEPS:
            return True
        if not self._is_training and len(set(self._shapes[-_FEWEST_STEPS:])) == _FEWEST_STEPS:
            return any(one.continues for one in self._run.history.passes[-2:])  # It grows, as generation does.
        if self._models[0] - frozenset().union(*self._models[1:]) and self.steps < _LONGEST_AWAITED_PERIOD:
            return self._is_training
        seen_once = [found for found in positions_by_kind(self._kinds).values() if len(found) == 1 and found[0] > 1]
        is_random = len(seen_once) > _FEWEST_STEPS
        return not is_random and any(not is_overdue(found, self.steps) for found in seen_once)

    def _hurry_or_stop(self) -> None:
        """End the epoch early, to get to the validation and whatever else follows it."""
        has_epochs = any(loader.draws for loader in self._loaders.loaders)
        if self._limit or not self._may_hurry or not has_epochs or self.hurried_from is not None:
            self._stop()
        self.hurried_from = len(self._run.tape.ops)
        self._settled_effort, self._settled_s = self._run.effort, time.monotonic()
        self._hurried_steps = self.steps

    def _ends_epoch(self, loader: Loader, drawn_in_epoch: int) -> bool:
        if self.hurried_from is None:
            return False
        self._hurried_epochs[loader] += not drawn_in_epoch
        if self._hurried_epochs[loader] > _HURRIED_EPOCHS + 1:  # One more is for a last evaluation.
            self._stop()
        return drawn_in_epoch >= _HURRIED_BATCHES

    def _unless_hurried(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A script that was rushed to its end must not go on to send mail, or to shut the machine down."""
        is_scripts_own = threading.current_thread() is threading.main_thread() and not self._is_finished
        if self.hurried_from is not None and is_scripts_own:
            self._stop()
        return original(*args, **kwargs)

    def _on_tick(self, *_: object) -> None:
        now_s = time.monotonic()
        if self._run.effort != self._progress:
            self._progress, self._progress_s = self._run.effort, now_s
        if not self.has_answer or self._is_finished:
            return
        slowest_batch_s = max((loader.batch_s or 0.0 for loader in self._loaders.loaders), default=0.0)
        is_idle = now_s - self._progress_s > _IDLE_S + 3 * slowest_batch_s
        is_late = now_s - self._settled_s > _PATIENCE_S + 3 * (self._settled_s - self._began_s)
        if is_idle or is_late:
            self._stop()
