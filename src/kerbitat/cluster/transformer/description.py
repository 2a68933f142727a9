"""A job's [model] table: the shape of a transformer."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from os import PathLike
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from kerbitat.cluster.common import keys
from kerbitat.cluster.common.keys import Degree, Size, SizeOrZero
from kerbitat.cluster.transformer.hf_config import model_keys
from kerbitat.errors import InputError


class Model(Struct, frozen=True, kw_only=True):
    """`read_model` fills in the defaults that depend on other keys."""

    layers: Annotated[int, Meta(ge=1, le=4096)]
    hidden: Degree
    heads: Annotated[int, Meta(ge=1, le=4096)]
    ffn: Size = 0
    kv_heads: Degree = 0
    head_dim: Degree = 0
    vocab: Size = 0
    gated: bool = False
    tied: bool = False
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
    shared_ffn: SizeOrZero = 0
    image_size: Annotated[int, Meta(ge=1, le=2**14)] = 0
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
    if isinstance(given, str | PathLike):
        given = {"config": given}
    own: Mapping[str, Any] = keys.table(given, "model", [*Model.__struct_fields__, "config"])
    if "config" in own:
        own = model_keys(own["config"]) | {key: value for key, value in own.items() if key != "config"}
    model = keys.read(Model, "model", own)
    gpt = not model.gated  # what is not said follows GPT-2, or Llama if the MLP is gated
    defaults = {
        "ffn": 4 * model.hidden,
        "kv_heads": model.heads,
        "head_dim": model.hidden // model.heads,
        "tied": gpt and model.causal,
        "norm": "layer" if gpt else "rms",
        "bias": gpt,
        "qkv_bias": own.get("bias", gpt),
        "mlp_bias": own.get("bias", gpt),
        "rotary": not gpt and "positions" not in own,
        "experts_per_token": min(2, model.experts),
        "expert_ffn": model.ffn or 4 * model.hidden,
    }
    model = structs.replace(model, **{key: value for key, value in defaults.items() if key not in own})
    if problem := _problem(model, own):
        raise InputError(problem)
    return model


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    small = [d for d in range(1, int(number**0.5) + 1) if number % d == 0]
    return tuple(sorted({*small, *(number // d for d in small)}))


def closest(choices: Iterable[int], to: int, most: int = 4) -> str:
    return keys.either(sorted(sorted(choices, key=lambda choice: max(choice / to, to / choice))[:most]))


def _problem(m: Model, given: Mapping[str, Any]) -> str | None:
    if bool(m.vocab) == bool(m.image_size):
        return "model needs either vocab, for a language model, or image_size, for a vision transformer. Give one."
    if "head_dim" not in given and m.hidden % m.heads:
        options = closest(divisors(m.hidden), m.heads)
        return f"model.heads={m.heads} does not divide hidden={m.hidden}. Try {options}, or give head_dim."
    if m.heads % m.kv_heads:
        options = closest(divisors(m.heads), m.kv_heads)
        return f"model.kv_heads={m.kv_heads} does not divide {m.heads} heads. Try {options}."
    if not m.experts and (
        stray := [key for key in ("experts_per_token", "expert_ffn", "shared_ffn") if given.get(key)]
    ):
        return f"model.{stray[0]} is for a mixture of experts. Add experts, or remove it."
    if m.experts_per_token > m.experts:
        return f"model.experts_per_token={m.experts_per_token} is more than the {m.experts} experts. Lower it."
    if m.image_size and m.patch_size > m.image_size:
        return f"model.patch_size={m.patch_size} is larger than image_size={m.image_size}. Lower it."
    if m.image_size and m.tied:
        return "model.tied shares a vocabulary's embedding, which a vision transformer lacks. Remove it."
    if m.block is not None and not callable(m.block):
        return f"model.block is {keys.shown(m.block)}. Give a Python function of (shard, layers) that returns layers."
    return None
