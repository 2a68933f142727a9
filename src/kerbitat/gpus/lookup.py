"""The catalogue, and finding a GPU in it by name."""

import os
from functools import cache, cached_property, lru_cache

from kerbitat.errors import UnknownGpuError
from kerbitat.gpus import names, slices
from kerbitat.gpus.built_in import shipped
from kerbitat.gpus.spec import Gpu
from kerbitat.gpus.user import store
from kerbitat.notices import Notice


class _Known:
    """The shipped GPUs with the added ones. One that is added under a shipped one's name takes its place."""

    def __init__(self, added: list[Gpu], problems: list[Notice]) -> None:
        self.added, self.problems = added, problems
        self.by_name = {gpu.name: gpu for gpu in (*shipped(), *added)}

    @cached_property
    def by_key(self) -> dict[str, Gpu]:
        return names.index(list(self.by_name.values()))


@lru_cache(maxsize=4)
def _read(folder: str, changed_ns: int) -> _Known:
    return _Known(*store.read_all(folder))


def _known() -> _Known:
    folder = store.folder()
    try:
        return _read(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return _without_added()


@cache
def _without_added() -> _Known:
    return _Known([], [])


def forget() -> None:
    """Read the added GPUs afresh: two changes can fall within one tick of the folder's clock."""
    _read.cache_clear()


def catalogue() -> list[Gpu]:
    """Every known GPU: those that ship, then those that the user has added."""
    return list(_known().by_name.values())


def current() -> list[Gpu]:
    """The GPUs that people rent or buy today, and those that the user has added."""
    return [gpu for gpu in catalogue() if gpu.current]


def added() -> list[Gpu]:
    return list(_known().added)


def problems() -> list[Notice]:
    """A notice for each file of an added GPU that cannot be read."""
    return list(_known().problems)


def lookup(name: str) -> Gpu | None:
    """The GPU or MIG slice of that name, if there is one."""
    known = _known()
    if gpu := known.by_name.get(name) or known.by_key.get(names.key(name)):
        return gpu
    parts = slices.split_name(name)
    whole = known.by_key.get(names.key(parts[0])) if parts else None
    part = slices.slice_of(whole, *parts[1:]) if whole and parts else None
    return known.by_name.get(part.name, part) if part else None  # the user may have calibrated it


def find(name: str | Gpu) -> Gpu:
    """The GPU with this driver's name or short name, in any case and spacing."""
    if isinstance(name, Gpu):
        return name
    if not isinstance(name, str):
        raise UnknownGpuError(f"A GPU is named by text, such as 'H100', not by {name!r}.")
    if gpu := lookup(name):
        return gpu
    near = names.near_matches(name, catalogue())
    hint = f" Near matches: {', '.join(near)}." if near else ""
    raise UnknownGpuError(
        f"No GPU is called {name[:100]!r}.{hint} `kerbitat gpus` lists them all, and `kerbitat gpus add FILE` adds "
        "one from its spec sheet or from the file that `kerbitat calibrate` writes."
        + "".join(f" {p}" for p in problems())
    )
