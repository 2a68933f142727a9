"""All of a model's layers for one shard, with the user's own layers and marks."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from msgspec import structs

from kerbitat.cluster.common.wording import shown, suggestion
from kerbitat.cluster.transformer.block import block
from kerbitat.cluster.transformer.description import Model
from kerbitat.cluster.transformer.embedding_and_head import embedding, head, padded_vocab
from kerbitat.cluster.transformer.kernels import ARITHMETIC_KINDS, Kernel
from kerbitat.cluster.transformer.layer import Layer, Shard
from kerbitat.cluster.transformer.training import Training
from kerbitat.cluster.transformer.user_layers import checked_layers
from kerbitat.cost import work_of
from kerbitat.errors import InputError

_TRAINING_FLOPS_PER_FORWARD = 3  # as MFU counts them: a backward pass is two forward ones


class Sections(NamedTuple):
    """The block stands for each of the model's `layers` blocks, which are all alike."""

    embedding: list[Layer]
    block: list[Layer]
    head: list[Layer]


SECTIONS = Sections._fields
EMBEDDING, BLOCK, HEAD = range(len(SECTIONS))


class Totals(NamedTuple):
    parameters: int
    flops_per_sample: float  # of matmuls and attention, forward and backward; masked attention is no work


def sections_of(model: Model, training: Training, shard: Shard, pad_vocab: bool = True) -> Sections:
    block_layers = block(model, training, shard)
    if model.block is not None:
        block_layers = checked_layers(model.block(shard, block_layers))
    if training.recomputed or training.unstored:
        block_layers = [_marked(layer, training) for layer in block_layers]
    vocab = padded_vocab(model.vocab, shard.tp) if pad_vocab else model.vocab
    return Sections(embedding(model, training, shard, vocab), block_layers, head(model, training, shard, vocab))


def _marked(layer: Layer, training: Training) -> Layer:
    recomputed = layer.recomputed or layer.name in training.recomputed
    stores = layer.stores and layer.name not in training.unstored
    return structs.replace(layer, recomputed=recomputed, stores=stores)


def section_count(model: Model, section: int) -> int:
    return model.layers if section == BLOCK else 1


def forward_kernels(layer: Layer) -> Sequence[Kernel]:
    """For a layer from `sections_of`, where all of a user's Work has become kernels."""
    return cast(Sequence[Kernel], layer.forward)


def backward_kernels(layer: Layer) -> Sequence[Kernel]:
    return cast(Sequence[Kernel], layer.backward)


def totals_of(model: Model, training: Training) -> Totals:
    """Raises an InputError if `training` marks a layer that the block lacks."""
    with_flash = structs.replace(training, attention="flash")  # whose FLOPs leave out what is masked
    one_sample = Shard(training.sequence)
    sections = sections_of(model, with_flash, one_sample, pad_vocab=False)
    _check_marks(training, sections.block)

    parameters = 0
    flops = 0.0
    for section, layers in enumerate(sections):
        count = section_count(model, section)
        parameters += count * sum(layer.parameters for layer in layers)
        flops += _TRAINING_FLOPS_PER_FORWARD * count * _forward_flops(layers)
    return Totals(parameters, flops)


def _forward_flops(layers: list[Layer]) -> float:
    flops = 0.0
    for layer in layers:
        for kernel in forward_kernels(layer):
            if kernel.kind in ARITHMETIC_KINDS:
                flops += kernel.runs * work_of(kernel.call).flops
    return flops


def _check_marks(training: Training, block_layers: list[Layer]) -> None:
    known = [layer.name for layer in block_layers]
    marks = {"recomputed": training.recomputed, "unstored": training.unstored}
    for key, names in marks.items():
        for name in names:
            if name not in known:
                raise InputError(f"training.{key} names {shown(name)}, no layer of a block. {suggestion(name, known)}")
