"""A job's [model] table: the shape of a transformer."""

from collections.abc import Mapping
from os import PathLike
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from kerbitat.cluster.common import keys
from kerbitat.cluster.common.integers import divisors
from kerbitat.cluster.common.keys import Degree, Size, SizeOrZero
from kerbitat.cluster.common.wording import closest, shown
from kerbitat.cluster.transformer.hf_config import model_keys
from kerbitat.errors import InputError

_FFN_PER_HIDDEN = 4  # as in GPT-2
_EXPERTS_PER_TOKEN = 2  # as in Mixtral
_KEYS_OF_EXPERTS = ("experts_per_token", "expert_ffn", "shared_ffn")


class Model(Struct, frozen=True, kw_only=True):
    """`read_model` fills in the defaults that depend on other keys."""

    layers: Annotated[int, Meta(ge=1, le=4096)]
    hidden: Degree
    heads: Annotated[int, Meta(ge=1, le=4096)]
    ffn: Size = 0  # the width of the MLP
    kv_heads: Degree = 0
    head_dim: Degree = 0
    vocab: Size = 0
    gated: bool = False  # the MLP is, as in SwiGLU
    tied: bool = False  # the logits use the embedding's table
    norm: Literal["layer", "rms"] = "layer"
    bias: bool = False
    qkv_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    rotary: bool = False
    positions: Size = 0  # rows of the table of learned positions; 0: as many as the sequence has
    experts: SizeOrZero = 0
    experts_per_token: Degree = 0
    expert_ffn: Size = 0
    shared_ffn: SizeOrZero = 0  # the width of an expert that sees every token
    image_size: Annotated[int, Meta(ge=1, le=2**14)] = 0  # 0: a language model
    patch_size: Degree = 16
    channels: Degree = 3
    classes: Size = 1000
    block: Any = None  # the user's function from a Shard and the standard layers to the layers of a block

    @property
    def causal(self) -> bool:
        return not self.image_size

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2


def read_model(given: object) -> Model:
    """`given` is the table, or just the value of its key `config`."""
    if isinstance(given, str | PathLike):
        given = {"config": given}
    table = keys.table(given, "model", [*Model.__struct_fields__, "config"])
    if "config" in table:
        from_config = model_keys(table.pop("config"))
        table = from_config | table
    model = keys.read(Model, "model", table)
    missing = {key: value for key, value in _defaults(model, table).items() if key not in table}
    model = structs.replace(model, **missing)
    if problem := _problem(model, table):
        raise InputError(problem)
    return model


def _defaults(model: Model, table: Mapping[str, Any]) -> dict[str, Any]:
    """What is not said follows GPT-2, or Llama if the MLP is gated."""
    like_gpt = not model.gated
    ffn = model.ffn or _FFN_PER_HIDDEN * model.hidden
    bias = table.get("bias", like_gpt)
    return {
        "ffn": ffn,
        "kv_heads": model.heads,
        "head_dim": model.hidden // model.heads,
        "tied": like_gpt and model.causal,
        "norm": "layer" if like_gpt else "rms",
        "bias": bias,
        "qkv_bias": bias,
        "mlp_bias": bias,
        "rotary": not like_gpt and "positions" not in table,
        "experts_per_token": min(_EXPERTS_PER_TOKEN, model.experts),
        "expert_ffn": ffn,
    }


def _problem(model: Model, table: Mapping[str, Any]) -> str | None:
    if bool(model.vocab) == bool(model.image_size):
        return "model needs either vocab, for a language model, or image_size, for a vision transformer. Give one."
    if "head_dim" not in table and model.hidden % model.heads:
        options = closest(divisors(model.hidden), model.heads)
        return f"model.heads={model.heads} does not divide hidden={model.hidden}. Try {options}, or give head_dim."
    if model.heads % model.kv_heads:
        options = closest(divisors(model.heads), model.kv_heads)
        return f"model.kv_heads={model.kv_heads} does not divide {model.heads} heads. Try {options}."
    expert_keys = [key for key in _KEYS_OF_EXPERTS if table.get(key)]
    if expert_keys and not model.experts:
        return f"model.{expert_keys[0]} is for a mixture of experts. Add experts, or remove it."
    if model.experts_per_token > model.experts:
        return f"model.experts_per_token={model.experts_per_token} is more than the {model.experts} experts. Lower it."
    if model.image_size and model.patch_size > model.image_size:
        return f"model.patch_size={model.patch_size} is larger than image_size={model.image_size}. Lower it."
    if model.image_size and model.tied:
        return "model.tied shares a vocabulary's embedding, which a vision transformer lacks. Remove it."
    if model.block is not None and not callable(model.block):
        return f"model.block is {shown(model.block)}. Give a Python function of (shard, layers) that returns layers."
    return None
