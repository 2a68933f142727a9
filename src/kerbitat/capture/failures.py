"""Saying where the user's code failed, without kerbitat's own frames."""

import ast
import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kerbitat.errors import CaptureError

_KERBITAT = str(Path(__file__).parents[1]) + os.sep
_PACKAGES = "-packages" + os.sep
_MAX_MESSAGE = 600  # characters


class Author(IntEnum):
    """Who wrote a file, the nearest to the user first."""

    USER = 0
    LIBRARY = 1
    PYTORCH = 2
    PYTHON = 3
    KERBITAT = 4


@cache
def author_of(file: str) -> Author:
    if file.startswith(_KERBITAT):
        return Author.KERBITAT
    if _PACKAGES in file:
        return Author.PYTORCH if f"{_PACKAGES}torch{os.sep}" in file else Author.LIBRARY
    return Author.PYTHON if file.startswith(("<frozen", sysconfig.get_path("stdlib"))) else Author.USER


class Lines(NamedTuple):
    """Each is like `train.py:12`, or empty."""

    user: str
    library: str

    def __str__(self) -> str:
        return f"{self.user} (in {self.library})" if self.user and self.library else self.user or self.library


def lines_of(places: Iterable[tuple[str, int]]) -> Lines:
    """Of a stack given from the inside out, the user's innermost line, with the library line it led to."""
    library = ""
    for file, line in places:
        author = author_of(file)
        if author is Author.USER:
            return Lines(f"{file.removeprefix(os.getcwd() + os.sep)}:{line}", library)
        if author is Author.LIBRARY and not library:
            library = f"{file.rpartition(_PACKAGES)[2]}:{line}"
    return Lines("", library)


def failing_line(error: BaseException) -> str:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return str(lines_of(reversed(places)))


def statements_around(file: str, line: int) -> list[ast.AST]:
    """The file's module, and then each statement that holds the line, the outermost first."""
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return []
    statements = (node for node in ast.walk(module) if isinstance(node, ast.stmt))
    return [module, *(node for node in statements if node.lineno <= line <= (node.end_lineno or node.lineno))]


def describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {_gist(error)[:_MAX_MESSAGE]}."


def describe_failure(error: BaseException) -> str:
    """` at train.py:12 with ValueError: ...`: the last line of the user's own code that the error passed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if author_of(frame.filename) is Author.USER]
    frames = [frame for frame in frames if not frame.filename.startswith("<")]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{place} with {type(error).__name__}: {_gist(error)}"


def _gist(error: BaseException) -> str:
    """Without the lines of general advice that PyTorch adds to each CUDA error."""
    text = str(error).strip()
    return (text.partition("\n")[0] if text.startswith("CUDA error") else text).rstrip(".")


def failure(message: str, cause: BaseException, is_users: bool = True) -> CaptureError:
    """The error to raise for `cause`. One that is the user's own shows its traceback unasked."""
    error = CaptureError(message + _about_guard(cause))
    error.full_traceback = "".join(traceback.format_exception(cause))
    if is_users:
        summary = traceback.TracebackException.from_exception(cause)
        _drop_own_frames(summary)
        error.traceback = "".join(summary.format())
    error.__cause__ = cause
    return error


def _about_guard(cause: BaseException) -> str:
    denied = isinstance(cause, PermissionError) or "permission denied" in str(cause).lower()
    if not denied and type(cause).__name__ != "CalledProcessError":
        return ""
    return "\nIf it was refused a write by kerbitat's guard, allow that folder with --writable PATH."


def _drop_own_frames(summary: traceback.TracebackException) -> None:
    shown = [frame for frame in summary.stack if author_of(frame.filename) is not Author.KERBITAT]
    summary.stack[:] = [frame for frame in shown if "runpy" not in frame.filename]
    for earlier in filter(None, (summary.__cause__, summary.__context__)):
        _drop_own_frames(earlier)
