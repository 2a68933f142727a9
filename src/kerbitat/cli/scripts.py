"""What the commands that run a script share: its guard, and showing how it failed."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kerbitat.errors import CaptureError, InputError
from kerbitat.report.text import plain

if TYPE_CHECKING:
    from kerbitat.capture.guard import Protection


def protection_of(no_guard: bool, writable: list[Path] | None) -> "Protection":
    from kerbitat.capture.guard import Protection

    if no_guard and writable:
        raise InputError("With --no-guard everything is writable. Leave --writable out.")
    return Protection(is_on=not no_guard, writable=[str(path) for path in writable or ()])


@contextmanager
def tracebacks_shown(in_full: bool) -> Iterator[None]:
    """Print where a script failed, above the error that says why."""
    try:
        yield
    except CaptureError as error:
        shown = error.full_traceback if in_full else error.traceback
        for line in shown.splitlines():
            print(plain(line), file=sys.stderr)
        if error.full_traceback and not shown:
            print("For the traceback, add --traceback.", file=sys.stderr)
        raise
