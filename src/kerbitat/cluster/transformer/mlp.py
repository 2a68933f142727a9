"""The layers of a block's MLP: dense, or a mixture of experts."""

from kerbitat.cluster.common.integers import ceil_div
from kerbitat.cluster.transformer import kernels
from kerbitat.cluster.transformer.description import Model
from kerbitat.cluster.transformer.kernels import (
    BINARY_OP_BYTES,
    COPY_BYTES,
    FLOAT_BYTES,
    FLOAT_COPY_BYTES,
    HALF_BYTES,
    Passes,
    elementwise,
)
from kerbitat.cluster.transformer.layer import Exchange, Layer, Shard
from kerbitat.cluster.transformer.linear import Linear, linear
from kerbitat.cluster.transformer.training import Training

# Chosen: softmax, top-k, sorting and the balancing loss make many small kernels over the router's scores.
_ROUTER_FORWARD_KERNELS = 8
_ROUTER_BACKWARD_KERNELS = 4


def mlp(
    name: str, model: Model, training: Training, shard: Shard, ffn: int, rows: int, experts: int = 0
) -> list[Layer]:
    """`ffn` is its whole width. With `experts` on this GPU, each of them gets `rows` tokens."""
    elements = (experts or 1) * rows * ffn // shard.tp_columns
    stored_bytes = elements * HALF_BYTES
    up = Linear(
        name=f"{name}_up",
        inputs=model.hidden,
        outputs=ffn,
        column_parallel=True,
        bias=model.mlp_bias,
        precision=training.linear_precision,
        rows=rows,
        experts=experts,
    )
    down = up._replace(name=f"{name}_down", inputs=ffn, outputs=model.hidden, column_parallel=False)

    layers = []
    if model.gated:
        # The gate and the up projection run as one matmul, and each takes half of it.
        up = up._replace(outputs=2 * ffn, share=0.5)
        gate = up._replace(name=f"{name}_gate")
        layers.append(linear(shard, gate, stored_bytes))
        passes = _gated_activation(elements, shard.eager)
    else:
        passes = kernels.gelu(elements, training.half)
    activation = Layer(
        name=f"{name}_activation", forward=passes.forward, backward=passes.backward, stored_bytes=stored_bytes
    )
    return [*layers, linear(shard, up, stored_bytes), activation, linear(shard, down)]


def _gated_activation(elements: int, eager: bool) -> Passes:
    """activation(gate) × up."""
    if eager:
        # Forward: the activation and the multiplication, at their mean size.
        forward = elementwise(elements, (COPY_BYTES + BINARY_OP_BYTES) / 2).times(2)
        # Backward: the gradients of the two factors, and that of the activation.
        backward = elementwise(elements, BINARY_OP_BYTES).times(3)
    else:
        forward = elementwise(elements, BINARY_OP_BYTES)
        backward = elementwise(elements, 5 * HALF_BYTES)  # reads a gradient and both inputs, and writes two gradients
    return Passes((forward,), (backward,))


def mixture_of_experts(model: Model, training: Training, shard: Shard) -> list[Layer]:
    """Tokens are taken to spread evenly over the experts, each of which tensor parallelism splits like an MLP."""
    own_experts = model.experts // shard.ep
    rows_per_expert = ceil_div(shard.tokens * model.experts_per_token, own_experts)
    layers = [
        _router(model, training, shard),
        _move_tokens("dispatch", model, shard),
        *mlp("expert", model, training, shard, model.expert_ffn, rows_per_expert, own_experts),
        _move_tokens("combine", model, shard),
    ]
    if model.shared_ffn:
        layers += mlp("shared", model, training, shard, model.shared_ffn, shard.tokens)
    return layers


def _router(model: Model, training: Training, shard: Shard) -> Layer:
    shape = shard.between(model.hidden)
    scores = shape.rows * model.experts
    scoring = kernels.matmuls(1, shape.rows, shape.width, model.experts, training.half)
    choosing = elementwise(scores, FLOAT_COPY_BYTES)
    gates = model.experts + 1 if model.shared_ffn else model.experts  # a shared expert has a gate of its own
    return Layer(
        name="router",
        forward=(*scoring.forward, choosing.times(_ROUTER_FORWARD_KERNELS)),
        backward=(*scoring.backward, choosing.times(_ROUTER_BACKWARD_KERNELS)),
        parameters=shape.width * gates,
        stored_bytes=scores * FLOAT_BYTES,
    )


def _move_tokens(name: str, model: Model, shard: Shard) -> Layer:
    """Takes a copy of each token to each of its experts, or brings their answers back."""
    elements = shard.between(model.hidden).elements * model.experts_per_token
    nbytes = elements * HALF_BYTES
    # Into the order of the GPUs, then into that of a GPU's experts.
    permute_twice = (elementwise(elements, COPY_BYTES).times(2),)
    exchanges: tuple[Exchange, ...] = ()
    if shard.ep > 1:
        exchanges = (
            Exchange("all_to_all", "ep", nbytes),
            Exchange("all_to_all", "ep", nbytes, backward=True),
        )
    return Layer(name=name, forward=permute_twice, backward=permute_twice, stored_bytes=nbytes, exchanges=exchanges)
