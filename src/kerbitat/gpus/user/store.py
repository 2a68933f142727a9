"""The file of an added GPU, and the folder that holds those files."""

import hashlib
import os
from pathlib import Path

import msgspec

from kerbitat.errors import InputError
from kerbitat.gpus import names
from kerbitat.gpus.reading import read_text
from kerbitat.gpus.spec import Gpu
from kerbitat.gpus.user.platform import guess_platform
from kerbitat.gpus.user.validation import check
from kerbitat.notices import Notice, NoticeKind, Weight

FORMAT = "kerbitat-gpu"
VERSION = 2  # Version 1 has no board and no link.
_NO_SWEEP = b"null"

_LEFT_OUT = NoticeKind("added_gpu_unreadable", Weight.MAJOR, "An added GPU is left out. {error}")


class GpuFile(msgspec.Struct, kw_only=True):
    """What `kerbitat calibrate` writes and `kerbitat gpus add` keeps. `sweep` is read by the cost model."""

    format: str = FORMAT
    version: int = VERSION
    gpu: Gpu
    sweep: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(_NO_SWEEP))

    @property
    def has_sweep(self) -> bool:
        return bytes(self.sweep) != _NO_SWEEP


class _Header(msgspec.Struct):
    format: str = ""
    version: int = 0


def encode(file: GpuFile) -> bytes:
    return msgspec.json.encode(file) + b"\n"


def decode(text: str, path: object) -> GpuFile:
    try:
        header = msgspec.json.decode(text, type=_Header)
        if header.format != FORMAT:
            raise InputError(f"{path} does not describe a GPU. Give a spec sheet, or a file from `kerbitat calibrate`.")
        if not 1 <= header.version <= VERSION:
            raise InputError(
                f"{path} has version {header.version}, and this kerbitat reads up to {VERSION}. Upgrade it."
            )
        file = msgspec.json.decode(text, type=GpuFile)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}. Copy it again, or run `kerbitat calibrate` again.") from error
    check(file.gpu, path)
    return _from_version_1(file) if header.version == 1 else file


def _from_version_1(file: GpuFile) -> GpuFile:
    platform = guess_platform(file.gpu.name, file.gpu.compute_capability, file.gpu.nvlink_gb_s)
    return GpuFile(gpu=msgspec.structs.replace(file.gpu, **platform), sweep=file.sweep)


def home() -> str:
    """The folder of the user's own data."""
    if chosen := os.environ.get("KERBITAT_HOME"):
        return os.path.expanduser(chosen)
    data = os.environ.get("XDG_DATA_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.local/share")
    return os.path.join(data, "kerbitat")


def folder() -> str:
    return os.path.join(home(), "gpus")


def path_of(name: str) -> Path:
    """Where the added GPU of this name is kept. Any name gives a plain file name."""
    key = names.key(name)
    plain = key.isascii() and len(key) <= 60
    return Path(folder(), f"{key if plain else hashlib.sha256(key.encode()).hexdigest()[:16]}.json")


def read(path: Path) -> GpuFile:
    return decode(read_text(path, "the file of an added GPU"), path)


def read_all(directory: str) -> tuple[list[Gpu], list[Notice]]:
    """The added GPUs, and a notice for each file that cannot be read: one must not stop every command."""
    gpus, problems = [], []
    for path in sorted(Path(directory).glob("*.json")):
        try:
            gpus.append(read(path).gpu)
        except InputError as error:
            problems.append(_LEFT_OUT(error=str(error)))
    return gpus, problems
