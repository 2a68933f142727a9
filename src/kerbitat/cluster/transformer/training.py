"""A job's [training] table: the batch, and the choices that decide which kernels a layer runs."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from kerbitat.cluster.common import keys
from kerbitat.cluster.common.keys import Size
from kerbitat.cluster.transformer.description import Model
from kerbitat.errors import InputError
from kerbitat.precision import BF16, FP16, PRECISIONS, Precision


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

    @property
    def linear_precision(self) -> Precision:
        """That of the blocks' linear layers."""
        return PRECISIONS[self.precision]

    @property
    def half(self) -> Precision:
        """The precision of activations, and of all that FP8 leaves alone."""
        return FP16 if self.precision == FP16.name else BF16


def read_training(given: Any, model: Model) -> Training:
    training = keys.read(Training, "training", given)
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
