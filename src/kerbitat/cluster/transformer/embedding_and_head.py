"""The layers before the first block and after the last: of a language model, or of a vision transformer."""

from msgspec import structs

from kerbitat.cluster.job.tables import Training
from kerbitat.cluster.transformer import kernels
from kerbitat.cluster.transformer.block import norm
from kerbitat.cluster.transformer.description import Model
from kerbitat.cluster.transformer.kernels import sweep
from kerbitat.cluster.transformer.layer import HALF_BYTES, Exchange, Layer, Shard
from kerbitat.cluster.transformer.linear import Linear, linear


def padded_vocab(vocab: int, tp: int) -> int:
    """Where a GPU's share would be uneven or misaligned, Megatron-LM pads it to a multiple of 128."""
    return vocab if vocab % (8 * tp) == 0 else -(-vocab // (128 * tp)) * 128 * tp


def embedding(model: Model, training: Training, shard: Shard, vocab: int) -> list[Layer]:
    elements = shard.tokens * model.hidden
    if model.image_size:
        pixels, rows = model.channels * model.patch_size**2, shard.samples * model.patches
        forward, (_, weight_gradient) = kernels.products(1, rows, pixels, model.hidden, training.half)
        weights = (pixels + 2) * model.hidden  # with the bias and the class token
        first = Layer(
            name="patches",
            forward=forward,
            backward=(weight_gradient,),
            parameters=weights,
            stored_bytes=rows * pixels * HALF_BYTES,
        )
    else:
        weights = vocab * model.hidden // shard.tp
        # Each GPU looks up its own rows of the table, and the group sums what they found.
        group, nbytes = "tp_row" if shard.tp_rows > 1 else "tp", elements * HALF_BYTES
        if shard.sequence_parallel or shard.tp_rows > 1:
            sums = [Exchange("reduce_scatter", group, nbytes), Exchange("all_gather", group, nbytes, True)]
        else:
            sums = [Exchange("all_reduce", group, nbytes)]
        first = Layer(
            name="embedding",
            forward=(sweep(elements, 4),),
            backward=(sweep(elements, 4).times(2), sweep(weights, 12, "accumulation")),  # the gradient is dense
            parameters=weights,
            exchanges=tuple(sums) if shard.tp > 1 else (),
        )
    if model.rotary:
        return [first]
    table = (model.positions or shard.sequence) * model.hidden
    add = (sweep(elements, 3).times(2),)
    return [first, Layer(name="positions", forward=add, backward=add, parameters=table)]


def head(model: Model, training: Training, shard: Shard, vocab: int) -> list[Layer]:
    if model.image_size:  # only the class token is classified, by every GPU alike
        logits = shard.samples * model.classes
        shape = Linear("logits", model.hidden, model.classes, True, True, training.half, shard.samples)
        output = linear(Shard(shard.sequence), shape)
    else:
        logits = shard.tokens * vocab // shard.tp_columns
        output = linear(shard, Linear("logits", model.hidden, vocab, True, False, training.half, shard.tokens))
    # A token's largest logit, its label's logit and its sum of exponentials are each reduced over the vocabulary.
    sums = (Exchange("all_reduce", "tp_row" if shard.tp_rows > 1 else "tp", 4 * shard.tokens, count=3),)
    loss = Layer(
        name="loss",
        forward=(sweep(logits, 4).times(4),),
        backward=(sweep(logits, 4).times(3),),
        stored_bytes=4 * logits,  # the softmax, in fp32
        # The 16-bit logits; PyTorch's own cross-entropy also makes two fp32 gradients, where others work in place.
        scratch_bytes=(2 if training.fused_loss else 10) * logits,
        exchanges=sums if shard.tp > 1 and model.vocab else (),
    )
    if model.tied:
        output = structs.replace(output, parameters=0)
    return [norm("final_norm", model, training, shard), output, loss]
