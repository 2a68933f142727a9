"""The layers of one transformer block, dense or with experts.

A stored activation is put down to the layer that makes it, so recomputing a layer frees just what it stores.
"""

from kerbitat.cluster.job.tables import Training
from kerbitat.cluster.transformer import kernels
from kerbitat.cluster.transformer.attention import attention
from kerbitat.cluster.transformer.description import Model
from kerbitat.cluster.transformer.kernels import sweep
from kerbitat.cluster.transformer.layer import HALF_BYTES, Exchange, Layer, Shard
from kerbitat.cluster.transformer.linear import Linear, linear


def block(model: Model, training: Training, shard: Shard) -> list[Layer]:
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    each = shard.tokens * HALF_BYTES / shard.tp_columns  # bytes on this GPU for each unit of a layer's width
    qkv = Linear("qkv", model.hidden, queries + 2 * keys, True, model.qkv_bias, training.precision, shard.tokens)
    out = Linear("attention_out", queries, model.hidden, False, model.bias, training.precision, shard.tokens)
    if model.experts:
        mlp = _experts(model, training, shard)
    else:
        mlp = _mlp("mlp", model, training, shard, model.ffn, shard.tokens)
    return [
        norm("attention_norm", model, training, shard),
        linear(shard, qkv, each * qkv.outputs),
        *_queries_and_keys(model, training, shard),
        attention(model, training, shard),
        linear(shard, out, each * queries),
        _residual("attention_residual", model, training, shard),
        norm("mlp_norm", model, training, shard),
        *mlp,
        _residual("mlp_residual", model, training, shard),
    ]


def norm(name: str, model: Model, training: Training, shard: Shard) -> Layer:
    rows, width = shard.between(model.hidden)
    forward, backward = kernels.norm(rows, width, model.norm, training.half)
    # On a grid a token's features are spread along a row, which sums their two fp32 statistics.
    sums = tuple(Exchange("all_reduce", "tp_row", 8 * rows, back) for back in (False, True) if shard.tp_rows > 1)
    return Layer(
        name=name,
        forward=forward,
        backward=backward,
        parameters=width * (1 if model.norm == "rms" else 2),
        stored_bytes=rows * width * HALF_BYTES,
        exchanges=sums,
    )


def _residual(name: str, model: Model, training: Training, shard: Shard) -> Layer:
    rows, width = shard.between(model.hidden)
    add, drop = (sweep(rows * width, 6),), (sweep(rows * width, 5),) * training.dropout
    stored = rows * width * (HALF_BYTES + training.dropout)
    return Layer(name=name, forward=add + drop * shard.eager, backward=add + drop, stored_bytes=stored)


def _queries_and_keys(model: Model, training: Training, shard: Shard) -> list[Layer]:
    rows = shard.tokens * (model.heads + model.kv_heads) // shard.tp_columns
    elements, layers = rows * model.head_dim, []
    if model.qk_norm:
        forward, backward = kernels.norm(rows, model.head_dim, "rms", training.half)
        weights, stored = 2 * model.head_dim, elements * HALF_BYTES
        layers.append(
            Layer(name="qk_norm", forward=forward, backward=backward, parameters=weights, stored_bytes=stored)
        )
    if model.rotary:  # queries and keys in turn; eager code widens each to fp32, rotates it and narrows it again
        turn = (sweep(elements / 2, 7).times(6) if shard.eager else sweep(elements / 2, 4).times(2),)
        layers.append(Layer(name="rotary", forward=turn, backward=turn))
    return layers


def _mlp(
    name: str, model: Model, training: Training, shard: Shard, ffn: int, rows: int, experts: int = 0
) -> list[Layer]:
    elements = (experts or 1) * rows * ffn // shard.tp_columns
    stored = elements * HALF_BYTES
    up = Linear(f"{name}_up", model.hidden, ffn, True, model.mlp_bias, training.precision, rows, experts)
    down = up._replace(name=f"{name}_down", inputs=ffn, outputs=model.hidden, widens=False)
    if model.gated:  # the gate and the up projection run as one product, and each takes half of it
        up = up._replace(outputs=2 * ffn, share=0.5)
        widening = [up._replace(name=f"{name}_gate"), up]
        forward = (sweep(elements, 5).times(2) if shard.eager else sweep(elements, 6),)
        backward = (sweep(elements, 6).times(3) if shard.eager else sweep(elements, 10),)
        activation = Layer(name=f"{name}_activation", forward=forward, backward=backward, stored_bytes=stored)
    else:
        widening, passes = [up], kernels.gelu(elements, training.half)
        activation = Layer(name=f"{name}_activation", forward=passes[0], backward=passes[1], stored_bytes=stored)
    return [*(linear(shard, one, stored) for one in widening), activation, linear(shard, down)]


def _experts(model: Model, training: Training, shard: Shard) -> list[Layer]:
    """Tokens are taken to spread evenly over the experts, each of which tensor parallelism splits like an MLP."""
    tokens, hidden = shard.between(model.hidden)
    forward, backward = kernels.products(1, tokens, hidden, model.experts, training.half)
    choose = sweep(tokens * model.experts, 8)  # softmax, top-k, sorting and the balancing loss: many small kernels
    router = Layer(
        name="router",
        forward=(*forward, choose.times(8)),
        backward=(*backward, choose.times(4)),
        parameters=hidden * (model.experts + (model.shared_ffn > 0)),  # a shared expert has a gate of its own
        stored_bytes=4 * tokens * model.experts,
    )
    copies = tokens * model.experts_per_token * hidden
    move = (sweep(copies, 4).times(2),)  # into the order of the GPUs, then into that of a GPU's experts
    trips = tuple(Exchange("all_to_all", "ep", copies * HALF_BYTES, back) for back in (False, True) if shard.ep > 1)
    dispatch, combine = (
        Layer(name=name, forward=move, backward=move, stored_bytes=copies * HALF_BYTES, exchanges=trips)
        for name in ("dispatch", "combine")
    )
    own = model.experts // shard.ep
    rows = -(-shard.tokens * model.experts_per_token // own)
    shared = _mlp("shared", model, training, shard, model.shared_ffn, shard.tokens) if model.shared_ffn else []
    return [router, dispatch, *_mlp("expert", model, training, shard, model.expert_ffn, rows, own), combine, *shared]
