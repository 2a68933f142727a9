"""Profiles condensed to what fitting needs: each distinct call once, with the kernels of its median run."""

import lzma
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from kerbitat.files import write_atomically
from kerbitat.record import Call, Kernel, Profile, Settings

_NO_INDEX = -1


class Sample(Struct, array_like=True):
    call: Call
    runs: int
    kernels: list[Kernel]  # their starts count from the first one's, and are 0 unless they use several streams


class Recording(Struct):
    name: str
    gpu: str
    settings: Settings
    samples: list[Sample]
    sms: int = 0  # to which a green context confined it; 0: the whole GPU


def condense(profile: Profile, name: str) -> Recording:
    kernels_by_op: dict[int, list[Kernel]] = defaultdict(list)
    for kernel in profile.kernels:
        if kernel.op >= 0:
            kernels_by_op[kernel.op].append(kernel)

    runs_by_call: dict[Call, list[list[Kernel]]] = defaultdict(list)
    for op, kernels in kernels_by_op.items():
        call = profile.calls[profile.ops[op].call]
        runs_by_call[call].append(kernels)

    samples = []
    for call, runs in runs_by_call.items():
        by_duration = sorted(runs, key=summed_us)
        median_run = by_duration[(len(runs) - 1) // 2]
        samples.append(Sample(call, len(runs), _stripped(median_run)))
    return Recording(name, profile.gpu, profile.settings, samples)


def summed_us(kernels: Iterable[Kernel]) -> float:
    """Time in which kernels overlap counts once for each."""
    return sum(kernel.duration_us for kernel in kernels)


def _stripped(kernels: list[Kernel]) -> list[Kernel]:
    """Without their links into the profile, and rounded so that they compress well."""
    can_overlap = len({kernel.stream for kernel in kernels}) > 1
    stripped = []
    for kernel in kernels:
        start_us = round(kernel.start_us - kernels[0].start_us, 1) if can_overlap else 0.0
        duration_us = float(f"{kernel.duration_us:.3g}")
        stripped.append(
            structs.replace(kernel, start_us=start_us, duration_us=duration_us, launch=_NO_INDEX, op=_NO_INDEX)
        )
    return stripped


def write_recordings(path: Path, recordings: list[Recording]) -> None:
    write_atomically(path, lzma.compress(msgspec.json.encode(recordings), preset=6 | lzma.PRESET_EXTREME))


def read_recordings(path: Path) -> list[Recording]:
    return msgspec.json.decode(lzma.decompress(path.read_bytes()), type=list[Recording])
