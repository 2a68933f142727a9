"""The part for a kernel that works along the rows of a tensor, as norms, reductions, scans and sorts do."""

from kerbitat.ops.layouts import has_no_gaps
from kerbitat.ops.parts import Part, alignment, features_of, streaming_part
from kerbitat.precision import BF16
from kerbitat.record import Tensor

_SHORT_ROW = 1024  # up to which one warp can hold a row
_ELEMENTS_PER_SHARED_BLOCK = 2048
_FEWEST_ELEMENTS_PER_BLOCK = 256


def row_parts(
    tags: list[str], x: Tensor, length: int, passes: float, inner: int = 1, shares_rows: bool = False, **flags: float
) -> list[Part]:
    """`x` as rows of `length` elements that lie `inner` apart, read or written `passes` times in all.

    A block takes whole rows, unless the kernel `shares_rows` out among blocks.
    """
    if not x.numel:
        return []
    rows = x.numel / length
    features = features_of(
        tags,
        {"elements": x.numel, "itemsize": x.itemsize, "length": length, "rows": rows, "inner": max(1, inner)},
        strided=inner > 1,
        aligned=alignment(inner if inner > 1 else length),
        dense=has_no_gaps(x),
        bfloat16=x.dtype == BF16.dtype,
        short=length <= _SHORT_ROW,
        **flags,
    )
    blocks = x.numel / _ELEMENTS_PER_SHARED_BLOCK if shares_rows else min(rows, x.numel / _FEWEST_ELEMENTS_PER_BLOCK)
    return [streaming_part("rows", features, x.nbytes * passes, blocks)._replace(flops=x.numel * passes)]


def with_more_cycles(parts: list[Part], cycles: float) -> list[Part]:
    return [part._replace(cycles=part.cycles + cycles) for part in parts]
