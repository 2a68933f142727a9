"""The saved form of a Profile: gzipped JSON with a version. See docs/profile-format.md, and `file` for reading it."""

import gzip
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from kerbitat.notices import Notice

FORMAT = "kerbitat-profile"
VERSION = 2  # Version 1 has fewer keys and fields, and is read as it is.
_LARGE_BYTES = 4 << 20

P = TypeVar("P")


class Label(msgspec.Struct):
    format: str
    version: int


class Stored(Label, Generic[P]):
    """Kernel names run to thousands of characters, so each is stored once."""

    kernel_names: list[str]
    name_of_kernel: list[int]
    profile: P


def encode(profile: Any) -> bytes:
    names: dict[str, int] = {}
    name_of_kernel = [names.setdefault(kernel.name, len(names)) for kernel in profile.kernels]
    stored = replace(
        profile,
        kernels=[replace(kernel, name="") for kernel in profile.kernels],
        name=_encodable(profile.name),
        warnings=list(map(_encodable, profile.warnings)),
        notices=list(map(_encodable_notice, profile.notices)),
    )
    text = msgspec.json.encode(Stored(FORMAT, VERSION, list(names), name_of_kernel, stored))
    # The fastest level also cannot pack a long, repetitive profile so tightly that loading takes it for a gzip bomb.
    return gzip.compress(text, 1 if len(text) > _LARGE_BYTES else 9, mtime=0)


def _encodable(text: str) -> str:
    """It can hold a file's name, which need not be valid UTF-8."""
    return text.encode(errors="replace").decode()


def _encodable_notice(notice: Notice) -> Notice:
    fields = {name: _encodable(value) if isinstance(value, str) else value for name, value in notice.fields.items()}
    return replace(notice, text=_encodable(notice.text), fields=fields)
