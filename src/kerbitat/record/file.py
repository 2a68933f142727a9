"""Reading a saved Profile."""

import re

import msgspec

from kerbitat.errors import InputError
from kerbitat.record.checks import first_fault
from kerbitat.record.encoding import FORMAT, VERSION, Label, Stored
from kerbitat.record.profile import Profile

MAX_BYTES = 2 << 30  # unpacked; the profile of a trace of about 20 GB
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def is_profile(head: bytes) -> bool:
    return re.search(rb'"format"\s*:\s*"%s"' % FORMAT.encode(), head) is not None


def decode(text: bytes, path: str) -> Profile:
    try:
        version = msgspec.json.decode(text, type=Label).version
        if version > VERSION:
            raise InputError(
                f"{path} is in version {version} of the profile format, and this kerbitat reads up to version "
                f"{VERSION}. Upgrade kerbitat."
            )
        stored = msgspec.json.decode(text, type=Stored[Profile])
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
