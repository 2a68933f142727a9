"""Lets a script run as it would, while it changes nothing of the user's and publishes nothing.

Its changes go to an `overlay`, to which Python's file functions (`redirection`), well-known `native` libraries and its
`commands` are pointed. Beneath that, a `sandbox` has the operating system refuse whatever gets past them.
"""

import json
import os
import re
import sys
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Self

from kerbitat.capture.guard import caches, sandbox
from kerbitat.capture.guard.changes import changes_in
from kerbitat.capture.guard.commands import Commands
from kerbitat.capture.guard.native import install_native
from kerbitat.capture.guard.publishing import hold_back_publishing
from kerbitat.capture.guard.redirection import Redirection
from kerbitat.capture.guard.workspace import Protection, Workspace, workspace_for
from kerbitat.capture.patches import Patches

__all__ = ["Guard", "Protection", "Workspace", "workspace_for"]

# Python imports this as it starts, which guards the interpreters that the script starts: loader workers, say.
_SITECUSTOMIZE = """\
import importlib, os, sys

sys.path.remove(os.path.dirname(__file__))
if sys.version_info >= (3, 11):
    sys.path.append({package_parent!r})
    from kerbitat.capture.guard import join_guard

    sys.path.pop()
    join_guard({workspace!r})
ours = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ImportError:
    sys.modules["sitecustomize"] = ours
"""
# Commands that Python and PyTorch start by themselves, and that only read.
_QUERIES = ("git", "ldconfig", "uname", "file", "nvidia-smi", "lscpu", "sysctl", "sw_vers", "fc-list")


class Guard:
    """Guards from `start` until the `with` block ends. A process that `owns_itself` stays guarded until it exits."""

    def __init__(self, workspace: Workspace, owns_itself: bool = False) -> None:
        self.workspace = workspace
        self.redirection = Redirection(workspace.overlay())
        self.is_started = False
        self._owns_itself = owns_itself
        self._patches = Patches()
        self._has_guessed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._owns_itself:
            self._patches.close()

    def start(self) -> None:
        """Begin to guard. Called again, it forgets the changes so far, for a second run of the script."""
        if self.is_started:
            self._forget_changes()
        else:
            self._patches.callback(os.chdir, self.workspace.working_folder)
            if self.workspace.is_on:
                self._prepare_other_processes()
                if self._owns_itself and sandbox.confine(self.redirection.overlay.writable):
                    self.workspace.record("sandbox")
            self.redirect()
        if self.workspace.is_on:
            with self.redirection.suspended():
                self.redirection.overlay.for_working_in(self.workspace.temporary_folder)
            os.chdir(self.workspace.working_folder)

    def redirect(self) -> None:
        patches, workspace = self._patches, self.workspace
        self.is_started = True
        self.redirection.install(patches)
        install_native(self.redirection, patches)
        if workspace.is_on:
            patches.set(sys, "dont_write_bytecode", True)
            own_folders = [workspace.working_folder, workspace.temporary_folder, os.path.expanduser("~")]
            Commands(self.redirection, own_folders, self._launch).install(patches)
            hold_back_publishing(patches, workspace.folder, partial(workspace.record, "published"))
            # A script may choose its own cache, by setting HF_HOME before its imports.
            patches.when_imported("huggingface_hub.constants", partial(self._note_cache, "HF_HUB_CACHE"))
            patches.when_imported("datasets.config", partial(self._note_cache, "HF_DATASETS_CACHE"))
        patches.follow_aliases()

    def holds_back(self, path: Any) -> bool:
        """Whether a file that is written there will be gone when the script ends."""
        with self.redirection.suspended():
            return not self.redirection.overlay.is_writable(self.redirection.overlay.locate(os.fsdecode(path)).seen)

    def substitute(self, path: str, content: bytes) -> None:
        """Make a file that only the script will see, even in a cache."""
        with self.redirection.suspended():
            actual = self.redirection.overlay.for_substitute(path)
        self.workspace.record("substitute", actual)
        with self.redirection.suspended(), open(actual, "wb") as file:
            file.write(content)

    def note_guess(self) -> None:
        """The script now holds values that are not real, so nothing more that it computes may stay in a cache."""
        if not self._has_guessed:
            self._has_guessed = True
            self.workspace.mark_first_guess()
            with suppress(ValueError):
                self.redirection.overlay.writable.remove(caches.datasets_cache())

    def _forget_changes(self) -> None:
        """Temporary files stay, since libraries that remain loaded still use theirs."""
        overlay = self.redirection.overlay
        with self.redirection.suspended():
            changes = changes_in(overlay)
            if all(map(self.workspace.is_temporary, changes)):
                return
            old_tree = os.path.join(self.workspace.folder, uuid.uuid4().hex)
            os.chdir(self.workspace.working_folder)
            os.rename(overlay.tree, old_tree)
            for change in filter(self.workspace.is_temporary, changes):
                os.rename(old_tree + change.actual.removeprefix(overlay.tree), overlay.for_entry(change.path))

    def _prepare_other_processes(self) -> None:
        patches, workspace = self._patches, self.workspace
        startup = Path(workspace.folder, f"startup-{os.getpid()}")
        startup.mkdir()
        package_parent = str(Path(__file__).parents[3])
        text = _SITECUSTOMIZE.format(package_parent=package_parent, workspace=json.dumps(asdict(workspace)))
        (startup / "sitecustomize.py").write_text(text, "utf-8")
        patches.set_variable("PYTHONPATH", os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")])))
        patches.set_variable("TORCHINDUCTOR_CACHE_DIR", caches.inductor_cache())

        # Native code makes its temporary files in a mirror too. It goes by a short name, as sockets' paths have to.
        short_name = os.path.join(workspace.folder, "tmp")
        with suppress(FileExistsError):
            os.symlink(self.redirection.overlay.for_working_in(workspace.temporary_folder), short_name)
        patches.set_variable("TMPDIR", short_name)
        if self._owns_itself:
            patches.set(tempfile, "tempdir", short_name)
            return
        # This process goes on afterwards, and its libraries with the temporary files that they have made.
        for name in ("mkdtemp", "_mkstemp_inner"):
            patches.wrap(tempfile, name, self._make_temporary)

    def _make_temporary(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        folder = args[0] if original.__name__ == "_mkstemp_inner" else kwargs.get("dir", (*args, None, None, None)[2])
        if folder is not None and os.path.realpath(folder) != self.workspace.temporary_folder:
            return original(*args, **kwargs)
        with self.redirection.suspended():
            made = original(*args, **kwargs)
        self.redirection.overlay.writable.append(os.path.realpath(made[1] if isinstance(made, tuple) else made))
        return made

    def _launch(self, command: str, start: Callable[[], Any]) -> Any:
        """Start a command. A process that cannot be confined itself can still confine its commands."""
        if not self._owns_itself and sandbox.can_confine_thread():
            return sandbox.call_confined(self.redirection.overlay.writable, start, self.redirection.suspended)
        program = command if os.path.exists(command) else re.split(r"[\s;|&]", command.strip())[0]
        name = os.path.basename(program)
        if name not in _QUERIES and not name.startswith("python"):
            self.workspace.record("command", name)
        return start()

    def _note_cache(self, setting: str, module: Any) -> None:
        if hasattr(module, setting):
            self.workspace.record("cache", os.path.realpath(getattr(module, setting)))


def join_guard(workspace: str) -> None:
    """Guard an interpreter that a guarded script has started. It has inherited the sandbox."""
    Guard(Workspace(**json.loads(workspace)), owns_itself=True).redirect()
