"""The kernels that torch.compile generates, as a dry run describes them.

A call's tensors are the buffers that the kernel reads, and its outputs those that it writes. `shares` says how much of
each it touches. It works on rows of `length` elements, and in all on `spread` times the most that it touches of one
buffer. So the call stays true when a what-if resizes the buffers.
"""

from typing import NamedTuple

from kerbitat.ops.builtin.pointwise import LONGEST_RUN
from kerbitat.ops.layouts import stored_bytes
from kerbitat.ops.parts import ELEMENTS_PER_BLOCK, Part, Target, features_of, streaming_part
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, BatchAxis, NoShapesError

GENERATED = "inductor::kernel"

# Chosen: an SM's cycles for each, over its 128 lanes. A random number takes ten rounds of Philox.
_CYCLES = {"ops": 1 / 128, "special_functions": 1 / 16, "random_numbers": 1 / 2, "divisions": 1 / 32, "atomic": 1 / 4}
_STRIDED_CYCLES = 1 / 4
_CYCLES_TO_REDUCE_A_ROW = 16  # across the lanes of a warp


class KernelFacts(NamedTuple):
    """What does not change with the kernel's size. Amounts are for one of its elements."""

    ops: float
    loads: float
    special_functions: float  # divisions, logarithms and the like, by their cost in exponentials
    random_numbers: float
    reductions: float
    passes: int  # over each row
    strided: float  # accesses whose neighbours lie apart in memory
    indirect: float  # accesses by an index that is itself loaded
    atomic: float
    divisions: int  # in working out addresses
    across_rows: bool  # It reduces an outer axis.
    tiled: bool  # in two dimensions, for a transposition


def _number(op: Arguments, name: str) -> float:
    value = op.value(name)
    if not isinstance(value, int | float):
        raise NoShapesError
    return value


def _generated(op: Arguments, target: Target) -> list[Part]:
    shares = op.value("shares")
    if not isinstance(shares, tuple):
        raise NoShapesError
    buffers = list(zip((*op.tensors("reads"), *op.call.outputs), map(float, shares), strict=True))  # type: ignore[arg-type]
    nbytes = sum(stored_bytes(tensor) * share for tensor, share in buffers)
    elements = _number(op, "spread") * max((tensor.numel * share for tensor, share in buffers), default=0)
    if not elements or not nbytes:
        return []

    facts = {name: _number(op, name) for name in KernelFacts._fields}
    length = _number(op, "length")
    rows = elements / length
    is_coalesced = facts["tiled"] or facts["across_rows"]
    cycles_each = sum(facts[name] * cycles for name, cycles in _CYCLES.items())
    scattered = 0 if is_coalesced else facts["strided"]
    cycles_each += scattered * _STRIDED_CYCLES
    cycles_each += 0 if facts["across_rows"] else facts["reductions"] * _CYCLES_TO_REDUCE_A_ROW / length

    sizes = {"elements": elements, "bytes_each": nbytes / elements, "itemsize": 2, "run": LONGEST_RUN}
    sizes |= {"row": length, "work": 1 + facts["ops"], "loads": 1 + facts["loads"], "divisions": 1 + facts["divisions"]}
    sizes |= {"special": 1 + facts["special_functions"], "scattered": 1 + scattered}
    sizes |= {"reductions": 1 + facts["reductions"]}
    features = features_of(
        ["compiled", "generated", "plain"],
        sizes,
        uniform=True,
        rank=1,
        inputs=1,
        reduces=length > 1,
        rereads=facts["passes"] > 1,
        has_strided=facts["strided"] > 0,
        has_indirect=facts["indirect"] > 0,
        has_atomic=facts["atomic"] > 0,
        has_special=facts["special_functions"] > 0,
        across_rows=facts["across_rows"],
        tiled=facts["tiled"],
    )
    blocks = min(rows, elements / ELEMENTS_PER_BLOCK)  # A row is not shared among blocks.
    part = streaming_part("pointwise", features, nbytes, blocks)
    return [part._replace(cycles=part.cycles + elements * cycles_each)]


define(
    GENERATED,
    arguments=" ".join(("reads shares spread length", *KernelFacts._fields)),
    family="elementwise",
    parts=_generated,
    batch_axis=BatchAxis.ANY,
)
