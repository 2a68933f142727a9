"""Rewriting the types of a call's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from msgspec import structs

from kerbitat.ops import LIBRARY_FAMILIES, Lowered, spec_of
from kerbitat.ops.builtin.copies import CAST, COPY_INTO
from kerbitat.precision import FP32, HALF_DTYPES
from kerbitat.record import DTYPE_BYTES, Allocation, Call, Tensor
from kerbitat.simulate.graph import WorkGraph
from kerbitat.simulate.shapes import inputs_of, tensors_of

FLOAT32 = FP32.dtype
AUTOCAST_DTYPES = (FLOAT32, *HALF_DTYPES)  # Autocast leaves all others alone.


def floats_of(call: Call) -> list[Tensor]:
    return [tensor for tensor in inputs_of(call) if tensor.dtype in AUTOCAST_DTYPES and not tensor.on_host]


def is_matrix_work(call: Call) -> bool:
    return bool(floats_of(call)) and Lowered(call).family in LIBRARY_FAMILIES


def is_cast_between_widths(call: Call) -> bool:
    if call.name not in (CAST, COPY_INTO):
        return False
    dtypes = {tensor.dtype for tensor in tensors_of(call) if not tensor.on_host}
    return FLOAT32 in dtypes and not dtypes.isdisjoint(HALF_DTYPES)


def with_dtypes(call: Call, dtypes: Sequence[str]) -> Call:
    """`dtypes` has one for each of its inputs, and then for each of its outputs."""
    remaining = iter(dtypes)

    def retyped(held: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(structs.replace(tensor, dtype=next(remaining)) for tensor in held)

    changed = Call(call.name, tuple(map(retyped, call.tensors)), call.values, retyped(call.outputs))
    name_in_dtype = spec_of(call.name).in_dtype
    first = changed.tensor(0)
    if name_in_dtype and first and first != call.tensor(0):
        return structs.replace(changed, name=name_in_dtype(first.dtype))
    return changed


def with_dtypes_by(call: Call, dtype_of: Callable[[Tensor], str]) -> Call:
    return with_dtypes(call, [dtype_of(tensor) for tensor in tensors_of(call)])


def stored_as(allocation: Allocation, dtype: str) -> Allocation:
    nbytes = allocation.nbytes * DTYPE_BYTES[dtype] // DTYPE_BYTES[allocation.dtype]
    return structs.replace(allocation, nbytes=nbytes, dtype=dtype)


def replace_half_dtypes(graph: WorkGraph, dtype: str) -> WorkGraph:
    """Whatever has 16 bits gets this type instead."""

    @cache
    def rewrite(call: Call) -> Call:
        changed = with_dtypes_by(call, lambda tensor: dtype if tensor.dtype in HALF_DTYPES else tensor.dtype)
        return structs.replace(changed, values=tuple(dtype if value in HALF_DTYPES else value for value in call.values))

    nodes = [structs.replace(node, call=rewrite(node.call)) if node.call else node for node in graph.nodes]
    allocations = [stored_as(one, dtype) if one.dtype in HALF_DTYPES else one for one in graph.allocations]
    return replace(graph, nodes=nodes, allocations=allocations)
