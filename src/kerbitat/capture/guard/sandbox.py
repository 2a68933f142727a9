"""Has the operating system refuse writes outside some folders, by a process and all that it starts. It needs no root.

On Linux that is Landlock (https://docs.kernel.org/userspace-api/landlock.html), and on macOS the App Sandbox's
`sandbox_init`. Neither can be lifted again, so this is only for a process that ends with its script.
"""

import ctypes
import json
import os
import struct
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The numbers of these system calls are the same on x86-64 and Arm.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_QUERY_VERSION = 1
_PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38

_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
_REFER = 1 << 13  # to move a file to another folder; from version 2
_TRUNCATE = 1 << 14  # from version 3
# Version 1 forbids every move between folders, which caches and the overlay depend on.
_OLDEST_VERSION = 2

_DEVICES = ("/dev", "/proc")  # GPUs, shared memory, terminals, and threads' names
_STANDARD_STREAMS = ("/proc/self/fd/1", "/proc/self/fd/2")  # for a script that opens /dev/stdout while it is a file


def confine(writable: Sequence[str]) -> bool:
    """From now on, only these paths can be changed. False if this system has no way to see to that."""
    if sys.platform == "linux":
        return _landlock([*writable, *_DEVICES, *filter(os.path.isfile, _STANDARD_STREAMS)])
    if sys.platform == "darwin":
        return _seatbelt([*writable, "/dev"])
    return False


def can_confine_thread() -> bool:
    return sys.platform == "linux" and _landlock_version() >= _OLDEST_VERSION


def call_confined(writable: Sequence[str], function: Callable[[], Any], on_real_files: Callable[[], Any]) -> Any:
    """Call `function` in a thread that is confined and then ends. Landlock binds a thread, and what that starts."""

    def confined() -> Any:
        with on_real_files():
            confine(writable)
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(confined).result()


def _system_call(*arguments: int | bytes | None) -> int:
    return int(ctypes.CDLL(None).syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def _landlock_version() -> int:
    return _system_call(_CREATE_RULESET, None, 0, _QUERY_VERSION)


def _landlock(writable: Sequence[str]) -> bool:
    version = _landlock_version()
    if version < _OLDEST_VERSION:
        return False
    file_rights = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    folder_rights = file_rights | _REMOVE_AND_MAKE | _REFER
    attributes = struct.pack("=Q", folder_rights)
    ruleset = _system_call(_CREATE_RULESET, attributes, len(attributes), 0)
    if ruleset < 0:
        return False
    try:
        for path in filter(os.path.exists, writable):
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", folder_rights if os.path.isdir(path) else file_rights, descriptor)
            _system_call(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
            os.close(descriptor)
        ctypes.CDLL(None).prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        return _system_call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)


def _seatbelt(writable: Sequence[str]) -> bool:
    allowed = " ".join(f"(subpath {json.dumps(path, ensure_ascii=False)})" for path in writable)
    rules = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
    initialize = getattr(ctypes.CDLL(None), "sandbox_init", None)
    if initialize is None:
        return False
    return bool(initialize(os.fsencode(rules), ctypes.c_uint64(0), ctypes.byref(ctypes.c_char_p())) == 0)
