"""One session of PyTorch's profiler, subscribed to the chosen kinds of event and no others."""

import json
import os
import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.autograd import profiler

from kerbitat.capture.live import cupti
from kerbitat.capture.live.cuda import MARKER, Cuda
from kerbitat.errors import CaptureError
from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.readers.kineto import read_kineto
from kerbitat.readers.source import open_source
from kerbitat.record import Profile, Region

_STEP = "ProfilerStep#"

_ALL_KINDS = NoticeKind(
    "cupti_unfiltered", Weight.REMARK, "CUPTI cannot be reached in this build of PyTorch, so it recorded all its kinds."
)
_EMPTY_LAST_STEP = NoticeKind(
    "empty_last_step", Weight.MAJOR, "The last step has no GPU work. If PyTorch's buffers ran full, record fewer steps."
)
_STEPS_NOT_APART = NoticeKind(
    "steps_not_told_apart", Weight.MAJOR, "The {steps} steps cannot be told apart. Record fewer, or the api events too."
)


class ProfilerRefused(CaptureError):
    """The GPU cannot be recorded, although it can still be timed."""

    def __str__(self) -> str:
        return f"No kernels could be recorded: {self.args[0]}."


class Recorder:
    """Use as `with Recorder(...) as recorder:`, call `start`, mark steps, and `read` after the block.

    Entering subscribes, so what runs before `start` bears the profiler's one-off costs and is not kept. This drives
    torch.profiler's backend, because its front imports torch.compile (a second) and always subscribes to every op.
    """

    has_run: ClassVar[bool] = False  # launches stay slower for the rest of the process

    def __init__(self, cuda: Cuda, events: Collection[str]) -> None:
        self._cuda, self._events = cuda, events
        self._started = False
        self._step: Any = None
        self._markers = 0
        self.steps = 0  # those that have ended
        self._notices: list[Notice] = []

    def __enter__(self) -> "Recorder":
        _refuse_if_busy()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._session = profiler.profile(
                use_device="cuda",
                use_kineto=True,
                record_shapes="ops" in self._events,
                experimental_config=profiler._ExperimentalConfig(enable_cuda_sync_events="api" in self._events),
            )
        self._session.use_device = None  # or stopping would make a context on the current device, used or not
        try:
            with _kineto_silenced():
                self._session._prepare_trace()
        except RuntimeError as error:
            raise ProfilerRefused(
                f"PyTorch's profiler did not start ({error}). Check that no other is attached"
            ) from error
        Recorder.has_run = True
        if not cupti.keep_only(self._events):
            self._notices.append(_ALL_KINDS())
        return self

    def start(self) -> None:
        self._cuda.launch_marker()  # which pays the profiler's first-launch costs
        self._cuda.synchronize()
        _refuse_if_busy()
        self._enable()
        rank, world_size = self._cuda.rank_and_world()
        if rank is not None:
            torch.autograd._add_metadata_json("distributedInfo", json.dumps({"rank": rank, "world_size": world_size}))

    def begin_step(self) -> None:
        self._step = torch.autograd._record_function_with_args_enter(f"{_STEP}{self.steps}")

    def end_step(self, wait: bool = True) -> None:
        """Without a `wait`, a kernel's step is told by its launch, or failing that by a marker among the kernels."""
        has_launches = "api" in self._events
        can_mark = "kernels" in self._events and len(self._cuda.in_use()) == 1
        if wait or not (has_launches or can_mark):
            self._cuda.synchronize()
        elif not has_launches:
            self._cuda.launch_marker()
            self._markers += 1
        self._close_mark()
        self.steps += 1

    def __exit__(self, *_: object) -> None:
        if not self._started:
            if _is_busy():  # the program's own profiler has taken over
                return
            self._enable()  # a prepared session can only be ended by starting it
        try:
            self._cuda.synchronize()
        finally:
            self._close_mark()
            self._session.__exit__(None, None, None)

    def read(self) -> Profile:
        """What was recorded, with the steps that ended. Raises ProfilerRefused if CUPTI gave nothing."""
        profile = self._export()
        if "kernels" in self._events and not profile.kernels and self._cuda.in_use() and not self._sees_a_marker():
            raise ProfilerRefused(cupti.why_refused())
        marks = [region for region in profile.regions if region.name.startswith(_STEP)]
        profile.origin, profile.steps = "live", marks[: self.steps]
        if self._markers:
            self._cut_at_markers(profile)
        if profile.steps and len(marks) > self.steps:  # the program ended in the middle of one more
            end_us = profile.steps[-1].start_us + profile.steps[-1].duration_us
            profile.kernels = [kernel for kernel in profile.kernels if profile.launched_us(kernel) < end_us]
        if profile.kernels and profile.steps and profile.kernels[-1].start_us < profile.steps[-1].start_us:
            profile.warn(_EMPTY_LAST_STEP())
        profile.warn(*self._notices)
        return profile

    def _export(self) -> Profile:
        with tempfile.TemporaryDirectory(prefix="kerbitat-") as folder:
            path = Path(folder, "trace.json")
            self._session.export_chrome_trace(str(path))
            if not path.exists():
                raise CaptureError(f"The trace could not be written to {folder}. Set TMPDIR to a folder with room.")
            with open_source(path) as source:
                return read_kineto(source, needs_gpu_work=False)

    def _sees_a_marker(self) -> bool:
        """Tells a profiler that records nothing from a step that launches nothing."""
        with Recorder(self._cuda, ("kernels",)) as probe:
            probe.start()
            self._cuda.launch_marker()
        return bool(probe._export().kernels)

    def _cut_at_markers(self, profile: Profile) -> None:
        """Moves the steps from the host's timeline to the GPU's, which runs behind it."""
        ends_us = [kernel.start_us for kernel in profile.kernels if MARKER in kernel.name]
        if len(ends_us) != self.steps:
            profile.steps = []
            profile.warn(_STEPS_NOT_APART(steps=self.steps))
            return
        profile.kernels = [kernel for kernel in profile.kernels if MARKER not in kernel.name]
        spans = zip(profile.steps, pairwise([profile.steps[0].start_us, *ends_us]), strict=True)
        profile.steps = [Region(step.name, start, end - start, step.thread) for step, (start, end) in spans]

    def _enable(self) -> None:
        # Annotations are always kept: they mark the steps. No scopes means all of them.
        scopes = set() if "ops" in self._events else {torch._C._profiler.RecordScope.USER_SCOPE}
        torch.autograd._enable_profiler(self._session.config(), self._session.kineto_activities, scopes)
        profiler._run_on_profiler_start()  # torch.compile names its kernels only if told
        self._started = True

    def _close_mark(self) -> None:
        if self._step is not None:
            torch.autograd._record_function_with_args_exit(self._step)
            self._step = None


@contextmanager
def _kineto_silenced() -> Iterator[None]:
    """Kineto reads its log level when first prepared. By default it prints two lines for every session."""
    if "KINETO_LOG_LEVEL" in os.environ:
        yield
        return
    os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        yield
    finally:
        del os.environ["KINETO_LOG_LEVEL"]


def _is_busy() -> bool:
    return torch.autograd._profiler_enabled() or profiler._is_profiler_enabled


def _refuse_if_busy() -> None:
    if _is_busy():
        raise ProfilerRefused("torch.profiler is already running in this process, and slows the step. Turn it off")
