"""Triton's interpreter, which runs a kernel on the CPU: good for checking its result, and useless for timing it."""

import os
import sys

from kerbitat.notices import Notice, NoticeKind, Weight

_INTERPRETED = NoticeKind(
    "triton_interpreted",
    Weight.MAJOR,
    "TRITON_INTERPRET is set, so Triton kernels run in Python. Their times say nothing about a GPU.",
)


def notices() -> list[Notice]:
    if "triton" not in sys.modules or os.environ.get("TRITON_INTERPRET", "").lower() not in ("1", "true", "on"):
        return []
    return [_INTERPRETED()]


def advice(error: BaseException) -> str:
    """A sentence to follow the error, if it is Triton's for a machine with no GPU."""
    if isinstance(error, RuntimeError) and str(error).startswith("0 active drivers"):
        return " Triton finds no GPU. To check the kernel's result on the CPU, set TRITON_INTERPRET=1."
    return ""
