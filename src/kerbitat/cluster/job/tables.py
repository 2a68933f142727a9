"""A training job: its file, its tables, and their checks."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from kerbitat.cluster.common import keys
from kerbitat.cluster.common.keys import Size
from kerbitat.cluster.job.hardware import Cluster, read_cluster
from kerbitat.cluster.transformer.description import Model, read_model
from kerbitat.errors import InputError, LayoutError
from kerbitat.files import PathLike
from kerbitat.gpus.reading import read_text

VERSION = 1
_TABLES = ("model", "training", "cluster", "layout")
JobLike = Mapping[str, Any] | PathLike


class Training(Struct, frozen=True, kw_only=True):
    global_batch: Size
    sequence: Size = 0
    precision: Literal["bf16", "fp16", "fp8"] = "bf16"
    attention: Literal["flash", "unfused"] = "flash"
    kernels: Literal["fused", "eager"] | None = None  # None: by the layout
    cudnn_attention: bool | None = None  # None: with fused kernels
    fused_loss: bool = True
    dropout: bool = False
    reduce_in_fp32: bool = True
    recomputed: tuple[str, ...] = ()
    unstored: tuple[str, ...] = ()
    tokens: Annotated[float, Meta(ge=1, le=1e20)] | None = None

    @property
    def half(self) -> Literal["bf16", "fp16"]:
        """The precision of activations, and of all that FP8 leaves alone."""
        return "fp16" if self.precision == "fp16" else "bf16"


class Job(Struct, frozen=True):
    model: Model
    training: Training
    cluster: Cluster
    layout: dict[str, Any]  # as given; `layout.py` checks it


def tables_of(job: JobLike) -> dict[str, Any]:
    """The job's tables, from a mapping or from the path of its file."""
    tables = _read_file(job) if isinstance(job, str | os.PathLike) else job
    version = tables.get("version") if isinstance(tables, Mapping) else None
    if version is not None and (type(version) is not int or version != VERSION):
        raise InputError(
            f"This job has version {keys.shown(version)}, and this kerbitat reads version {VERSION}. "
            f"Write version = {VERSION}, or upgrade kerbitat."
        )
    tables = keys.table(tables, "The job", [*_TABLES, "version"])
    if missing := [name for name in _TABLES[:3] if name not in tables]:
        raise InputError(f"The job has no [{missing[0]}] table. It needs model, training and cluster.")
    return tables


def files_of(tables: Mapping[str, Any]) -> list[str]:
    """The other files that a job names."""
    model, cluster = tables["model"], tables["cluster"]
    logs = cluster.get("nccl_logs", []) if isinstance(cluster, Mapping) else []
    entries = [model, *(logs if isinstance(logs, list) else [logs])]
    paths = (entry.get("config", entry.get("path")) if isinstance(entry, Mapping) else entry for entry in entries)
    return [path for path in paths if isinstance(path, str) and os.path.exists(path)]


def read_job(job: JobLike) -> Job:
    tables = tables_of(job)
    model, cluster = read_model(tables["model"]), read_cluster(tables["cluster"])
    training = _read_training(tables["training"], model)
    gpu = cluster.gpu
    if training.precision != "fp16" and not getattr(gpu, f"{training.precision}_tflops"):
        instead = "bf16" if gpu.bf16_tflops else "fp16"
        raise LayoutError(f'The {gpu.name} has no native {training.precision}. Set training.precision to "{instead}".')
    return Job(model, training, cluster, tables.get("layout", {}))


def _read_training(given: Any, model: Model) -> Training:
    training = keys.read(Training, "training", given)
    sequence = model.patches + 1 if model.image_size else training.sequence
    if not sequence:
        raise InputError("training lacks sequence. Add the number of tokens in a sample.")
    if training.sequence not in (0, sequence):
        raise InputError(
            f"training.sequence is {training.sequence}, but the image makes {sequence} tokens, its patches and one "
            "for the class. Remove sequence."
        )
    # Unfused attention and fp16 come from Megatron-LM's older recipes, with their dropout and 16-bit reductions.
    defaults = {"dropout": training.attention == "unfused", "reduce_in_fp32": training.precision != "fp16"}
    return structs.replace(training, sequence=sequence, **{k: v for k, v in defaults.items() if given.get(k) is None})


def _read_file(path: PathLike) -> dict[str, Any]:
    text = read_text(path, "a job's TOML file")
    try:
        tables = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        reason = "it nests too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is not valid TOML: {reason}. {_correction(text, str(reason))}") from None
    folder = Path(path).expanduser().parent

    def beside(value: Any, key: str) -> Any:
        """Paths in a job's file start at its folder. What is not there stays, and may be a hub id."""
        if isinstance(value, dict) and isinstance(value.get(key), str):
            return value | {key: beside(value[key], key)}
        return str(folder / value) if isinstance(value, str) and os.path.exists(folder / value) else value

    if "model" in tables:
        tables["model"] = beside(tables["model"], "config")
    if isinstance(cluster := tables.get("cluster"), dict) and (logs := cluster.get("nccl_logs")):
        cluster["nccl_logs"] = [beside(log, "path") for log in (logs if isinstance(logs, list) else [logs])]
    return tables


def _correction(text: str, reason: str) -> str:
    """TOML's own message gives a line's number, but neither the line nor how values are spelt."""
    if not (place := re.search(r"at line (\d+), column \d+\)$", reason)):
        return "Correct it there."
    line = text.split("\n")[int(place[1]) - 1].strip()
    return f'Correct the line `{line[:100]}`. Values are written as 8192, 15e12, true or "text".'
