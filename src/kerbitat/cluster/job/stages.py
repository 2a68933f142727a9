"""How a pipeline's stages share the blocks.

The model is cut into pp × interleave chunks, in its own order. Stage i holds the chunks i, i + pp, i + 2 pp and so on.
"""

from collections import Counter
from itertools import accumulate, pairwise

from kerbitat.cluster.job.layout import Layout
from kerbitat.cluster.job.tables import Job
from kerbitat.common.integers import ceil_div

_BLOCKS_FOR_MTP = 2  # chosen: each of its layers is a block, and the head once more


def blocks_by_chunk(job: Job, layout: Layout) -> list[int]:
    """Only the first and the last can be empty, and then hold just the embedding or the head."""
    if layout.given_end_stages:
        return _with_given_ends(job.model.layers, layout)
    chunks = layout.pp * layout.interleave
    counts = [ceil_div(job.model.layers, chunks)] * chunks
    surplus = sum(counts) - job.model.layers
    for chunk in _chunks_to_relieve(chunks, counts[0], job.training.mtp_layers)[:surplus]:
        counts[chunk] -= 1
    return counts


def _chunks_to_relieve(chunks: int, blocks_each: int, mtp_layers: int) -> list[int]:
    """In the order in which they get a block fewer. The head and the embedding are work too."""
    last = chunks - 1
    from_last = 1 + min(_BLOCKS_FOR_MTP * mtp_layers, blocks_each - 1)
    from_the_ends_inward = sorted(range(1, last), key=lambda chunk: min(chunk, last - chunk))
    return [*[last] * from_last, 0, *from_the_ends_inward]


def _with_given_ends(layers: int, layout: Layout) -> list[int]:
    given = layout.given_end_stages
    other_stages = layout.pp - len(given)
    by_stage = [(layers - sum(given)) // max(1, other_stages)] * layout.pp
    if layout.first_stage_layers is not None:
        by_stage[0] = layout.first_stage_layers
    if layout.last_stage_layers is not None:
        by_stage[-1] = layout.last_stage_layers

    counts = []
    for turn in range(layout.interleave):
        for stage, blocks in enumerate(by_stage):
            each, left_over = divmod(blocks, layout.interleave)
            rank = layout.interleave - 1 - turn if stage == 0 else turn  # The chunks at the model's ends come last.
            counts.append(each + (rank < left_over))
    return counts


def blocks_by_stage(job: Job, layout: Layout) -> list[list[int]]:
    """How many each stage has of each kind in `Model.block_counts`."""
    model = job.model
    found: list[Counter] = [Counter() for _ in range(layout.pp)]
    bounds = accumulate(blocks_by_chunk(job, layout), initial=0)
    for chunk, (start, end) in enumerate(pairwise(bounds)):
        found[chunk % layout.pp].update(model.blocks[start:end])
    return [[counts[block] for block in model.block_counts] for counts in found]
