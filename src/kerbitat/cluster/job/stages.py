"""How a pipeline's stages share the blocks."""

from kerbitat.cluster.job.layout import Layout


def stage_layers(layers: int, x: Layout) -> tuple[int, int, int]:
    """The blocks of the first stage, of the fullest of those between, and of the last.

    Where they do not share out evenly, the last stage gets one fewer and then the first: they have more to do.
    """
    first, last = x.first_stage_layers, x.last_stage_layers
    given = [count for count in (first, last) if count is not None]
    rest, sharing = layers - sum(given), x.pp - len(given)
    each = -(-rest // (sharing * x.interleave)) * x.interleave if sharing else 0
    short = each * sharing - rest
    if last is None:
        last, short = each - (short > 0), short - 1
    return each - (short > 0) if first is None else first, each, last


def layers_by_stage(layers: int, x: Layout) -> list[int]:
    """Where more than the two ends are a block short, their neighbours are too."""
    first, middle, last = stage_layers(layers, x)
    counts = [first, *[middle] * (x.pp - 2), last][: x.pp]
    inward = sorted(range(1, x.pp - 1), key=lambda stage: min(stage, x.pp - 1 - stage))
    for stage in inward[: sum(counts) - layers]:
        counts[stage] -= 1
    return counts
