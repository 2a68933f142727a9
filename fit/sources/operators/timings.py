"""What the readers share: the form of a timing, and the calls that their tables describe."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import pandas as pd

from kerbitat.gpus import Gpu
from kerbitat.record import Call, Tensor, make_call

Row = Any  # a row of a table, with its columns as attributes


class Timing(NamedTuple):
    gpu: Gpu
    calls: list[Call]
    time_us: float  # of the calls together
    weight: float = 1.0


class Linear(NamedTuple):
    """A linear layer."""

    in_features: int
    out_features: int

    def call(self, tokens: int, dtype: str, bias: bool = False) -> Call:
        x = Tensor((tokens, self.in_features), dtype)
        transposed_weight = Tensor((self.in_features, self.out_features), dtype, strides=(1, self.in_features))
        if bias:
            return make_call("aten::addmm", Tensor((self.out_features,), dtype), x, transposed_weight)
        return make_call("aten::mm", x, transposed_weight)


class Projections(NamedTuple):
    """The four linear layers of a transformer block."""

    qkv: Linear
    attention_output: Linear
    up: Linear  # with the gate, where there is one
    down: Linear


class ConvolutionGeometry(NamedTuple):
    """The last arguments of aten::convolution, in its order."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @classmethod
    def plain(cls, stride: tuple[int, ...], padding: tuple[int, ...]) -> "ConvolutionGeometry":
        axes = len(stride)
        return cls(stride, padding, dilation=(1,) * axes, transposed=False, output_padding=(0,) * axes, groups=1)


def sampled_rows(table: pd.DataFrame, count: int) -> Iterator[Row]:
    """At most `count`, and the same ones each time."""
    return table.sample(min(count, len(table)), random_state=0).itertuples()


def projections(hidden: int, kv_width: int, ffn_width: int, gated: bool, shards: int = 1) -> Projections:
    """On one of `shards` tensor-parallel GPUs."""
    up_width = 2 * ffn_width if gated else ffn_width
    return Projections(
        qkv=Linear(hidden, (hidden + 2 * kv_width) // shards),
        attention_output=Linear(hidden // shards, hidden),
        up=Linear(hidden, up_width // shards),
        down=Linear(ffn_width // shards, hidden),
    )


def attention_call(query: Tensor, key: Tensor, value: Tensor, causal: bool, backward: bool = False) -> Call:
    """The tensors are [batch, heads, tokens, width]."""
    name = "aten::scaled_dot_product_attention_backward" if backward else "aten::scaled_dot_product_attention"
    mask = None
    dropout = 0.0
    scale = None
    grouped_query = query.shape[1] != key.shape[1]
    return make_call(name, query, key, value, mask, dropout, causal, scale, grouped_query)
