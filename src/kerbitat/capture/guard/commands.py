"""Commands that a script starts. They run in a mirror of their folder, with the paths that they name made ready.

That is enough for `mkdir`, `cp`, `mv`, `rm` and `>` to act on the overlay. Where a command finds its own way to a real
file, only the sandbox stops it.
"""

import inspect
import os
import re
import subprocess
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from kerbitat.capture.guard import mirrors
from kerbitat.capture.guard.overlay import Overlay, is_inside
from kerbitat.capture.guard.redirection import Redirection, is_path
from kerbitat.capture.patches import Patches

_QUOTED = re.compile(r"""(?<=['"])[^'"]+(?=['"])""")
_WORD = re.compile(r"""[^\s'"`=;,:|&<>(){}$]+""")
_MAX_COPIED_BYTES = 16 << 20  # A file that a command names may be only read, so a large one is not copied.
_MAX_MIRRORED_FOLDERS = 100  # under each folder that a command names
_POPEN_OPTIONS = tuple(inspect.signature(subprocess.Popen).parameters)[1:]

Launch = Callable[[str, Callable[[], Any]], Any]  # is given the command, and the function that starts it


class Commands:
    def __init__(self, redirection: Redirection, own_folders: list[str], launch: Launch) -> None:
        """Absolute paths under `own_folders` are the user's, and are rewritten. Others are taken to be the system's."""
        self._redirection = redirection
        self._overlay: Overlay = redirection.overlay
        self._own_folders = own_folders
        self._launch = launch

    def install(self, patches: Patches) -> None:
        patches.wrap(subprocess.Popen, "__init__", self._popen)
        patches.wrap(os, "system", self._system)

    def _system(self, original: Any, command: Any) -> Any:
        return self._launch(os.fsdecode(command), partial(original, self._prepared(command, os.getcwd())))

    def _popen(self, original: Any, process: Any, /, args: Any, *more: Any, **kwargs: Any) -> Any:
        is_line = isinstance(args, str | bytes | os.PathLike)
        arguments = [args] if is_line else list(args)
        if self._redirection.is_suspended or not arguments or not is_path(arguments[0]):
            return original(process, args if is_line else arguments, *more, **kwargs)
        kwargs |= dict(zip(_POPEN_OPTIONS, more, strict=False))
        folder = os.path.abspath(os.fsdecode(kwargs.get("cwd") or os.curdir))
        prepared = [self._prepared(argument, folder) for argument in arguments]
        if kwargs.get("cwd"):
            with self._redirection.suspended():
                kwargs["cwd"] = self._overlay.for_working_in(folder)
        start = partial(original, process, prepared[0] if is_line else prepared, **kwargs)
        return self._launch(os.fsdecode(arguments[0]), start)

    def _prepared(self, argument: Any, folder: str) -> Any:
        with self._redirection.suspended():
            return self._prepared_text(os.fsdecode(argument), folder) if is_path(argument) else argument

    def _prepared_text(self, text: str, folder: str) -> str:
        """One argument, or a line for the shell. Which parts are paths is not known, so each that could be is tried."""
        for whole in (text, *_QUOTED.findall(text)):
            if not _WORD.fullmatch(whole):
                self._prepare_path(os.path.join(folder, whole))

        def rewritten(word: re.Match[str]) -> str:
            actual = self._prepare_path(os.path.join(folder, os.path.expanduser(word[0])))
            return actual if actual and os.path.isabs(os.path.expanduser(word[0])) else word[0]

        return _WORD.sub(rewritten, text)

    def _prepare_path(self, path: str) -> str | None:
        """Its place in the overlay, or None for a path that commands are left to reach by themselves."""
        overlay = self._overlay
        try:
            location = overlay.locate(path, follow=False)
            if not self._is_the_users(location.seen) and not _is_made_by_script(location.actual, location.is_private):
                return None
            entry = overlay.for_entry(location.seen)
            if os.path.isdir(location.actual):
                self._mirror_below(location.seen)
            elif os.path.isfile(location.actual):
                if os.access(location.actual, os.X_OK) and not location.is_private:
                    return None  # A program finds its own files from where it really is.
                if os.path.getsize(location.actual) <= _MAX_COPIED_BYTES:
                    overlay.for_writing(location.seen)
        except (OSError, ValueError):  # It is no path: too long, say.
            return None
        return os.path.join(entry, "") if path.endswith(os.sep) else entry

    def _is_the_users(self, seen: str) -> bool:
        is_installed = any(is_inside(seen, prefix) for prefix in (sys.prefix, sys.base_prefix))
        is_own = any(is_inside(seen, folder) for folder in self._own_folders)
        return is_own and not is_installed and not self._overlay.is_writable(seen)

    def _mirror_below(self, seen: str) -> None:
        pending = deque([seen])
        for _ in range(_MAX_MIRRORED_FOLDERS):
            if not pending:
                return
            folder = pending.popleft()
            mirror = self._overlay.for_working_in(folder)
            for name in os.listdir(mirror):
                entry = os.path.join(mirror, name)
                actual = mirrors.stand_in_target(entry) or entry
                inner = os.path.join(folder, name)
                if os.path.isdir(actual) and not os.path.islink(actual) and self._is_the_users(inner):
                    pending.append(inner)


def _is_made_by_script(actual: str, is_private: bool) -> bool:
    """Whether the script made this file or folder, or the folder that it would be in."""
    if not is_private:
        return False
    nearest = actual if os.path.lexists(actual) else os.path.dirname(actual)
    return os.path.lexists(nearest) and not os.path.exists(os.path.join(nearest, mirrors.MARKER))
