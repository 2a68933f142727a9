"""A job's whole network for one shard, with the user's own layers and marks."""

from collections.abc import Sequence
from math import isfinite
from numbers import Real
from typing import NamedTuple, cast

from msgspec import structs

from kerbitat.cluster.common import keys
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.transformer import embedding_and_head as ends
from kerbitat.cluster.transformer.attention import ATTENTION
from kerbitat.cluster.transformer.block import block
from kerbitat.cluster.transformer.kernels import ARITHMETIC, Kernel, of_work
from kerbitat.cluster.transformer.layer import GROUPS, Exchange, Layer, Shard
from kerbitat.cost import Work, work_of
from kerbitat.cost.collectives import COLLECTIVES
from kerbitat.cost.parts import PRECISIONS
from kerbitat.errors import InputError


class Network(NamedTuple):
    embedding: list[Layer]
    block: list[Layer]
    head: list[Layer]


SECTIONS = Network._fields
EMBEDDING, BLOCK, HEAD = range(len(SECTIONS))


def network_of(job: Job, shard: Shard, padded: bool = True) -> Network:
    model, training = job.model, job.training
    layers = block(model, training, shard)
    if model.block is not None:
        layers = _own_layers(model.block(shard, layers))
    if training.recomputed or training.unstored:
        layers = [
            structs.replace(
                layer,
                recomputed=layer.recomputed or layer.name in training.recomputed,
                stores=layer.stores and layer.name not in training.unstored,
            )
            for layer in layers
        ]
    vocab = ends.padded_vocab(model.vocab, shard.tp) if padded else model.vocab
    return Network(ends.embedding(model, training, shard, vocab), layers, ends.head(model, training, shard, vocab))


def kernels_of(layer: Layer) -> tuple[Sequence[Kernel], Sequence[Kernel]]:
    """Forward and backward. In a Network, all of a user's Work has become kernels."""
    return cast(Sequence[Kernel], layer.forward), cast(Sequence[Kernel], layer.backward)


def repeats(layer: Layer, section: int) -> tuple[bool, bool, bool]:
    """Whether the layer runs forward a second time, for each way to recompute."""
    inside = section == BLOCK
    return layer.recomputed, layer.recomputed or (inside and layer.name == ATTENTION), inside


def totals(job: Job) -> tuple[int, float]:
    """The model's parameters, and the FLOPs of its products for one sample, as MFU counts them: a backward pass is
    two forward ones, and masked attention is no work."""
    plain = structs.replace(job, training=structs.replace(job.training, attention="flash"))
    network = network_of(plain, Shard(job.training.sequence), padded=False)
    names = [layer.name for layer in network.block]
    for key in ("recomputed", "unstored"):
        for name in getattr(job.training, key):
            if name not in names:
                raise InputError(
                    f"training.{key} names {keys.shown(name)}, no layer of a block. {keys.nearest(name, names)}"
                )
    parameters, flops = 0, 0.0
    for count, layers in zip((1, job.model.layers, 1), network, strict=True):
        parameters += count * sum(layer.parameters for layer in layers)
        forward = (kernel for layer in layers for kernel in kernels_of(layer)[0] if kernel.kind in ARITHMETIC)
        flops += 3 * count * sum(kernel.runs * work_of(kernel.call).flops for kernel in forward)
    return parameters, flops


def _own_layers(layers: object) -> list[Layer]:
    if not isinstance(layers, list | tuple) or not layers or not all(isinstance(layer, Layer) for layer in layers):
        raise InputError(f"model.block returned {keys.shown(layers)}. Return a list of kerbitat.Layer.")
    return [_own_layer(layer) for layer in layers]


def _own_layer(layer: Layer) -> Layer:
    said = f"The layer {keys.shown(layer.name)}"

    def amounts(**values: object) -> None:
        for name, value in values.items():
            if not isinstance(value, Real) or not 0 <= float(value) < 1e18 or not isfinite(value):
                raise InputError(f"{said} has {name}={keys.shown(value)}. Give a number from 0 to 1e18.")

    def choice(name: str, value: object, known: Sequence[str]) -> None:
        if value not in known:
            raise InputError(f"{said} has the unknown {name} {keys.shown(value)}. {keys.nearest(value, known)}")

    def kernel(work: object) -> Kernel:
        if isinstance(work, Kernel):
            return work
        if not isinstance(work, Work):
            raise InputError(f"{said} has {keys.shown(work)} in a pass. Give kerbitat.Work(flops=, nbytes=).")
        amounts(flops=work.flops, nbytes=work.nbytes)
        choice("precision", work.precision, PRECISIONS)
        return of_work(work)

    def listed(given: object) -> Sequence[object]:
        return given if isinstance(given, list | tuple) else [given]

    amounts(parameters=layer.parameters, stored_bytes=layer.stored_bytes, scratch_bytes=layer.scratch_bytes or 0)
    exchanges = []
    for exchange in listed(layer.exchanges):
        if not isinstance(exchange, Exchange):
            raise InputError(f"{said} has the exchange {keys.shown(exchange)}. Give a kerbitat.Exchange.")
        choice("collective", exchange.collective, COLLECTIVES)
        choice("group", exchange.group, GROUPS)
        amounts(nbytes=exchange.nbytes, count=exchange.count)
        exchanges.append(exchange)
    forward, backward = (tuple(map(kernel, listed(one))) for one in (layer.forward, layer.backward))
    own = {"name": str(layer.name), "parameters": int(layer.parameters), "exchanges": tuple(exchanges)}
    return structs.replace(layer, forward=forward, backward=backward, **own)
