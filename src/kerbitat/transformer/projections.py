"""The weight matrices of a block, and how tensor parallelism splits each."""

from typing import Literal, NamedTuple

from kerbitat.transformer.description import Model

# A matrix that is split by its outputs has columns on each GPU, and the one that follows it has rows.
Split = Literal["columns", "rows", "whole"]


class Projection(NamedTuple):
    name: str
    inputs: int
    outputs: int
    split: Split
    bias: bool = False


def before_attention(model: Model) -> list[Projection]:
    """A whole one makes a latent vector, which is normalised and then goes to the next."""
    query_width = model.heads * model.head_dim
    if not model.kv_rank:
        key_and_value_width = model.kv_heads * (model.head_dim + model.value_dim)
        return [Projection("qkv", model.hidden, query_width + key_and_value_width, "columns", model.qkv_bias)]

    to_queries = [Projection("q_up", model.q_rank or model.hidden, query_width, "columns")]
    if model.q_rank:
        to_queries.insert(0, Projection("q_down", model.hidden, model.q_rank, "whole", model.qkv_bias))
    key_and_value_width = model.heads * (model.head_dim - model.rope_dim + model.value_dim)
    return [
        *to_queries,
        Projection("kv_down", model.hidden, model.kv_rank + model.rope_dim, "whole", model.qkv_bias),
        Projection("kv_up", model.kv_rank, key_and_value_width, "columns"),
    ]


def after_attention(model: Model) -> Projection:
    return Projection("attention_out", model.heads * model.value_dim, model.hidden, "rows", model.bias)


def of_mlp(model: Model, name: str, ffn: int) -> tuple[Projection, Projection]:
    """Up and down. A gate is part of the first."""
    up_width = 2 * ffn if model.gated else ffn
    return (
        Projection(f"{name}_up", model.hidden, up_width, "columns", model.mlp_bias),
        Projection(f"{name}_down", ffn, model.hidden, "rows", model.mlp_bias),
    )
