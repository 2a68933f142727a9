"""All of a model's layers for one shard, with the user's own layers and marks."""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from msgspec import structs

from kerbitat.cluster.layers.block import attention_half, mlp_half
from kerbitat.cluster.layers.embedding_and_head import embedding, head, joining_next_token, padded_vocab
from kerbitat.cluster.layers.experts import mixture_of_experts
from kerbitat.cluster.layers.kernels import ARITHMETIC_KINDS
from kerbitat.cluster.layers.layer import Layer, Shard, forward_kernels
from kerbitat.cluster.layers.training import Training
from kerbitat.cluster.layers.user_layers import checked_layers
from kerbitat.common.wording import shown, suggestion
from kerbitat.cost import work_of
from kerbitat.errors import InputError
from kerbitat.transformer.description import Block, Model

_TRAINING_FLOPS_PER_FORWARD = 3  # as MFU counts them: a backward pass is two forward ones
_MTP_PREFIX = "mtp_"

# A model's sections are its embedding, one block of each kind in `Model.block_counts`, and its head.
EMBEDDING, FIRST_BLOCK, HEAD = 0, 1, -1
BLOCKS = slice(FIRST_BLOCK, HEAD)


class Totals(NamedTuple):
    parameters: int  # but for those of multi-token prediction
    flops_per_sample: float  # of matmuls and attention, forward and backward; masked attention is no work


class Layers:
    """Builds each part of a model once, however many shards have it in common."""

    def __init__(self, model: Model, training: Training, pad_vocab: bool = True) -> None:
        self._model = model
        self._training = training
        self._pad_vocab = pad_vocab
        self._attention_half = cache(partial(attention_half, model, training))
        self._mlp_half = cache(partial(mlp_half, model, training))
        self._experts = cache(partial(mixture_of_experts, model, training))
        self._embedding = cache(partial(embedding, model, training))
        self._head = cache(partial(head, model, training))
        self._joining = cache(partial(joining_next_token, model, training))
        self._marked = cache(partial(_marked, training))
        self._for_mtp = cache(_for_mtp)

    def sections(self, shard: Shard) -> list[list[Layer]]:
        model = self._model
        vocab = padded_vocab(model.vocab, shard.tp) if self._pad_vocab else model.vocab
        for_attention = shard.without_experts
        for_mlp = for_attention.without_attention
        blocks = {block: self._block(shard, for_attention, for_mlp, block) for block in model.block_counts}
        ending = self._head(for_mlp, vocab)
        if self._training.mtp_layers:  # Each runs one more block, and the head again, for a later token.
            predictor = [*self._joining(for_mlp), *blocks[model.blocks[-1]], *ending]
            ending = ending + list(map(self._for_mtp, predictor)) * self._training.mtp_layers
        return [self._embedding(for_mlp, vocab), *blocks.values(), ending]

    def _block(self, shard: Shard, for_attention: Shard, for_mlp: Shard, block: Block) -> list[Layer]:
        first, *others = self._mlp_half(for_mlp, block.has_experts)
        experts = self._experts(shard.for_experts) if block.has_experts else []
        layers = [*self._attention_half(for_attention, block.window), first, *experts, *others]
        if self._model.block is not None:
            layers = checked_layers(self._model.block(shard, layers))
        if self._training.recomputed or self._training.unstored:
            layers = list(map(self._marked, layers))
        return layers


def _marked(training: Training, layer: Layer) -> Layer:
    recomputed = layer.recomputed or layer.name in training.recomputed
    stores = layer.stores and layer.name not in training.unstored
    return structs.replace(layer, recomputed=recomputed, stores=stores)


def _for_mtp(layer: Layer) -> Layer:
    parameters = 0 if layer.name == "logits" else layer.parameters  # which are the head's own
    return structs.replace(layer, name=_MTP_PREFIX + layer.name, parameters=parameters)


def section_counts_of(model: Model) -> list[int]:
    return [1, *model.block_counts.values(), 1]


def totals_of(model: Model, training: Training) -> Totals:
    """Raises an InputError if `training` marks a layer that the blocks lack."""
    useful = structs.replace(training, attention="flash", imbalance=1.0)  # Flash's FLOPs leave out what is masked.
    # So many samples give every expert a whole number of tokens.
    samples = model.experts or 1
    sections = Layers(model, useful, pad_vocab=False).sections(Shard(training.sequence, micro_batch=samples))
    _check_marks(training, [layer for block in sections[BLOCKS] for layer in block])

    parameters = 0
    flops = 0.0
    for count, layers in zip(section_counts_of(model), sections, strict=True):
        parameters += count * sum(layer.parameters for layer in layers if not layer.name.startswith(_MTP_PREFIX))
        flops += _TRAINING_FLOPS_PER_FORWARD * count * _forward_flops(layers)
    return Totals(parameters, flops / samples)


def _forward_flops(layers: Sequence[Layer]) -> float:
    flops = 0.0
    for layer in layers:
        for kernel in forward_kernels(layer):
            if kernel.kind in ARITHMETIC_KINDS:
                flops += kernel.runs * work_of(kernel.call).flops
    return flops


def _check_marks(training: Training, block_layers: list[Layer]) -> None:
    known = list(dict.fromkeys(layer.name for layer in block_layers))
    marks = {"recomputed": training.recomputed, "unstored": training.unstored}
    for key, names in marks.items():
        for name in names:
            if name not in known:
                raise InputError(f"training.{key} names {shown(name)}, no layer of a block. {suggestion(name, known)}")
