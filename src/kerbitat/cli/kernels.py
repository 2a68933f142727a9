"""`kerbitat kernels`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kerbitat.cli.options import (
    Arguments,
    By,
    Csv,
    Device,
    Html,
    Json,
    Module,
    NoGuard,
    SourceGpu,
    Split,
    Step,
    Traceback,
    Writable,
    flag,
    step_of,
)
from kerbitat.cli.output import check_outputs, deliver, html_report, note, stdout_to_stderr
from kerbitat.cli.recordings import open_recording
from kerbitat.cli.scripts import protection_of, tracebacks_shown
from kerbitat.errors import InputError

if TYPE_CHECKING:
    from kerbitat.capture.guard import Protection
    from kerbitat.capture.script import Script
    from kerbitat.record import Profile
    from kerbitat.record.selection import Selection

_WHICH = "Which kernels"


def command(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A profile, a trace, an Nsight file or a script.")],
    arguments: Arguments = None,
    kernel: Annotated[
        list[str] | None, flag(_WHICH, "--kernel", "PATTERN", "Only those whose name holds this. Repeat it for more.")
    ] = None,
    region: Annotated[str | None, flag(_WHICH, "--region", "NAME", "Only what a range of this name launches.")] = None,
    launches: Annotated[
        str | None, flag(_WHICH, "--launches", "A-B", "Only these of the chosen launches, counted from 1.")
    ] = None,
    step: Step = None,
    device: Device = None,
    gpu: SourceGpu = None,
    split: Split = None,
    module: Module = False,
    window: Annotated[
        str | None, flag("A script", "--window", "A-B|all", "These steps, counted from 1, in place of a typical one.")
    ] = None,
    by: By = None,
    counters: Annotated[
        bool, flag("A script", "--counters", None, "Run it under Nsight Compute, for hardware counters.")
    ] = False,
    no_guard: NoGuard = False,
    writable: Writable = None,
    traceback: Traceback = False,
    top: Annotated[int, flag("Output", "--top", "N", "How many kernels to list.", min=1)] = 20,
    output: Annotated[Path | None, flag("Output", "-o --output", "PATH", "Also save the recording.")] = None,
    as_json: Json = False,
    csv: Csv = None,
    html: Html = None,
) -> None:
    """List a recording's kernels: time, bandwidth, occupancy, waves and what bounds each.

    \b
    kerbitat kernels trace.json.gz --kernel gemm
    kerbitat kernels train.py --counters --kernel softmax -- --batch 32
    """
    from kerbitat.capture.script import Script
    from kerbitat.measure.kernels import inspect_kernels
    from kerbitat.record.selection import select
    from kerbitat.report import kernels as report

    check_outputs([csv, html, output], [source])
    selection = select(None, kernel, region, launches)
    if module or source.endswith(".py"):
        _refuse(
            {"--step": step, "--split": split, "--gpu": gpu}, "a recorded file; choose a script's steps with --window"
        )
        script, protection = Script(source, tuple(arguments or ()), module), protection_of(no_guard, writable)
        with tracebacks_shown(traceback):
            profile = _record(script, protection, selection, window, by, counters)
    else:
        wrong = {"--counters": counters or None, "--window": window, "--by": by, "A second argument": arguments or None}
        wrong |= {
            "--no-guard": no_guard or None,
            "--writable": bool(writable) or None,
            "--traceback": traceback or None,
        }
        _refuse(wrong, f"a script (.py, or -m), and {source} is taken as a recording; choose its step with --step")
        profile = open_recording(source, gpu, split)
    if output:
        profile.save(output)
        note(f"Wrote {output}")
    if counters:  # ncu has chosen already
        kernel = launches = None
    result = inspect_kernels(
        profile, kernels=kernel, region=region, launches=launches, step=step_of(step), device=device
    )
    page = html_report("kernels", result)
    deliver(
        result, report.blocks(result, top), as_json=as_json, csv=csv, table=report.table(result), html=html, page=page
    )


def _refuse(given: dict[str, Any], meant_for: str) -> None:
    for name, value in given.items():
        if value is not None:
            raise InputError(f"{name} is for {meant_for}.")


def _record(
    script: "Script", protection: "Protection", selection: "Selection", steps: str | None, by: Any, counters: bool
) -> "Profile":
    from kerbitat.capture.apart import profile_apart
    from kerbitat.measure.kernels.counters import collect_counters

    if counters:
        return collect_counters(script, selection, steps, by or "auto", note, protection)
    with stdout_to_stderr():
        return profile_apart(script, protection, note, steps=steps, by=by or "auto")
