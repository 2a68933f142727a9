"""The core of attention, fused or not, whole or under context parallelism."""

from kerbitat.cluster.job.tables import Training
from kerbitat.cluster.transformer import kernels
from kerbitat.cluster.transformer.description import Model
from kerbitat.cluster.transformer.kernels import Passes, sweep
from kerbitat.cluster.transformer.layer import HALF_BYTES, Exchange, Layer, Shard

ATTENTION = "attention"  # the layer that `recompute = "attention"` repeats


def attention(model: Model, training: Training, shard: Shard) -> Layer:
    """Its output is put down to the next layer, since recomputing attention does not free it."""
    heads, kv_heads, cp = model.heads // shard.tp_columns, model.kv_heads // shard.tp_columns, shard.cp
    query, key = (shard.tokens * count * model.head_dim for count in (heads, kv_heads))  # elements on this GPU
    stored = 4.0 * shard.tokens * heads  # a fused kernel keeps one log-sum-exp for each row
    exchanges: tuple[Exchange, ...] = ()
    cudnn = not shard.eager if training.cudnn_attention is None else training.cudnn_attention

    def fused(shape: tuple[int, int, int, int], kv_heads: int, keys: int, causal: bool) -> Passes:
        samples, heads, length, width = shape  # samples and heads cost alike: as one axis, more layouts share a price
        query = 1, samples * heads, length, width
        return kernels.fused_attention(query, samples * kv_heads, keys, causal, training.dropout, training.half, cudnn)

    if cp > 1 and shard.ring:
        # Its own keys come first. With an early and a late piece on each GPU, half of every other block is masked.
        own = shard.sequence // cp
        shape = (shard.samples, heads, own, model.head_dim)
        first, rest = (
            fused(shape, kv_heads, own, model.causal),
            fused(shape, kv_heads, own // (1 + model.causal), False),
        )
        forward = (*first[0], rest[0][0].times(cp - 1), sweep(query, 6).times(cp - 1))
        backward = (*first[1], rest[1][0].times(cp - 1), sweep(query + 2 * key, 6).times(cp - 1))
        nbytes = 2 * key * HALF_BYTES  # backward, the gradients of keys and values go round with them
        exchanges = tuple(
            Exchange("send_recv", "cp", nbytes * (1 + back), back, cp - 1, True) for back in (False, True)
        )
    else:
        shape = (shard.samples, heads // cp, shard.sequence, model.head_dim)
        if training.attention == "flash":
            forward, backward = fused(shape, kv_heads // cp, shard.sequence, model.causal)
        else:
            forward, backward = _unfused(shape, training)
            stored = shard.tokens * heads * shard.sequence * (5.0 if training.dropout else 2.0)
        if cp > 1:  # queries, keys and values trade their piece of the sequence for a few heads, and the output back
            exchanges = tuple(
                Exchange("all_to_all", "cp", elements * HALF_BYTES, back, 2)
                for back in (False, True)
                for elements in (query, key)
            )
            reorder = sweep((query + key) / 2, 8).times(4)
            forward, backward = (*forward, reorder), (*backward, reorder)
    if shard.eager or training.attention == "unfused":  # the gradients of the three inputs are joined
        backward = (*backward, sweep(query + 2 * key, 4))
    return Layer(name=ATTENTION, forward=forward, backward=backward, stored_bytes=stored, exchanges=exchanges)


def _unfused(shape: tuple[int, int, int, int], training: Training) -> Passes:
    """Two batched products around a masked softmax. Every score is computed and written out, masked or not."""
    samples, heads, length, width = shape
    groups, scores = samples * heads, samples * heads * length**2
    copy = (sweep(groups * length * width, 4),)
    dropout = (sweep(scores, 5),) * training.dropout
    steps = (
        kernels.products(groups, length, width, length, training.half),
        kernels.softmax(groups * length, length, training.half),
        (dropout, dropout),
        kernels.products(groups, length, length, width, training.half),
        (copy, copy),
    )
    return sum((forward for forward, _ in steps), ()), sum((backward for _, backward in steps), ())
