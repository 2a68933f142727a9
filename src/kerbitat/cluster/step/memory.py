"""Peak memory on each GPU, for mixed precision with Adam. The allocator's fragmentation is not counted."""

import numpy as np

from kerbitat.cluster.job.layout import RECOMPUTE
from kerbitat.cluster.step.candidates import Batch, Networks
from kerbitat.cluster.transformer.layer import HALF_BYTES
from kerbitat.cluster.transformer.whole_model import BLOCK, EMBEDDING, HEAD, SECTIONS
from kerbitat.cost.costs import Floats

KINDS = ("weights", "gradients", "optimizer", "activations", "temporaries")
GRADIENT_BYTES = 4  # they add up in fp32
OPTIMIZER_BYTES = 12  # fp32 weights and two moments


def memory_of(batch: Batch) -> Floats:
    """[N, KINDS] on the fullest stage."""
    x, holds = batch.layouts, batch.holds
    zero, units = x.sharding[:, None], batch.parameters.sum(-1)
    whole = np.einsum("nks,ns->nk", holds, units)
    shared = np.einsum("nks,ns->nk", holds, (batch.parameters / batch.replicas[:, None]).sum(-1))
    # FSDP shards the fp32 weights. Its 16-bit ones exist only for the two ends, the block at work and the next.
    gathered = np.einsum("nks,ns->nk", np.minimum(holds, 2), units)
    unreduced = np.minimum(
        GRADIENT_BYTES * (whole - shared), GRADIENT_BYTES * (np.minimum(holds, 1) * units[:, None]).max(-1)
    )
    stored, working = (
        values[batch.shard, :, x.recompute] for values in _activations(batch.networks, batch.job.model.hidden)
    )
    kinds = np.stack(
        [
            HALF_BYTES * np.where(zero == 3, gathered, whole),
            np.where(zero >= 2, GRADIENT_BYTES * shared + unreduced, GRADIENT_BYTES * whole),
            OPTIMIZER_BYTES * np.where(zero >= 1, shared, whole),
            np.einsum("nks,ns->nk", holds * _in_flight(batch), stored),
            ((holds > 0) * working[:, None]).max(-1),
        ],
        axis=-1,
    )
    return np.round(kinds[np.arange(len(kinds)), kinds.sum(-1).argmax(-1)])


def _activations(networks: Networks, hidden: int) -> tuple[Floats, Floats]:
    """[S, sections, ways to recompute]: what a micro-batch keeps, and what its backward pass needs besides."""
    made = networks.of_slots("stored_bytes")
    kept = (made * networks.of_slots("stores"))[..., None]
    stored, remade = networks.by_section(kept * ~networks.again), networks.by_section(kept * networks.again)
    stored[:, BLOCK, RECOMPUTE.index("full")] = [
        np.prod(shard.between(hidden)) * HALF_BYTES for shard in networks.shards
    ]
    scratch = networks.of_slots("scratch_bytes")
    scratch = np.where(np.isnan(scratch), made, scratch)
    largest = np.stack([(scratch * (networks.section == section)).max(1) for section in range(len(SECTIONS))], axis=1)
    return stored, remade + largest[..., None]


def _in_flight(batch: Batch) -> Floats:
    """[N, kinds of stage, sections]: the micro-batches that have gone forward and not yet back."""
    x, m = batch.layouts, batch.micro_batches[:, None]
    pp, chunks = x.pp[:, None], x.interleave[:, None]
    later = np.stack([x.pp - 1, np.where(x.pp > 2, x.pp - 2, x.pp - 1), 0 * x.pp], axis=-1)
    blocks = np.minimum(m, np.where(chunks > 1, (2 * later + (chunks - 1) * pp + 1) / chunks, later + 1))
    counts = np.empty((*blocks.shape, len(SECTIONS)))
    counts[..., EMBEDDING], counts[..., BLOCK], counts[..., HEAD] = blocks, blocks, 1
    return counts
