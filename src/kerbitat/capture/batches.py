"""Warnings for a recorded batch that is not the one its script states."""

from collections.abc import Collection

from kerbitat.notices import Notice, NoticeKind, Weight

_ACCUMULATED = NoticeKind(
    "accumulated_batch",
    Weight.REMARK,
    "The batch of {batch:,} is the total of {passes:,} passes through the model, as in gradient accumulation. --batch "
    "and --max-batch are totals too: divide them by {passes:,} for the batch of one pass.",
)
_UNEVEN = NoticeKind(
    "uneven_lengths",
    Weight.MAJOR,
    "The batches that were seen had {shortest:,} to {longest:,} tokens a sample. A longer one takes more time and "
    "memory: pad to the greatest length to see whether all will fit.",
)


def accumulated(batch: int, passes: int) -> list[Notice]:
    if passes < 2:
        return []
    return [_ACCUMULATED(batch=batch, passes=passes)]


def uneven(lengths: Collection[int], has_seen_all: bool) -> list[Notice]:
    """Of the sequence lengths in the batches that were seen."""
    if len(lengths) < 2 or has_seen_all:
        return []
    return [_UNEVEN(shortest=min(lengths), longest=max(lengths))]
