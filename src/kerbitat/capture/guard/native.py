"""Libraries that open files in native code, where Python's redirection does not reach. Each is given the actual path.

A library that is not listed still works with relative paths, since the working folder is a mirror. The sandbox refuses
whatever would reach a real file.
"""

import os
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from kerbitat.capture.guard.overlay import MAX_COPIED_BYTES
from kerbitat.capture.guard.redirection import Access, Redirection, is_path
from kerbitat.capture.patches import Patches

_READ, _CHANGE, _OVERWRITE = Access.READ, Access.CHANGE, Access.OVERWRITE
_MAX_COPIED_MAP_BYTES = 256 << 20  # A larger file that numpy maps for change is mapped copy-on-write instead.


class _Opener(NamedTuple):
    """A function that takes a path. Without an `access`, the argument after the path is a mode such as "r" or "w"."""

    name: str
    path_position: int
    path_keyword: str
    access: Access | None = None


_OPENERS = {
    "torch": (
        _Opener("serialization._open_zipfile_writer", 0, "name_or_buffer", _OVERWRITE),
        _Opener("UntypedStorage.from_file", 0, "filename", _READ),
        _Opener("jit.RecursiveScriptModule.save", 1, "f", _OVERWRITE),
        _Opener("jit.save", 1, "f", _OVERWRITE),
        _Opener("jit.load", 0, "f", _READ),
        _Opener("autograd.profiler.profile.export_chrome_trace", 1, "path", _OVERWRITE),
    ),
    "safetensors": (_Opener("serialize_file", 1, "filename", _OVERWRITE), _Opener("safe_open", 0, "filename", _READ)),
    "tokenizers": (_Opener("Tokenizer.save", 1, "path", _OVERWRITE), _Opener("Tokenizer.from_file", 0, "path", _READ)),
    "cv2": (_Opener("imwrite", 0, "filename", _OVERWRITE), _Opener("imread", 0, "filename", _READ)),
    "h5py": (_Opener("File.__init__", 1, "name"),),
    "pyarrow": (_Opener("memory_map", 0, "path"), _Opener("OSFile", 0, "path")),
    "pyarrow.parquet": (
        _Opener("ParquetWriter.__init__", 1, "where", _OVERWRITE),
        _Opener("ParquetFile.__init__", 1, "source", _READ),
        _Opener("read_table", 0, "source", _READ),
    ),
}


def install_native(redirection: Redirection, patches: Patches) -> None:
    def install(openers: tuple[_Opener, ...], module: Any) -> None:
        for opener in openers:
            *owner_names, name = opener.name.split(".")
            owner = reduce(lambda held, part: getattr(held, part, None), owner_names, module)
            patches.wrap(owner, name, partial(_open, redirection, opener))

    def wrap(name: str, wrapper: Callable[..., Any], module: Any) -> None:
        patches.wrap(module, name, partial(wrapper, redirection))

    for module_name, openers in _OPENERS.items():
        patches.when_imported(module_name, partial(install, openers))
    for module_name in ("sqlite3", "sqlite3.dbapi2"):
        patches.when_imported(module_name, partial(wrap, "connect", _connect))
    patches.when_imported("numpy", lambda numpy: wrap("__new__", _map, numpy.memmap))


def _open(redirection: Redirection, opener: _Opener, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    position = opener.path_position
    mode = args[position + 1] if len(args) > position + 1 else kwargs.get("mode", "r")
    access = opener.access or _access_of(str(mode))

    def redirected(path: Any) -> Any:
        return path if "://" in str(path) else redirection.actual(path, access)

    if len(args) > position:
        args = (*args[:position], redirected(args[position]), *args[position + 1 :])
    elif opener.path_keyword in kwargs:
        kwargs[opener.path_keyword] = redirected(kwargs[opener.path_keyword])
    return original(*args, **kwargs)


def _access_of(mode: str) -> Access:
    if mode in ("r", "rb"):
        return _READ
    return _OVERWRITE if mode in ("w", "wb") else _CHANGE


def _connect(redirection: Redirection, original: Any, /, database: Any, *args: Any, **kwargs: Any) -> Any:
    """`sqlite3.connect`, which takes a path or a `file:` URI."""
    name = os.fsdecode(database) if is_path(database) else ""
    uri = urlsplit(name) if kwargs.get("uri") and name.startswith("file:") else None
    path = unquote(uri.path) if uri else name
    mode = parse_qs(uri.query).get("mode", [""])[0] if uri else ""
    if path in ("", ":memory:") or mode == "memory":
        return original(database, *args, **kwargs)
    is_huge = os.path.isfile(path) and os.path.getsize(path) > MAX_COPIED_BYTES
    if is_huge:  # Most who connect only read.
        read_only = f"file:{quote(redirection.actual(path, _READ))}?mode=ro"
        return original(read_only, *args, **kwargs | {"uri": True})
    for journal in (f"{path}-wal", f"{path}-shm", f"{path}-journal"):  # These can hold the latest changes.
        if os.path.exists(journal):
            redirection.actual(journal, _CHANGE)
    actual = redirection.actual(path, _CHANGE)
    return original(f"file:{quote(actual)}?{uri.query}" if uri else actual, *args, **kwargs)


def _map(redirection: Redirection, original: Any, /, cls: type, filename: Any, *args: Any, **kwargs: Any) -> Any:
    """`numpy.memmap` opens for change unless told otherwise, and is how people read their largest files."""
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r+")
    if mode in ("r+", "readwrite") and is_path(filename):
        with redirection.suspended():
            location = redirection.overlay.locate(os.fsdecode(filename))
        is_guarded = not location.is_private and not redirection.overlay.is_writable(location.seen)
        if is_guarded and os.path.getsize(filename) > _MAX_COPIED_MAP_BYTES:
            args, kwargs = ((args[0], "c", *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"mode": "c"})
    return original(cls, filename, *args, **kwargs)
