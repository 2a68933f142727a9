"""A small folder of a user's, and things that a script might do to it."""

import os
import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

NAMES = ("a.txt", "b.txt", "link", "out", "out/ckpt", "out/old", "out/old/x", "new", "new/y", "out/../b.txt")


def fill(folder):
    (folder / "out" / "old").mkdir(parents=True)
    for name in ("a.txt", "b.txt", "out/ckpt", "out/old/x"):
        (folder / name).write_text(f"the real {name}")
    (folder / "link").symlink_to("out/ckpt")
    return folder


def contents(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            path = Path(parent, name)
            content = os.readlink(path) if path.is_symlink() else None if path.is_dir() else path.read_bytes()
            found[os.path.relpath(path, folder)] = content
    return found


def snapshot(folder):
    """With what shows even a change that was undone."""
    statuses = {name: os.lstat(Path(folder, name)) for name in [".", *contents(folder)]}
    return contents(folder), {name: (s.st_mode, s.st_mtime_ns, s.st_ino) for name, s in statuses.items()}


def _write(mode):
    def write(path, _):
        with open(path, mode) as file:
            file.write(f"written with {mode}")

    return write


def _write_by_descriptor(path, _):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(descriptor, b"by descriptor")
    os.close(descriptor)


def _replace_atomically(path, _):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path) or ".", delete=False) as draft:
        draft.write("replaced")
    try:
        os.replace(draft.name, path)
    except OSError:
        os.unlink(draft.name)
        raise


def _count_rows(*_):
    with closing(sqlite3.connect("runs.db")) as database, database:
        database.execute("create table if not exists runs (loss)")
        database.execute("insert into runs values (1)")
        return database.execute("select count(*) from runs").fetchone()


def _copy_tree(source, target):
    if not os.path.realpath(target).startswith(os.path.realpath(source)):
        shutil.copytree(source, target, symlinks=True)


OPERATIONS = {
    **{f"open {mode}": _write(mode) for mode in ("w", "a", "x", "r+")},
    "os.open": _write_by_descriptor,
    "atomic": _replace_atomically,
    "sqlite": _count_rows,
    "read": lambda path, _: Path(path).read_text(),
    "list": lambda path, _: sorted(os.listdir(path)),
    "glob": lambda path, _: sorted(found.name for found in Path(path).rglob("*")),
    "kind": lambda path, _: (os.path.exists(path), os.path.isdir(path), os.path.islink(path)),
    "truncate": lambda path, _: os.truncate(path, 3),
    "touch": lambda path, _: Path(path).touch(),
    "chmod": lambda path, _: os.chmod(path, 0o750),
    "remove": lambda path, _: os.remove(path),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": lambda source, target: os.rename(source, target),
    "symlink": lambda path, _: os.symlink("a.txt", path),
    "copy": lambda source, target: bool(shutil.copy2(source, target)),
    "copytree": _copy_tree,
}


def random_operations(seed, count):
    chance = random.Random(seed)
    return [
        (chance.choice(sorted(OPERATIONS)), chance.choice(NAMES), chance.choice(NAMES), chance.random() < 0.5)
        for _ in range(count)
    ]


def perform(operations):
    """What a script in the working folder would see of them."""
    seen = []
    for name, first, second, is_absolute in operations:
        paths = [os.path.join(os.getcwd(), path) if is_absolute else path for path in (first, second)]
        try:
            result = OPERATIONS[name](*paths)
        except OSError:
            result = "failed"
        seen.append((name, first, second, result))
    return seen, contents(".")
