"""Runs a task in a Python process of its own, which can be guarded until its very end.

A script's exit handlers and threads outlive any `with` block, and a sandbox cannot be lifted to write the answer. So
the script gets a child process, and this one stays outside. Messages come back as files in the workspace.
"""

import ctypes
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from kerbitat.capture.guard import Guard, Protection, Workspace, workspace_for
from kerbitat.errors import CaptureError, KerbitatError

T = TypeVar("T")

_POLL_S = 0.02
_PR_SET_PDEATHSIG = 1
_FORWARDED_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")  # Ctrl-C reaches the child by itself.
_CHILD = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from kerbitat.capture.process import main; main()"


class Channel(NamedTuple):
    """What a task is given. It calls `guard.start()` before it runs anything that needs guarding."""

    guard: Guard
    send: Callable[[object], None]


class _Outcome(NamedTuple):
    result: Any
    error: BaseException | None


def run_apart(task: Callable[[Channel], T], name: str, protection: Protection, receive: Callable[[Any], None]) -> T:
    """The result of `task`, which has to be picklable. `receive` gets what it sends, and then what was held back."""
    with workspace_for(protection, receive) as workspace:
        return _run_in_child(task, name, workspace, receive)


def _run_in_child(task: Callable[[Channel], T], name: str, workspace: Workspace, receive: Callable[[Any], None]) -> T:
    mailbox = Path(tempfile.mkdtemp(prefix="messages-", dir=workspace.folder))
    (mailbox / "task").write_bytes(pickle.dumps((task, workspace)))
    sys.stdout.flush()
    command = [sys.executable, "-c", _CHILD, json.dumps(sys.path), str(mailbox)]
    outcome: _Outcome | None = None
    with subprocess.Popen(command) as child, _forwarding_signals(child):
        try:
            for message in _messages(mailbox, child):
                if isinstance(message, _Outcome):
                    outcome = message
                else:
                    receive(message)
        except BaseException:
            child.kill()
            raise
    if outcome is None:
        raise _ended_early(name, child.returncode)
    if outcome.error is not None:
        raise outcome.error
    return outcome.result  # type: ignore[no-any-return]


def _messages(mailbox: Path, child: "subprocess.Popen[bytes]") -> Iterator[object]:
    for number in count():
        message = mailbox / str(number)
        while not message.exists():
            if child.poll() is not None and not message.exists():
                return
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_S)
        yield pickle.loads(message.read_bytes())


@contextmanager
def _forwarding_signals(child: "subprocess.Popen[bytes]") -> Iterator[None]:
    """A scheduler's warning, or a Ctrl-C, is for the script to act on."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [getattr(signal, name) for name in _FORWARDED_SIGNALS if hasattr(signal, name)]
    before = {number: signal.signal(number, lambda received, _: child.send_signal(received)) for number in numbers}

    def on_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A second one ends it all.

    before[signal.SIGINT] = signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _ended_early(name: str, status: int) -> BaseException:
    if status >= 0:
        return CaptureError(f"{name} ended its process with status {status}, before a step was recorded.")
    if status == -signal.SIGINT:
        return KeyboardInterrupt()
    cause = signal.Signals(-status).name
    hint = " The system does that when it runs out of memory." if cause == "SIGKILL" else ""
    return CaptureError(f"{name} was killed by {cause}.{hint}")


def main() -> None:
    """The child's side."""
    mailbox = Path(sys.argv[2])
    _die_with_parent()
    task, workspace = pickle.loads((mailbox / "task").read_bytes())
    numbers = count()

    def send(message: object) -> None:
        draft = mailbox / "draft"
        draft.write_bytes(pickle.dumps(message))
        draft.rename(mailbox / str(next(numbers)))

    guard, pid = Guard(workspace, owns_itself=True), os.getpid()
    try:
        outcome = _Outcome(task(Channel(guard, send)), None)
    except (KerbitatError, KeyboardInterrupt) as error:
        outcome = _Outcome(None, error)
    except Exception as error:
        outcome = _Outcome(None, _own_fault(error))
    if os.getpid() == pid:  # and not a fork that the script has made
        send(outcome)
    if guard.is_started and workspace.is_on:
        _exit_at_once()


def _own_fault(error: Exception) -> CaptureError:
    fault = CaptureError(f"kerbitat itself failed with {type(error).__name__}: {error}. Please report this.")
    fault.full_traceback = "".join(traceback.format_exception(error))
    return fault


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _exit_at_once() -> None:
    """Nothing that a guarded script still does would last, so its threads and exit handlers are not waited for."""
    for worker in multiprocessing.active_children():
        worker.terminate()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(0)
