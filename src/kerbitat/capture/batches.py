"""Warnings for a recorded batch that is not the one its script states."""

from collections.abc import Collection


def accumulated(batch: int, passes: int) -> list[str]:
    if passes < 2:
        return []
    return [
        f"The batch of {batch:,} is the total of {passes:,} passes through the model, as in gradient accumulation. "
        f"--batch and --max-batch are totals too: divide them by {passes:,} for the batch of one pass."
    ]


def uneven(lengths: Collection[int], has_seen_all: bool) -> list[str]:
    """Of the sequence lengths in the batches that were seen."""
    if len(lengths) < 2 or has_seen_all:
        return []
    return [
        f"The batches that were seen had {min(lengths):,} to {max(lengths):,} tokens a sample. A longer one takes more "
        "time and memory: pad to the greatest length to see whether all will fit."
    ]
