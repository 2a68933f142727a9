"""One dry run: puts the stand-ins in place, records a step, and leaves PyTorch as it was found."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, Self

import torch
from msgspec.structs import replace

from kerbitat.capture import batches
from kerbitat.capture.dry import blame, hub, private
from kerbitat.capture.dry.autocast import Autocast
from kerbitat.capture.dry.checkpoints import install_checkpoints
from kerbitat.capture.dry.choices import install_choices
from kerbitat.capture.dry.compiler import install_compiler
from kerbitat.capture.dry.cuda import install_cuda
from kerbitat.capture.dry.cutting import Cutter
from kerbitat.capture.dry.devices import DEVICES, DeviceMode
from kerbitat.capture.dry.dispatch import Dispatcher, RecordingMode
from kerbitat.capture.dry.flash_attention import install_flash_attention
from kerbitat.capture.dry.flex import install_flex_attention
from kerbitat.capture.dry.history import batch_of, training_lengths
from kerbitat.capture.dry.modules import Modules
from kerbitat.capture.dry.operators import tensors_in
from kerbitat.capture.dry.paging import install_paging
from kerbitat.capture.dry.quantisation import install_quantisation
from kerbitat.capture.dry.ranks import Ranks
from kerbitat.capture.dry.replay import Replayer
from kerbitat.capture.dry.weights import install_weights
from kerbitat.capture.guard import Guard
from kerbitat.capture.patches import Patches
from kerbitat.capture.settings import settings_in
from kerbitat.errors import CaptureError, KerbitatError
from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.record import Profile, Settings

NO_GPU_WORK = (
    'The step ran nothing on the GPU. Move the model and its inputs there with .to("cuda"), '
    "as you would on a machine that has one."
)
_MAX_NOTES = 20
_ONE_AT_A_TIME = threading.Lock()

_UNLISTED = NoticeKind("unlisted_assumptions", Weight.MINOR, "{count} more assumptions like these are not listed.")
_COMPILED_MEMORY = NoticeKind(
    "dry_compiled_memory",
    Weight.MINOR,
    "Peak memory under torch.compile is a rough estimate, and more often low than high.",
)


def _restore_switches(patches: Patches) -> None:
    """Whatever global switch the user's code sets, it sets for the dry run alone."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    for read, write in (
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch.get_rng_state, torch.set_rng_state),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    ):
        patches.callback(write, read())
    for name in ("enabled", "benchmark", "deterministic"):
        patches.callback(setattr, cudnn, name, getattr(cudnn, name))
    private.restore_precisions(patches)
    private.restore_default_device(patches)


def refuse_if_running() -> None:
    if _ONE_AT_A_TIME.locked():
        raise CaptureError("A dry run is already in progress in this process. Run one after the other.")


class Session:
    """Code run inside `with Session()` sees a GPU. An exception that it raises comes out as a CaptureError."""

    def __init__(
        self,
        guard: Guard | None = None,
        *,
        replays: bool = False,
        saves_placeholders: bool = False,
        quick_compile: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        """The `guard` is started with the session. `replays` and `saves_placeholders` are for whole scripts."""
        self.run = Dispatcher()
        self.patches = Patches()
        self._guard, self._replays, self._saves_placeholders = guard, replays, saves_placeholders
        self._quick_compile, self.ranks = quick_compile, ranks
        self._modules = Modules(self.run, self.patches)
        self._devices = DeviceMode(self.run)
        self._autocast = Autocast(self.run)
        self.replayer = Replayer(self.run, self._autocast)
        self._wants_hub_kernels = False
        self._step_start = 0

    def __enter__(self) -> Self:
        refuse_if_running()
        _ONE_AT_A_TIME.acquire()
        self.patches.callback(_ONE_AT_A_TIME.release)
        try:
            self._install(self.patches)
        except BaseException:
            self._close()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._close()
        if isinstance(error, Exception) and not isinstance(error, KerbitatError):
            raise blame.explain(error, self.run.tape.guesses.values()) from error

    def _close(self) -> None:
        self.run.active = False
        self.patches.close()
        self.run.ledger.close()

    def _install(self, patches: Patches) -> None:
        run = self.run
        if self._guard:
            self._guard.start()
            run.tape.on_guess = self._guard.note_guess
        if not gc.get_freeze_count():  # With PyTorch's own objects set aside, a collection takes no time.
            gc.freeze()
            patches.callback(gc.unfreeze)
        _restore_switches(patches)
        library, autocast = private.new_library(patches), self._autocast
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns that its kernels are being overridden.
            autocast.install(patches, library)
            install_choices(run, autocast, library, patches)
        install_compiler(run, patches, self._quick_compile)
        install_cuda(run, patches, self.ranks.on_this_node if self.ranks else 1)
        if torch.distributed.is_available():
            from kerbitat.capture.dry.distributed import install_cluster

            install_cluster(run, patches, self._modules, self.ranks)
        install_checkpoints(run, patches, self._guard if self._saves_placeholders else None)
        install_weights(run, patches, self._guard)
        install_flash_attention(run, patches)
        install_flex_attention(run, patches)
        install_quantisation(run, patches)
        install_paging(run, patches)
        hub.note_reference_paths(run.tape, patches)
        patches.set_variable("MPLBACKEND", "Agg")  # A window would wait to be closed.
        self._wants_hub_kernels = hub.turn_hub_kernels_off(patches)
        private.record_triton_kernels(patches, run.record_triton)
        self._modules.install()
        private.ignore_devices_in_checkpoints(patches)
        private.skip_rejection_sampling(patches)
        if self._replays:
            self.replayer.install(patches, self._modules.optimizer_stepped)
            self._modules.run_pass = self.replayer.run_pass
        private.wrap_backward(patches, self._backward)
        private.wrap_tensor_grouping(patches, self._group)
        patches.wrap(threading.Thread, "start", self._start_thread)
        patches.enter_context(self._modes())

    @contextmanager
    def _modes(self) -> Iterator[None]:
        with private.with_autocast_key(), self._devices, RecordingMode(self.run):
            yield

    def _start_thread(self, start: Callable[[threading.Thread], None], thread: Any) -> None:
        """Modes belong to a thread, and libraries load weights and pin batches in threads of their own."""
        thread.run = self._modes()(thread.run)
        start(thread)

    def _backward(self, original: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        """A function mode is off while it handles `backward()`, but checkpoints and hooks run user code in there."""
        if self.run.is_tracing:
            return original(roots, *args, **kwargs)
        with private.no_function_modes():
            self.run.history.learned_from |= self.run.tags_of([private.unwrapped(root) for root in tensors_in(roots)])
        with self._devices:
            out = original(roots, *args, **kwargs)
        self.run.tape.python.uncounted(self._modules.after_backward)
        return out

    def _group(self, original: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
        """Optimizers choose their foreach and fused kernels by the device in these keys."""
        grouped = {}
        for (device, dtype), group in original(lists, *args, **kwargs).items():
            place = self.run.ledger.place(group[0][0][0])
            grouped[device if place is None else DEVICES[place], dtype] = group
        return grouped

    def begin_step(self) -> None:
        """What follows is the step."""
        gc.collect()
        self.run.tape.python.start(self.patches)
        self.run.tape.python.take()
        self._step_start = len(self.run.tape.ops)
        self.run.tape.begin_step()
        self._modules.label_weights()

    def record(self, step: Callable[[], object], name: str) -> Profile:
        """The second run of `step`: the first makes the optimizer's state."""
        step()
        if self.run.tape.world_size:  # DDP sorts its buckets anew in the second.
            step()
        self.begin_step()
        step()
        return self.end_step(name)

    def end_step(self, name: str) -> Profile:
        end = len(self.run.tape.ops)
        cutter, ops = self.cutter(end), (range(self._step_start, end),)
        if not cutter.has_gpu_work(ops):
            raise CaptureError(NO_GPU_WORK)
        profile = cutter.profile(ops, name, self.settings())
        uneven = batches.uneven(training_lengths(self.run.history.passes), has_seen_all=False)
        profile.warn(*self.notices(profile), *batch_of(cutter.passes_in(ops)).notices(), *uneven)
        return profile

    def cutter(self, end: int) -> Cutter:
        """For the first `end` ops."""
        self._modules.label_weights()
        blocks = [block for block in self.run.ledger.blocks if block.first_op <= end]
        return Cutter(self.run.tape, end, blocks, self.run.history.passes)

    def settings(self) -> Settings:
        return settings_in(torch)

    def notices(self, profile: Profile) -> list[Notice]:
        """What the dry run has assumed."""
        notices = list(self.run.tape.notices.values())
        if unlisted := notices[_MAX_NOTES:]:
            rest = _UNLISTED(count=len(unlisted))
            notices[_MAX_NOTES:] = [replace(rest, weight=max(notice.weight for notice in unlisted))]
        if any(op.compiled and not op.generated for op in profile.ops):
            notices.append(_COMPILED_MEMORY())
        if self._wants_hub_kernels and hub.takes_hub_kernels(self._modules.called()):
            notices.append(hub.LEFT_OUT())
        return notices
