"""What the engines' commands have in common."""

import os
import shlex
from collections.abc import Iterator, Mapping

from kerbitat.common.integers import ceil_div, round_up
from kerbitat.precision import BF16, FP8, FP16
from kerbitat.serving.deployment import Deployment
from kerbitat.serving.job import Job

Flags = dict[str, str | int | float | bool | None]  # True is a switch. False and None are left out.

# Nearly every model's own limit is a multiple of this, so rounding up to one does not cross it.
_CONTEXT_STEP = 1024
_KV_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")  # of a quantization_config


def command_of(program: str, job: Job, flags: Flags) -> list[str]:
    name = os.path.expanduser(job.model_name)  # A shell leaves a quoted ~ as it is.
    if name.startswith("-"):  # No hub id does, so it is a folder.
        name = f"./{name}"
    command = [f"{program} {shlex.quote(name)}"]
    for flag, value in flags.items():
        if value is True:
            command.append(flag)
        elif value is not None and value is not False:
            command.append(f"{flag} {shlex.quote(str(value))}")
    return command


def above_one(degree: int) -> int | None:
    return degree if degree > 1 else None


def node_count(deployment: Deployment) -> int:
    """Of one replica."""
    return ceil_div(deployment.layout.gpus_per_replica, deployment.cluster.fabric.gpus_per_node)


def longest_prompt(deployment: Deployment) -> int:
    return int(deployment.job.lengths.inputs.max())


def context_limit(deployment: Deployment, at_least: int = 0) -> int:
    """The longest request, rounded up if the KV cache has room. An engine's default, the model's limit, may not fit."""
    needed = max(deployment.job.lengths.longest, at_least)
    rounded = round_up(needed, _CONTEXT_STEP)
    room = deployment.longest_context
    return rounded if room is None or rounded <= room else needed


def is_fp16(deployment: Deployment) -> bool:
    return deployment.formats.half == FP16


def needs_fp8_conversion(deployment: Deployment) -> bool:
    """The checkpoint is in 16 bits, and the estimate is for FP8."""
    return deployment.formats.weights == FP8.name and not deployment.model.quantisation


def checkpoint_notes(deployment: Deployment, *, converts_to_fp8: bool) -> Iterator[str]:
    """The engines take the formats from a quantised checkpoint, with no flag."""
    weights = deployment.formats.weights
    stored = deployment.model.quantisation
    is_converted = converts_to_fp8 and needs_fp8_conversion(deployment)
    if stored and deployment.job.serving.weights:
        yield f"The model's config is already quantized. Unless that is to {weights}, name a checkpoint that is."
    elif not stored and not is_converted and weights not in (BF16.name, FP16.name):
        yield f"Name a checkpoint that is already quantized to {weights}: the command does not convert the weights."
    if isinstance(stored, Mapping) and any(map(stored.get, _KV_CACHE_KEYS)) and not deployment.formats.has_fp8_cache:
        yield (
            "The checkpoint asks for a quantized KV cache, and the estimate is for 16 bits. "
            f'Set serving.kv_cache to "{FP8.name}".'
        )
