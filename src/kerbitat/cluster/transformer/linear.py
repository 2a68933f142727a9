"""Linear layers under tensor parallelism: Megatron's columns and rows, and SUMMA on a grid."""

from math import lcm
from typing import NamedTuple

from kerbitat.cluster.transformer import kernels
from kerbitat.cluster.transformer.kernels import sweep
from kerbitat.cluster.transformer.layer import HALF_BYTES, Exchange, Layer, Shard


class Linear(NamedTuple):
    """A whole layer's shape. One that `widens` is split by its outputs; the next one, by its inputs."""

    name: str
    inputs: int
    outputs: int
    widens: bool
    bias: bool
    precision: str
    rows: int  # on this GPU, for each expert
    experts: int = 0  # on this GPU
    share: float = 1.0  # of a product that is fused with its neighbour's


def linear(shard: Shard, of: Linear, stored_bytes: float = 0) -> Layer:
    columns, groups, steps = shard.tp_columns, of.experts or 1, 1
    if shard.tp_rows > 1:  # each step multiplies one panel of the inputs by one of the weights
        steps = lcm(shard.tp_rows, columns)
        inputs, outputs = -(-of.inputs // steps), of.outputs // columns
        weights, exchanges = of.inputs * of.outputs // shard.tp, _summa(shard, of, steps)
    else:
        inputs, outputs = (of.inputs, of.outputs // columns) if of.widens else (of.inputs // columns, of.outputs)
        weights, exchanges = groups * inputs * outputs, _megatron(shard, of)
    forward, backward = kernels.products(groups, of.rows, inputs, outputs, of.precision)
    if steps > 1:
        forward, backward = (tuple(kernel.times(steps) for kernel in one) for one in (forward, backward))
    made = groups * of.rows * outputs
    backward += (sweep(weights, 8, "accumulation"),)  # each micro-batch adds to the fp32 gradients
    if of.bias:
        backward += (sweep(made, HALF_BYTES),)
    if of.precision == "fp8":  # each operand is cast, with a transposed copy; a fused kernel need not read it again
        each = 4 if shard.eager else 2
        forward, backward = (sweep(groups * of.rows * inputs * steps, each), *forward), (sweep(made, each), *backward)
    if of.share != 1:
        forward, backward = (tuple(kernel.times(of.share) for kernel in one) for one in (forward, backward))
    return Layer(
        name=of.name,
        forward=forward,
        backward=backward,
        parameters=round((weights + of.bias * groups * outputs) * of.share),
        stored_bytes=stored_bytes,
        exchanges=exchanges,
        expert=of.experts > 0,
    )


def _megatron(shard: Shard, of: Linear) -> tuple[Exchange, ...]:
    """The backward pass of a widening layer hides its collectives behind one of its two products."""
    if shard.tp == 1:
        return ()
    nbytes = (of.experts or 1) * of.rows * (of.inputs if of.widens else of.outputs) * HALF_BYTES
    if not shard.sequence_parallel:
        return (Exchange("all_reduce", "tp", nbytes, of.widens, of.share, of.widens),)
    gathered = nbytes / 2 if of.precision == "fp8" and not shard.eager else nbytes
    if not of.widens:
        return Exchange("reduce_scatter", "tp", nbytes), Exchange("all_gather", "tp", gathered, True)
    return (
        Exchange("all_gather", "tp", gathered, False, of.share),
        Exchange("all_gather", "tp", gathered, True, of.share, True),  # only this GPU's part of the input was stored
        Exchange("reduce_scatter", "tp", nbytes, True, of.share, True),
    )


def _summa(shard: Shard, of: Linear, steps: int) -> tuple[Exchange, ...]:
    """Panels of activations go along a row of the grid, and panels of weights down a column. Backward, each of the
    two gradients broadcasts one operand and reduces its own panels."""
    depth = of.inputs / steps * HALF_BYTES
    panels = {"tp_row": of.rows * depth, "tp_column": depth * of.outputs / shard.tp_columns}
    return tuple(
        Exchange(collective, group, nbytes, backward, steps * of.share)
        for collective, backward in (("broadcast", False), ("broadcast", True), ("reduce", True))
        for group, nbytes in panels.items()
    )
