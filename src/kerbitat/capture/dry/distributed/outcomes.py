"""What a collective leaves on this rank, if every rank has sent the same values."""

from collections.abc import Sequence

import torch
from torch import Tensor


def _reduced(values: Tensor, ranks: int, reduction: str) -> Tensor:
    if values.dtype is torch.bool:
        return values
    if reduction == "sum":
        return values * ranks
    return values**ranks if reduction == "product" else values


def _own_share(values: Tensor, rank: int, ranks: int) -> Tensor | None:
    return None if values.numel() % ranks else values.flatten().view(ranks, -1)[rank]


def _flat_outcomes(name: str, sent: list[Tensor], outputs: int, rank: int, ranks: int, reduction: str) -> list[Tensor]:
    """For lists of tensors, a collective either has one for each rank or runs once for each."""
    if name in ("all_reduce", "reduce"):
        return [_reduced(values, ranks, reduction) for values in sent]
    if name in ("all_gather", "gather"):
        if outputs == len(sent):
            return [values.flatten().repeat(ranks) for values in sent]
        return [values for values in sent for _ in range(ranks)]

    is_one_for_each_rank = len(sent) == ranks and (outputs == 1 or name == "all_to_all")
    shares = [sent[rank]] if is_one_for_each_rank else [_own_share(values, rank, ranks) for values in sent]
    own = [share for share in shares if share is not None]
    if name == "reduce_scatter":
        return [_reduced(values, ranks, reduction) for values in own]
    if name == "all_to_all":
        return own * ranks if is_one_for_each_rank else [values.repeat(ranks) for values in own]
    return own if name == "scatter" else []


def outcome_of(
    name: str, sent: list[Tensor], received: Sequence[Tensor], rank: int, ranks: int, reduction: str
) -> list[Tensor] | None:
    """The values of each of `received`, or None where this rank's own do not tell."""
    flat = _flat_outcomes(name, sent, len(received), rank, ranks, reduction)
    if [values.numel() for values in flat] != [tensor.numel() for tensor in received]:
        return None
    return [values.reshape(tensor.shape) for values, tensor in zip(flat, received, strict=True)]
