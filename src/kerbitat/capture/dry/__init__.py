"""Running CUDA code with no GPU.

Tensors that the code puts on "cuda" are meta tensors, which have shapes and no data. `session` assembles the parts
that make them behave as they would on a GPU, and that record each op and each storage's lifetime.
"""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING

from kerbitat.capture.dry.ranks import Ranks
from kerbitat.capture.guard import Guard, Protection, workspace_for
from kerbitat.capture.script import Script
from kerbitat.errors import CaptureError
from kerbitat.files import PathLike
from kerbitat.notices import NoticeKind, Weight
from kerbitat.record import Profile

if TYPE_CHECKING:
    from kerbitat.capture.script_steps import StepBy

__all__ = ["dry_run", "dry_run_script"]

_HELD_BACK = NoticeKind("held_back", Weight.REMARK, "{summary}")


def _need_torch() -> None:
    if find_spec("torch") is None:
        raise CaptureError("A dry run needs PyTorch (a CPU-only build will do). Install it: pip install torch")


def dry_run(
    build: Callable[[], Callable[[], object]],
    *,
    gpus: int = 1,
    guard: bool = True,
    writable: Iterable[PathLike] = (),
    quick_compile: bool = False,
) -> Profile:
    """Record one step of CUDA code without a GPU. `build()` makes the model and returns the step.

    The step runs twice and the second is recorded, because the first creates the optimizer's state. With `guard`, the
    code changes no existing file outside the `writable` folders, and publishes nothing. With `quick_compile`, what
    torch.compile would fuse is estimated, where otherwise the compiler is run.
    """
    advice = "Pass a function that builds the model and returns the step, a function that runs one iteration."
    if not callable(build):
        raise CaptureError(f"dry_run was given a {type(build).__name__}. {advice}")
    _need_torch()
    from kerbitat.capture.dry.session import Session, refuse_if_running

    refuse_if_running()
    folders = [writable] if isinstance(writable, str) or hasattr(writable, "__fspath__") else list(writable)
    protection = Protection(guard, [str(folder) for folder in folders], keeps_new_files=True)
    held_back: list[str] = []
    with (
        workspace_for(protection, held_back.append) as workspace,
        Guard(workspace) as files,
        Session(files, quick_compile=quick_compile, ranks=Ranks(gpus)) as session,
    ):
        step = build()
        if not callable(step):
            raise CaptureError(f"build() returned {type(step).__name__}, which cannot be called. {advice}")
        name = getattr(build, "__name__", "")
        profile = session.record(step, name if name.isidentifier() else "")
    profile.warn(*(_HELD_BACK(summary=summary) for summary in held_back))
    return profile


def dry_run_script(
    script: Script,
    by: "StepBy" = "auto",
    *,
    watch: int | str | None = None,
    guard: Guard | None = None,
    replays: bool = True,
    quick_compile: bool = False,
) -> Profile:
    """Run a script without a GPU, in this process, for `watch` steps or else until its steps repeat.

    Raises ReplayError if the script has to be run again without `replays`.
    """
    script.check()
    _need_torch()
    from kerbitat.capture.dry.scripts import record_script

    return record_script(script, by, watch, guard, replays, quick_compile)
