"""How a pipeline's stages share the blocks."""

from typing import NamedTuple

from kerbitat.cluster.common.integers import round_up
from kerbitat.cluster.job.layout import Layout


class StageBlocks(NamedTuple):
    first: int
    middle: int  # of the fullest stage between the two ends
    last: int


def blocks_by_kind_of_stage(layers: int, layout: Layout) -> StageBlocks:
    """Where they do not share out evenly, the last stage gets one fewer and then the first: they have more to do."""
    given = layout.given_end_stages
    free_blocks = layers - sum(given)
    free_stages = layout.pp - len(given)
    places = round_up(free_blocks, free_stages * layout.interleave) if free_stages else 0
    each = places // free_stages if free_stages else 0
    empty_places = places - free_blocks

    last = layout.last_stage_layers
    if last is None:
        last = each - 1 if empty_places > 0 else each
        empty_places -= 1
    first = layout.first_stage_layers
    if first is None:
        first = each - 1 if empty_places > 0 else each
    return StageBlocks(first, each, last)


def blocks_by_stage(layers: int, layout: Layout) -> list[int]:
    """Where more than the two ends are a block short, their neighbours are too."""
    blocks = blocks_by_kind_of_stage(layers, layout)
    if layout.pp == 1:
        return [blocks.first]
    last_stage = layout.pp - 1
    middle_stages = range(1, last_stage)
    counts = [blocks.first, *[blocks.middle] * len(middle_stages), blocks.last]
    surplus = sum(counts) - layers
    from_the_ends_inward = sorted(middle_stages, key=lambda stage: min(stage, last_stage - stage))
    for stage in from_the_ends_inward[:surplus]:
        counts[stage] -= 1
    return counts
