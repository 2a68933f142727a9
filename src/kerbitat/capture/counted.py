"""Runs a script inside Nsight Compute, with measuring switched on for some of its steps only.

`python -m kerbitat.capture.counted JOB`, where JOB is JSON: the script, the steps or null for all of it, a file
to create when the first of those steps begins, what ends a step, and the guard's workspace.
"""

import sys
from pathlib import Path
from typing import Any

import msgspec

from kerbitat.capture.guard import Guard, Workspace
from kerbitat.capture.script import Script, StopScript, run_script
from kerbitat.errors import KerbitatError
from kerbitat.record.selection import Span


def _run_steps(script: Script, span: Span, reached: Path, by: Any) -> None:
    import torch

    from kerbitat.capture.script_steps import StepFinder

    def after_step(number: int) -> None:
        if number == span.first - 1 and not reached.exists():
            torch.cuda.profiler.start()
            reached.touch()
        elif reached.exists() and number + 1 not in span:
            torch.cuda.profiler.stop()
            raise StopScript

    after_step(0)
    with StepFinder(after_step, by):
        run_script(script)


def main() -> None:
    job = msgspec.json.decode(sys.argv[1], type=tuple[Script, Span | None, str, str, Workspace])
    script, span, reached, by, workspace = job
    Guard(workspace, owns_itself=True).start()
    try:
        if span:
            _run_steps(script, span, Path(reached), by)
        else:
            run_script(script)
    except KerbitatError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
