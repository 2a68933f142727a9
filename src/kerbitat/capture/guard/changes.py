"""How the overlay differs from the real files, once the script has ended."""

import os
import shutil
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from kerbitat.capture.guard import mirrors
from kerbitat.capture.guard.overlay import Overlay, is_inside


class Change(NamedTuple):
    kind: Literal["new", "changed", "removed"]
    path: str  # as the script saw it. For a new or removed folder, the folder alone is listed.
    actual: str


def changes_in(overlay: Overlay) -> list[Change]:
    if not os.path.isdir(overlay.tree):
        return []
    return sorted(_changes_below(overlay, overlay.tree), key=lambda change: change.path)


def _changes_below(overlay: Overlay, folder: str) -> Iterator[Change]:
    _, listed = mirrors.source_and_listed(folder)
    present = set(os.listdir(folder)) - {mirrors.MARKER}
    for name in listed | present:
        actual = os.path.join(folder, name)
        path = overlay.seen_as(actual)
        if name not in present:
            if os.path.lexists(path):
                yield Change("removed", path, actual)
        elif mirrors.stand_in_target(actual) == path:
            continue
        elif not os.path.lexists(path):
            yield Change("new", path, actual)
        elif os.path.isdir(actual) and not os.path.islink(actual) and os.path.isdir(path):
            if mirrors.source_and_listed(actual)[0] != path and os.listdir(path):
                yield Change("changed", path, actual)  # removed, and made anew
            else:
                yield from _changes_below(overlay, actual)
        elif _version(actual) != _version(path):
            yield Change("changed", path, actual)


def _version(path: str) -> tuple[int, int]:
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns


def keep_new_files(change: Change, roots: Sequence[str], before_ns: int) -> bool:
    """Make real what the change adds under `roots` and last wrote before that time. True if that is all of it."""
    if change.kind != "new" or mirrors.stand_in_target(change.actual) is not None:
        return False
    is_wanted = any(is_inside(change.path, root) for root in roots)
    if os.path.isdir(change.actual) and not os.path.islink(change.actual):
        if not is_wanted and not any(is_inside(root, change.path) for root in roots):
            return False
        names = [name for name in os.listdir(change.actual) if name != mirrors.MARKER]
        inner = (Change("new", os.path.join(change.path, name), os.path.join(change.actual, name)) for name in names)
        kept = [keep_new_files(one, roots, before_ns) for one in inner]
        return all(kept) if kept else is_wanted and _make_real(change, before_ns)
    return is_wanted and _make_real(change, before_ns)


def _make_real(change: Change, before_ns: int) -> bool:
    if os.lstat(change.actual).st_mtime_ns >= before_ns:
        return False
    draft = f"{change.path}.{os.getpid()}.tmp"
    try:
        os.makedirs(os.path.dirname(change.path), exist_ok=True)
        shutil.move(change.actual, draft)
        os.rename(draft, change.path)
    except OSError:  # The script could not have written there either.
        return False
    return True
