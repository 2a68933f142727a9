"""Hardware counters for the chosen kernels of a script, collected by Nsight Compute."""

import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from kerbitat.capture.guard import Protection, Workspace, workspace_for
from kerbitat.errors import CaptureError, InputError
from kerbitat.notices import NoticeKind, Weight
from kerbitat.readers import load
from kerbitat.readers.nsight.ncu import metrics_to_collect
from kerbitat.readers.nsight.ncu_table import has_table
from kerbitat.readers.nsight.reports import find_tool
from kerbitat.record import Profile
from kerbitat.record.selection import Selection, Span

if TYPE_CHECKING:
    from kerbitat.capture.script import Script

DEFAULT_LAUNCHES = 100  # ncu replays each kernel several times, which takes about a tenth of a second
_SETTLED_STEP = Span(3, 3)
_REMEDIES = {
    "ERR_NVGPUCTRPERM": (
        "This user may not read the GPU's counters. Run as root (in Docker, with --cap-add SYS_ADMIN), or have "
        "the driver loaded with NVreg_RestrictProfilingToAdminUsers=0."
    ),
    "resource was unavailable": "Another profiler or DCGM is using the GPU's counters. Stop or pause it.",
}
_WITHOUT = "Without --counters, all the other metrics still work."
_STDERR = 2

_FIRST_LAUNCHES = NoticeKind(
    "counters_for_first_launches",
    Weight.REMARK,
    "Counters were collected for the first {launches} launches. Choose others with --kernel or --launches.",
)
_FAILED = NoticeKind(
    "ncu_run_failed", Weight.MAJOR, "{script} or ncu failed with status {status}; launches may be missing."
)


def collect_counters(
    script: "Script",
    selection: Selection,
    steps: str | None,
    by: str,
    say: Callable[[str], None],
    protection: Protection,
) -> Profile:
    """Run the script under ncu. Only the selected kernels of `steps` (from 1, or "all") are measured."""
    script.check()
    if selection.region:
        raise InputError("ncu cannot see PyTorch's regions. With --counters, choose by --kernel and --launches.")
    span = None if steps == "all" or by == "script" else Span.parse(steps, "steps") if steps else _SETTLED_STEP
    ncu = find_tool("ncu")
    if ncu is None:
        raise CaptureError(f"Counters need Nsight Compute, and `ncu` is not on the path. Install it. {_WITHOUT}")

    def run(span: Span | None) -> tuple[Profile | None, bool]:
        with workspace_for(protection, say) as workspace:
            return _run(ncu, script, selection, span, by, workspace)

    profile, reached = run(span)
    if span and not reached:
        if steps:
            raise CaptureError(f"{script.name} ended before step {span.first}. Choose earlier steps, or --window all.")
        say(f"{script.name} has no step that repeats. Running it again, to measure from its start.")
        profile, _ = run(None)
    if profile is None:
        asked = f" matching {' or '.join(map(repr, selection.patterns))}" if selection.patterns else ""
        place = f" numbered {selection.launches.first:,} or more" if selection.launches else ""
        raise CaptureError(
            f"ncu saw no launch{place} of a kernel{asked} in {script.name}. Run without --counters to list its kernels."
        )
    profile.name = script.name
    if not selection.launches and profile.kernel_count >= DEFAULT_LAUNCHES:
        profile.warn(_FIRST_LAUNCHES(launches=DEFAULT_LAUNCHES))
    return profile


def _ncu_options(selection: Selection, from_start: bool) -> list[str]:
    launches = selection.launches or Span(1, DEFAULT_LAUNCHES)
    options = ["--csv", "--page", "raw", "--print-units", "base", "--metrics", ",".join(metrics_to_collect())]
    # The GPU's clocks stay as they are, so that times compare with those of a plain run.
    options += ["--clock-control", "none", "--profile-from-start", "on" if from_start else "off"]
    options += ["--launch-skip", str(launches.first - 1)]
    if launches.last:
        options += ["--launch-count", str(launches.last - launches.first + 1)]
    if selection.patterns:
        options += ["--kernel-name-base", "demangled"]
        options += ["--kernel-name", "regex:" + "|".join(map(_as_regex, selection.patterns))]
    return options


def _as_regex(pattern: str) -> str:
    """ncu's patterns heed case, and have no flag for ignoring it."""

    def one(character: str) -> str:
        if character.isascii() and character.isalpha():
            return f"[{character.lower()}{character.upper()}]"
        return {"*": ".*", "?": "."}.get(character) or re.sub(r"([\\.^$|+(){}\[\]])", r"\\\1", character)

    return "".join(map(one, pattern))


def _run(
    ncu: str, script: "Script", selection: Selection, span: Span | None, by: str, workspace: Workspace
) -> tuple[Profile | None, bool]:
    """The kernels that were measured, if any, and whether the script reached the first step of `span`."""
    log, reached = Path(workspace.folder, "counters.csv"), Path(workspace.folder, "reached")
    job = msgspec.json.encode((script, span, str(reached), by, workspace)).decode()
    worker = [sys.executable, "-m", "kerbitat.capture.counted", job]
    command = [ncu, "--log-file", str(log), *_ncu_options(selection, from_start=span is None), *worker]
    status = subprocess.run(command, stdout=_STDERR, check=False).returncode
    text = log.read_bytes() if log.exists() else b""
    if has_table(text):
        profile = load(log)
        if status:
            profile.warn(_FAILED(script=script.name, status=status))
        return profile, True
    errors = " ".join(re.findall(r"==ERROR== *(.*)", text.decode(errors="replace")))[:400]
    if remedy := next((remedy for sign, remedy in _REMEDIES.items() if sign in errors), None):
        raise CaptureError(f"{remedy} {_WITHOUT}")
    if status:
        raise CaptureError(f"{script.name} failed under ncu: {errors or f'status {status}'}. See its output above.")
    return None, reached.exists()
