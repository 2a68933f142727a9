"""Transformers swaps layers for compiled kernels, from the hub or a package, that cannot run without a GPU."""

import logging
import os
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from kerbitat.capture.dry.tape import Tape
from kerbitat.capture.patches import Patches
from kerbitat.notices import NoticeKind, Weight

_SWITCH = "USE_HUB_KERNELS"
_SIGNS_OF_A_REFERENCE_PATH = ("fast path is not available", "falling back to its reference")

LEFT_OUT = NoticeKind(
    "hub_kernels_left_out",
    Weight.MINOR,
    "With the kernels package installed, transformers may fuse some layers with kernels from the hub. The dry run uses "
    "PyTorch's own ops, which can be slower and need more memory.",
)
_REFERENCE_PATH = NoticeKind(
    "reference_path",
    Weight.MAJOR,
    "Some layers are priced on transformers' slow reference path. With their own kernels installed (mamba-ssm, "
    "causal-conv1d or flash-linear-attention) they are much faster, and need less memory.",
)


def turn_hub_kernels_off(patches: Patches) -> bool:
    """Returns whether they would have been on."""
    were_on = os.environ.get(_SWITCH, "YES").upper() in ("1", "ON", "TRUE", "YES")
    patches.set_variable(_SWITCH, "NO")
    return were_on


def note_reference_paths(tape: Tape, patches: Patches) -> None:
    """Transformers logs this only once in a process, and not at all when it has been told to be quiet."""

    def warning_once(original: Any, logger: logging.Logger, message: object, *args: Any, **kwargs: Any) -> None:
        if any(sign in str(message) for sign in _SIGNS_OF_A_REFERENCE_PATH):
            tape.warn(_REFERENCE_PATH())
        original(logger, message, *args, **kwargs)

    def install(_: object) -> None:
        patches.wrap(logging.Logger, "warning_once", warning_once)

    patches.when_imported("transformers.utils.logging", install)


def takes_hub_kernels(modules: Iterable[nn.Module]) -> bool:
    """`from_pretrained` applies them unasked. A model with no name did not come from there."""
    if (modeling := sys.modules.get("transformers.modeling_utils")) is None:
        return False
    pretrained = any(isinstance(module, modeling.PreTrainedModel) and module.name_or_path for module in modules)
    return pretrained and sys.modules["transformers.utils"].is_kernels_available()
