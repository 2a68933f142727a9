"""The layers before the first block and after the last: of a language model, or of a vision transformer."""

from msgspec import structs

from kerbitat.cluster.layers import kernels
from kerbitat.cluster.layers.block import norm
from kerbitat.cluster.layers.kernels import BINARY_OP_BYTES, COPY_BYTES, FLOAT_BYTES, HALF_BYTES, elementwise
from kerbitat.cluster.layers.layer import Exchange, Layer, Shard
from kerbitat.cluster.layers.linear import Linear, linear
from kerbitat.cluster.layers.training import Training
from kerbitat.common.integers import round_up
from kerbitat.transformer.description import Model
from kerbitat.transformer.projections import Projection

_ALIGNED_ELEMENTS = 8  # 16 bytes, as tensor cores want
_VOCAB_MULTIPLE = 128  # Megatron-LM's default

# Chosen: the work of cross-entropy, counted in 16-bit copies of the logits.
_LOSS_FORWARD_KERNELS = 4
_LOSS_BACKWARD_KERNELS = 3
# Chosen likewise.
_LOOKUP_BACKWARD_KERNELS = 2
_POSITION_KERNELS = 2  # which together move as much as one addition
_DENSE_GRADIENT_BYTES = 12  # for each weight of the table, whether or not its row was looked up


def padded_vocab(vocab: int, tp: int) -> int:
    """Where a GPU's share would be uneven or misaligned, Megatron-LM pads it."""
    if vocab % (_ALIGNED_ELEMENTS * tp) == 0:
        return vocab
    return round_up(vocab, _VOCAB_MULTIPLE * tp)


def embedding(model: Model, training: Training, shard: Shard, vocab: int) -> list[Layer]:
    """The first layer holds the table that a tied head shares."""
    first = _patches(model, training, shard) if model.image_size else _lookup(model, shard, vocab)
    if model.rotary:
        return [first]
    return [first, _learned_positions(model, shard)]


def _patches(model: Model, training: Training, shard: Shard) -> Layer:
    values_per_patch = model.channels * model.patch_size**2
    rows = shard.samples * model.patches
    projection = kernels.matmuls(1, rows, values_per_patch, model.hidden, training.half)
    _, weight_gradient = projection.backward  # the image needs no gradient
    return Layer(
        name="patches",
        forward=projection.forward,
        backward=(weight_gradient,),
        parameters=(values_per_patch + 2) * model.hidden,  # with the bias and the class token
        stored_bytes=rows * values_per_patch * HALF_BYTES,
    )


def _lookup(model: Model, shard: Shard, vocab: int) -> Layer:
    """Each GPU looks up its own rows of the table, and the group sums what they found."""
    elements = shard.tokens * model.hidden
    nbytes = elements * HALF_BYTES
    exchanges: tuple[Exchange, ...]
    if shard.tp == 1:
        exchanges = ()
    elif shard.sequence_parallel or shard.tp_rows > 1:
        exchanges = (
            Exchange("reduce_scatter", shard.feature_group, nbytes),
            Exchange("all_gather", shard.feature_group, nbytes, backward=True),
        )
    else:
        exchanges = (Exchange("all_reduce", shard.feature_group, nbytes),)

    weights = vocab * model.hidden // shard.tp
    copy_rows = elementwise(elements, COPY_BYTES)
    accumulate = elementwise(weights, _DENSE_GRADIENT_BYTES, "accumulation")
    return Layer(
        name="embedding",
        forward=(copy_rows,),
        backward=(copy_rows.times(_LOOKUP_BACKWARD_KERNELS), accumulate),
        parameters=weights,
        exchanges=exchanges,
    )


def _learned_positions(model: Model, shard: Shard) -> Layer:
    elements = shard.tokens * model.hidden
    add = (elementwise(elements, BINARY_OP_BYTES / _POSITION_KERNELS).times(_POSITION_KERNELS),)
    positions = model.positions or shard.sequence
    return Layer(name="positions", forward=add, backward=add, parameters=positions * model.hidden)


def head(model: Model, training: Training, shard: Shard, vocab: int) -> list[Layer]:
    if model.image_size:  # only the class token is classified, by every GPU alike
        rows = shard.samples
        classes = model.classes
        output_shard = Shard(shard.sequence)
    else:
        rows = shard.tokens
        classes = vocab
        output_shard = shard
    shape = Projection("logits", model.hidden, classes, "columns", bias=model.image_size > 0)
    output = linear(output_shard, Linear(shape, training.half, rows))
    if model.tied:
        output = structs.replace(output, parameters=0)
    logits = rows * classes // output_shard.tp_columns
    return [norm("final_norm", model, training, shard), output, _loss(logits, training, output_shard)]


def joining_next_token(model: Model, training: Training, shard: Shard) -> list[Layer]:
    """Multi-token prediction makes its block's input from the last state and the next token's embedding."""
    shape = Projection("join", 2 * model.hidden, model.hidden, "columns")
    return [
        norm("state_norm", model, training, shard),
        norm("embedding_norm", model, training, shard),
        linear(shard, Linear(shape, training.linear_precision, shard.tokens)),
    ]


def _loss(logits: int, training: Training, shard: Shard) -> Layer:
    exchanges: tuple[Exchange, ...] = ()
    if shard.tp > 1:
        # A token's largest logit, its label's logit and its sum of exponentials are each reduced over the vocabulary.
        exchanges = (Exchange("all_reduce", shard.feature_group, FLOAT_BYTES * shard.tokens, count=3),)
    scratch_per_logit = HALF_BYTES  # the logits themselves
    if not training.fused_loss:
        scratch_per_logit += 2 * FLOAT_BYTES  # PyTorch's own cross-entropy makes two gradients; others work in place
    copy_logits = elementwise(logits, COPY_BYTES)
    return Layer(
        name="loss",
        forward=(copy_logits.times(_LOSS_FORWARD_KERNELS),),
        backward=(copy_logits.times(_LOSS_BACKWARD_KERNELS),),
        stored_bytes=FLOAT_BYTES * logits,  # the softmax
        scratch_bytes=scratch_per_logit * logits,
        exchanges=exchanges,
    )
