"""`kerbitat profile`."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kerbitat.cli.options import Arguments, By, Json, Module, NoGuard, Traceback, Writable, flag
from kerbitat.cli.output import check_outputs, deliver, note, stdout_to_stderr
from kerbitat.cli.scripts import protection_of, tracebacks_shown
from kerbitat.errors import CaptureError

if TYPE_CHECKING:
    from kerbitat.capture.script import Script
    from kerbitat.record import Profile


_WHAT = "What to record"


def command(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python script, as it is.")],
    arguments: Arguments = None,
    module: Module = False,
    by: By = None,
    keep_running: Annotated[bool, flag("A script", "--keep-running", None, "Let it run on to its end.")] = False,
    no_guard: NoGuard = False,
    writable: Writable = None,
    traceback: Traceback = False,
    window: Annotated[
        str | None, flag(_WHAT, "--window", "A-B|all", "These steps, counted from 1, in place of a typical one.")
    ] = None,
    events: Annotated[
        list[str] | None, flag(_WHAT, "--events", "KINDS", "Subscribe only to some of kernels,copies,api,memory,ops.")
    ] = None,
    kernel: Annotated[
        list[str] | None, flag(_WHAT, "--kernel", "PATTERN", "Only kernels whose name holds this. Repeat it for more.")
    ] = None,
    region: Annotated[str | None, flag(_WHAT, "--region", "NAME", "Only what this record_function launches.")] = None,
    launches: Annotated[str | None, flag(_WHAT, "--launches", "A-B", "Only these of the chosen launches.")] = None,
    output: Annotated[
        Path | None, flag("Output", "-o --output", "PATH", "The profile. Default: SCRIPT.kerbitat.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a script on this machine's GPU until one step is timed and recorded, and save that as a profile.

    \b
    kerbitat profile train.py -- --batch 32
    kerbitat profile train.py --window 200-205 --events kernels --keep-running
    torchrun --nproc-per-node 8 -m kerbitat profile train.py
    """
    from kerbitat.capture.apart import profile_apart
    from kerbitat.capture.script import Script
    from kerbitat.record.selection import select
    from kerbitat.report.profile import blocks, summary

    target, selection = Script(script, tuple(arguments or ()), module), select(events, kernel, region, launches)
    target.check()
    path = _path(target, output)
    check_outputs([path], [script])

    def save(profile: "Profile") -> None:
        if selection.drops_kernels and "kernels" in selection.events and not profile.kernels:
            raise CaptureError(profile.warnings[-1])
        profile.save(path)
        note(f"Wrote {path}")

    protection = protection_of(no_guard, writable)
    options = {"selection": selection, "steps": window, "by": by or "auto", "keep_running": keep_running}
    log = nullcontext() if keep_running and not as_json else stdout_to_stderr()  # a job keeps its log
    with log, tracebacks_shown(traceback):
        profile = profile_apart(target, protection, note, save, **options)
    next_command = "kernels" if selection.drops_kernels else "predict"
    told = summary(profile, str(path))
    deliver(told, blocks(told, f"kerbitat {next_command} {shlex.quote(str(path))}"), as_json=as_json)


def _path(script: "Script", output: Path | None) -> Path:
    """Under torchrun each rank has its own: train.rank0.kerbitat."""
    from kerbitat.capture.live.cuda import launched_as

    path = output or Path(f"{script.target if script.is_module else Path(script.target).resolve().stem}.kerbitat")
    rank, world_size = launched_as()
    return path.with_name(f"{path.stem}.rank{rank}{path.suffix}") if world_size > 1 and path.name else path
