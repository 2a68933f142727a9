"""The saved form of a Profile: gzipped JSON with a version. See docs/profile-format.md."""

import gzip
import re

import msgspec
from msgspec.structs import replace

from kerbitat.errors import InputError
from kerbitat.record.checks import first_fault
from kerbitat.record.profile import Profile

FORMAT = "kerbitat-profile"
VERSION = 2  # Version 1 lacks what a whole script and its loaders add, and is read as it is.
MAX_BYTES = 2 << 30  # unpacked; the profile of a trace of about 20 GB
_LARGE_BYTES = 4 << 20
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class _Label(msgspec.Struct):
    format: str
    version: int


class _Stored(_Label):
    """Kernel names run to thousands of characters, so each is stored once."""

    kernel_names: list[str]
    name_of_kernel: list[int]
    profile: Profile


def is_profile(head: bytes) -> bool:
    return re.search(rb'"format"\s*:\s*"%s"' % FORMAT.encode(), head) is not None


def encode(profile: Profile) -> bytes:
    names: dict[str, int] = {}
    name_of_kernel = [names.setdefault(kernel.name, len(names)) for kernel in profile.kernels]
    nameless = replace(profile, kernels=[replace(kernel, name="") for kernel in profile.kernels])
    # These can hold a file's name, which need not be valid UTF-8.
    nameless.name, *nameless.warnings = (t.encode(errors="replace").decode() for t in (profile.name, *profile.warnings))
    text = msgspec.json.encode(_Stored(FORMAT, VERSION, list(names), name_of_kernel, nameless))
    # The fastest level also cannot pack a long, repetitive profile so tightly that loading takes it for a gzip bomb.
    return gzip.compress(text, 1 if len(text) > _LARGE_BYTES else 9, mtime=0)


def decode(text: bytes, path: str) -> Profile:
    try:
        version = msgspec.json.decode(text, type=_Label).version
        if version > VERSION:
            raise InputError(
                f"{path} is in version {version} of the profile format, and this kerbitat reads up to version "
                f"{VERSION}. Upgrade kerbitat."
            )
        stored = msgspec.json.decode(text, type=_Stored)
    except _UNDECODABLE as error:
        raise _damaged(path, str(error)) from error
    profile, names, indices = stored.profile, stored.kernel_names, stored.name_of_kernel
    if len(indices) != len(profile.kernels) or not all(0 <= index < len(names) for index in indices):
        raise _damaged(path, "the kernels and their names do not match")
    for kernel, index in zip(profile.kernels, indices, strict=True):
        kernel.name = names[index]
    if fault := first_fault(profile):
        raise _damaged(path, fault)
    return profile


def _damaged(path: str, fault: str) -> InputError:
    return InputError(f"{path} is a damaged profile: {fault}. Copy or record it again.")
