"""Gathers and scatters. How often indices collide depends on the data, and is ignored."""

from typing import Any

from kerbitat.ops.builtin.steps import into_zeros, on_a_copy
from kerbitat.ops.layouts import stored_bytes
from kerbitat.ops.parts import ELEMENTS_PER_BLOCK, Part, Target, features_of, streaming_part
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, Autocast, Fusion, NoShapesError, ShowsBatch
from kerbitat.record import Tensor


def _moved(tag: str, elements: int, data: Tensor, indices: tuple[Tensor, ...]) -> list[Part]:
    """So many elements of `data`, each read once and written once."""
    if not elements:
        return []
    distinct_indices = max((stored_bytes(index) // index.itemsize for index in indices), default=elements)
    elements_per_index = elements / max(1, distinct_indices)
    features = features_of([tag], {"elements": elements, "itemsize": data.itemsize, "length": elements_per_index})
    nbytes = 2 * elements * data.itemsize + sum(map(stored_bytes, indices))
    return [streaming_part("rows", features, nbytes, elements / ELEMENTS_PER_BLOCK)]


def _one_for_each_index(op: Arguments, target: Target) -> list[Part]:
    index = op.tensor("index")
    return _moved(op.spec.variant, index.numel, op.tensor("input"), (index,))


def _select(op: Arguments, target: Target) -> list[Part]:
    data = op.tensor("input")
    index = op.tensor("index")
    slice_elements = data.numel // (data.shape or (1,))[op.integer("dim")]
    return _moved("gather", slice_elements * index.numel, data, (index,))


def _sized_by_result(op: Arguments, target: Target) -> list[Part]:
    indices = op.tensors("index") if op.has("index") else ()
    return _moved("gather", op.output().numel, op.output(), indices)


def _embedding(op: Arguments, target: Target) -> list[Part]:
    return _moved("gather", op.output().numel, op.output(), op.tensors("input"))


def _scatter_slices(op: Arguments, target: Target) -> list[Part]:
    index = op.tensor("index")
    source = op.optional_tensor("source") or index
    return _moved("scatter", source.numel, op.tensor("input"), (index,))


def _put(op: Arguments, target: Target) -> list[Part]:
    values = op.tensor("source")
    indices = op.tensors("index")
    if not indices:
        raise NoShapesError
    elements = max(values.numel, *(index.numel for index in indices))
    return _moved("sorted scatter" if op.value("accumulate") else "scatter", elements, values, indices)


def _embedding_backward(op: Arguments, target: Target) -> list[Part]:
    gradient = op.tensor("gradient")
    return _moved("sorted scatter", gradient.numel, gradient, (op.tensor("index"),))


_INDEXING: dict[str, Any] = {"family": "indexing"}
_WINDOW = _INDEXING | {"fusion": Fusion.WINDOW}

define("gather", arguments="input _ index", variant="gather", parts=_one_for_each_index, **_WINDOW)
define("index_select", arguments="input dim index", parts=_select, **_WINDOW)
define(
    "embedding",
    arguments="weight input",
    parts=_embedding,
    weights="weight",
    shows_batch=ShowsBatch.TOKENS,
    **_WINDOW,
)
define(
    "embedding_dense_backward",
    arguments="gradient index",
    is_backward=True,
    parts=_embedding_backward,
    lowering=into_zeros,
    **_INDEXING,
)

_BY_RESULT = _INDEXING | {"arguments": "input index", "parts": _sized_by_result}
define("index _unsafe_index", fusion=Fusion.WINDOW, **_BY_RESULT)
define("take repeat_interleave bucketize isin bincount masked_scatter", fusion=Fusion.POINTWISE, **_BY_RESULT)
define("grid_sampler_2d", fusion=Fusion.POINTWISE, autocast=Autocast.WIDEST, **_BY_RESULT)
define("searchsorted", **_BY_RESULT)
define("masked_select", waits_for_gpu=True, **_BY_RESULT)

_WITHOUT_INDEX = _INDEXING | {"parts": _sized_by_result}
define("col2im histc randperm unfold_backward", fusion=Fusion.POINTWISE, **_WITHOUT_INDEX)
define("im2col", arguments="input", fusion=Fusion.POINTWISE, shows_batch=ShowsBatch.PATCHES, **_WITHOUT_INDEX)
define("nonzero", waits_for_gpu=True, **_WITHOUT_INDEX)

_SCATTER = _INDEXING | {"arguments": "input _ index source", "lowering": on_a_copy}
_ELEMENTS = _SCATTER | {"variant": "scatter", "parts": _one_for_each_index, "fusion": Fusion.POINTWISE}
define("scatter scatter_reduce", **_ELEMENTS)
define("scatter_add", autocast=Autocast.WIDEST, **_ELEMENTS)
define("index_add index_copy index_fill", parts=_scatter_slices, fusion=Fusion.WINDOW, **_SCATTER)

_PUT = _INDEXING | {"arguments": "input index source accumulate", "parts": _put}
define("index_put", lowering=on_a_copy, autocast=Autocast.WIDEST, **_PUT)
define("_index_put_impl", **_PUT)

_LABELS = _INDEXING | {
    "variant": "labels",
    "parts": _one_for_each_index,
    "autocast": Autocast.FLOAT32,
    "fusion": Fusion.POINTWISE,
}
define("nll_loss_forward nll_loss2d_forward", arguments="input index", **_LABELS)
define(
    "nll_loss_backward nll_loss2d_backward",
    arguments="gradient input index",
    is_backward=True,
    lowering=into_zeros,
    **_LABELS,
)
