"""The layers of an MLP: a dense block's, a shared expert's, or all the routed experts' on one GPU."""

from kerbitat.cluster.layers import kernels
from kerbitat.cluster.layers.kernels import BINARY_OP_BYTES, COPY_BYTES, HALF_BYTES, Passes, elementwise
from kerbitat.cluster.layers.layer import Layer, Shard
from kerbitat.cluster.layers.linear import Linear, input_bytes, linear
from kerbitat.cluster.layers.training import Training
from kerbitat.transformer import projections
from kerbitat.transformer.description import Model


def mlp(
    name: str, model: Model, training: Training, shard: Shard, ffn: int, rows: int, experts: int = 0
) -> list[Layer]:
    """`ffn` is its whole width. With `experts` on this GPU, each of them gets `rows` tokens."""
    elements = (experts or 1) * rows * ffn // shard.tp_columns
    stored_bytes = elements * HALF_BYTES
    up, down = (Linear(one, training.linear_precision, rows, experts) for one in projections.of_mlp(model, name, ffn))

    layers = []
    if model.gated:
        # The gate and the up projection run as one matmul, and each takes half of it.
        up = up._replace(share=0.5)
        gate = up._replace(shape=up.shape._replace(name=f"{name}_gate"))
        layers.append(linear(shard, gate, stored_bytes))
        passes = _gated_activation(elements, shard.eager)
    else:
        passes = kernels.gelu(elements, training.half)
    activation = Layer(
        name=f"{name}_activation",
        forward=passes.forward,
        backward=passes.backward,
        stored_bytes=elements * input_bytes(shard),
        scratch_bytes=stored_bytes,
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
