"""The layers of one transformer block.

A stored activation is put down to the layer that makes it, so recomputing a layer frees just what it stores.
"""

from kerbitat.cluster.transformer import kernels
from kerbitat.cluster.transformer.attention import attention
from kerbitat.cluster.transformer.description import Model
from kerbitat.cluster.transformer.kernels import (
    BINARY_OP_BYTES,
    COPY_BYTES,
    DROPOUT_BYTES,
    FLOAT_BYTES,
    HALF_BYTES,
    MASK_BYTES,
    Kernel,
    elementwise,
)
from kerbitat.cluster.transformer.layer import Exchange, Layer, Shard
from kerbitat.cluster.transformer.linear import Linear, linear
from kerbitat.cluster.transformer.mlp import mixture_of_experts, mlp
from kerbitat.cluster.transformer.training import Training

# Eager code widens a tensor to fp32, rotates it and narrows it again.
_EAGER_ROTARY_KERNELS = 3
_EAGER_ROTARY_BYTES = 7  # chosen: about the mean of those three, for each element


def block(model: Model, training: Training, shard: Shard) -> list[Layer]:
    if model.experts:
        mlp_layers = mixture_of_experts(model, training, shard)
    else:
        mlp_layers = mlp("mlp", model, training, shard, model.ffn, shard.tokens)
    return [
        norm("attention_norm", model, training, shard),
        *_attention_layers(model, training, shard),
        _residual("attention_residual", model, training, shard),
        norm("mlp_norm", model, training, shard),
        *mlp_layers,
        _residual("mlp_residual", model, training, shard),
    ]


def norm(name: str, model: Model, training: Training, shard: Shard) -> Layer:
    shape = shard.between(model.hidden)
    passes = kernels.norm(shape.rows, shape.width, model.norm, training.half)
    exchanges: tuple[Exchange, ...] = ()
    if shard.tp_rows > 1:
        # On a grid a token's features are spread along a row, which sums their two fp32 statistics.
        nbytes = 2 * FLOAT_BYTES * shape.rows
        exchanges = (
            Exchange("all_reduce", "tp_row", nbytes),
            Exchange("all_reduce", "tp_row", nbytes, backward=True),
        )
    parameters_per_feature = 1 if model.norm == "rms" else 2  # a layer norm has a bias beside its scale
    return Layer(
        name=name,
        forward=passes.forward,
        backward=passes.backward,
        parameters=shape.width * parameters_per_feature,
        stored_bytes=shape.elements * HALF_BYTES,
        exchanges=exchanges,
    )


def _residual(name: str, model: Model, training: Training, shard: Shard) -> Layer:
    elements = shard.between(model.hidden).elements
    add = elementwise(elements, BINARY_OP_BYTES)
    forward: tuple[Kernel, ...] = (add,)
    backward: tuple[Kernel, ...] = (add,)
    stored_bytes = elements * HALF_BYTES
    if training.dropout:
        dropout = elementwise(elements, DROPOUT_BYTES)
        if shard.eager:  # a fused forward pass drops as it adds
            forward += (dropout,)
        backward += (dropout,)
        stored_bytes += elements * MASK_BYTES
    return Layer(name=name, forward=forward, backward=backward, stored_bytes=stored_bytes)


def _attention_layers(model: Model, training: Training, shard: Shard) -> list[Layer]:
    query_width = model.heads * model.head_dim
    key_width = model.kv_heads * model.head_dim
    qkv = Linear(
        name="qkv",
        inputs=model.hidden,
        outputs=query_width + 2 * key_width,
        column_parallel=True,
        bias=model.qkv_bias,
        precision=training.linear_precision,
        rows=shard.tokens,
    )
    out = Linear(
        name="attention_out",
        inputs=query_width,
        outputs=model.hidden,
        column_parallel=False,
        bias=model.bias,
        precision=training.linear_precision,
        rows=shard.tokens,
    )
    bytes_per_feature = shard.tokens * HALF_BYTES / shard.tp_columns  # on this GPU, for each unit of a layer's width
    qk_rows = shard.tokens * (model.heads + model.kv_heads) // shard.tp_columns  # one for each token and head

    layers = [linear(shard, qkv, stored_bytes=bytes_per_feature * qkv.outputs)]
    if model.qk_norm:
        layers.append(_qk_norm(qk_rows, model, training))
    if model.rotary:
        layers.append(_rotary(qk_rows, model, shard))
    layers.append(attention(model, training, shard))
    layers.append(linear(shard, out, stored_bytes=bytes_per_feature * query_width))
    return layers


def _qk_norm(qk_rows: int, model: Model, training: Training) -> Layer:
    passes = kernels.norm(qk_rows, model.head_dim, "rms", training.half)
    return Layer(
        name="qk_norm",
        forward=passes.forward,
        backward=passes.backward,
        parameters=2 * model.head_dim,  # a scale for the queries, and one for the keys
        stored_bytes=qk_rows * model.head_dim * HALF_BYTES,
    )


def _rotary(qk_rows: int, model: Model, shard: Shard) -> Layer:
    """Queries and keys are rotated in turn, and are taken as two tensors of their mean size."""
    mean_elements = qk_rows * model.head_dim / 2
    if shard.eager:
        rotate_one = elementwise(mean_elements, _EAGER_ROTARY_BYTES).times(_EAGER_ROTARY_KERNELS)
    else:
        rotate_one = elementwise(mean_elements, COPY_BYTES)
    rotate_both = (rotate_one.times(2),)
    return Layer(name="rotary", forward=rotate_both, backward=rotate_both)
