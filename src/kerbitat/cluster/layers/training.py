"""A job's [training] table: the batch, and the choices that decide which kernels a layer runs."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from kerbitat.common import keys
from kerbitat.common.keys import Size
from kerbitat.errors import InputError
from kerbitat.precision import BF16, FP16, PRECISIONS, Precision
from kerbitat.transformer.description import Model


class Training(Struct, frozen=True, kw_only=True):
    """`read_training` fills in the defaults that depend on other keys."""

    global_batch: Size
    sequence: Size = 0
    precision: Literal["bf16", "fp16", "fp8"] = "bf16"
    attention: Literal["flash", "unfused"] = "flash"
    kernels: Literal["fused", "eager"] | None = None  # None: by the layout
    cudnn_attention: bool | None = None  # None: with fused kernels
    fused_loss: bool = True
    dropout: bool = False
    reduce_in_fp32: bool = True
    recomputed: tuple[str, ...] = ()  # names of a block's layers
    unstored: tuple[str, ...] = ()  # likewise
    tokens: Annotated[float, Meta(ge=1, le=1e20)] | None = None  # the budget of the whole run
    cuda_graphs: Literal["none", "partial", "full"] = "none"  # partial: all but what the router's choices size
    mtp_layers: Annotated[int, Meta(ge=0, le=16)] = 0  # of multi-token prediction
    imbalance: Annotated[float, Meta(ge=1, le=1024)] = 1.0  # the busiest GPU's tokens for its experts, over the mean
    framework: Literal["megatron", "torchtitan"] | None = None  # None: by the layout

    @property
    def linear_precision(self) -> Precision:
        """That of the blocks' linear layers."""
        return PRECISIONS[self.precision]

    @property
    def half(self) -> Precision:
        """The precision of activations, and of all that FP8 leaves alone."""
        return FP16 if self.precision == FP16.name else BF16


def read_training(given: Any, model: Model) -> Training:
    if isinstance(given, Mapping) and isinstance(given.get("cuda_graphs"), bool):
        given = {**given, "cuda_graphs": "full" if given["cuda_graphs"] else "none"}
    training = keys.read(Training, "training", given)
    if training.mtp_layers and model.image_size:
        raise InputError("training.mtp_layers predicts tokens, which a vision transformer lacks. Remove it.")
    # Unfused attention and fp16 come from Megatron-LM's older recipes, with their dropout and 16-bit reductions.
    defaults = {
        "dropout": training.attention == "unfused",
        "reduce_in_fp32": training.linear_precision is not FP16,
    }
    missing = {key: value for key, value in defaults.items() if given.get(key) is None}
    return structs.replace(training, sequence=_sequence(training, model), **missing)


def _sequence(training: Training, model: Model) -> int:
    if not model.image_size:
        if not training.sequence:
            raise InputError("training lacks sequence. Add the number of tokens in a sample.")
        return training.sequence
    image_tokens = model.patches + 1
    if training.sequence not in (0, image_tokens):
        raise InputError(
            f"training.sequence is {training.sequence}, but the image makes {image_tokens} tokens, its patches and one "
            "for the class. Remove sequence."
        )
    return image_tokens
