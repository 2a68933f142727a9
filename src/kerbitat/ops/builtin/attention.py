"""Scaled dot-product attention, under the backend that the target would choose."""

from math import ceil
from typing import Any, NamedTuple

from kerbitat.gpus import architecture
from kerbitat.ops.builtin.attention_backends import BACKENDS, EFFICIENT_SHARES_KEYS, Attention, Backend, choose_backend
from kerbitat.ops.builtin.matmul import matmul_part
from kerbitat.ops.builtin.pointwise import MULTIPLY, pointwise_part
from kerbitat.ops.layouts import stored_bytes
from kerbitat.ops.parts import TILE, TILE_BYTES_PER_CYCLE, Part, Target, features_of, fill
from kerbitat.ops.registry import arguments_of, define
from kerbitat.ops.spec import Arguments, Autocast, NoShapesError, ShowsBatch
from kerbitat.precision import FP32, FP64, TF32
from kerbitat.record import Tensor, make_call

_WIDTH_TILE = 64
_EXPONENTIALS_PER_CYCLE = 16  # of one SM. Backward has about twice the work for each score.
_AMPERE_HALF_FLOPS_PER_CYCLE = 2048
# Chosen: what a later SM makes of Ampere's instructions, with operands of 16 bits and of 32.
_OUTDATED_HALF_FLOPS_PER_CYCLE = 2560
_OUTDATED_FLOAT_FLOPS_PER_CYCLE = 400
# For fp32's accuracy, the efficient kernel makes each product from three in TF32, at half of fp16's rate.
_HALF_FLOPS_PER_FLOAT_FLOP = 6
_BACKWARD_LAUNCHES = 3
# Bytes for each score in the unfused form, which is all float32.
_FLOAT_BYTES = 4
_UNFUSED_FORWARD_BYTES = 9  # two sets of scores and a mask
_UNFUSED_BACKWARD_BYTES = 8  # two gradients


class _Kernel(NamedTuple):
    backend: Backend | None  # None: PyTorch has yet to choose
    heads_first: bool = True


def _heads_first(tensor: Tensor, kernel: _Kernel) -> Tensor:
    if len(tensor.shape) != 4 and kernel.backend:
        raise NoShapesError  # packed sequences, whose lengths the trace does not hold
    outer, inner, width = (1, 1, *tensor.shape)[-3:]
    batch = tensor.numel // max(1, outer * inner * width)
    return Tensor((batch, outer, inner, width) if kernel.heads_first else (batch, inner, outer, width), tensor.dtype)


def _attention_of(op: Arguments) -> Attention:
    query, key, value = (_heads_first(op.tensor(name), op.spec.variant) for name in ("input", "key", "value"))
    mask = op.optional_tensor("mask") if op.has("mask") else None
    dropout = op.value("dropout")
    return Attention(
        query,
        key,
        value,
        mask=mask if mask and mask.shape else None,
        dropout=dropout if isinstance(dropout, int | float) else 0.0,
        causal=bool(op.value("causal")),
        is_backward=op.spec.is_backward,
        is_training=op.spec.is_backward or len(op.call.outputs) > 1,  # The second output is what backward needs.
    )


def recorded_backend(op: Arguments) -> Backend | None:
    kernel: _Kernel = op.spec.variant
    return kernel.backend


def backend_on(op: Arguments, target: Target) -> Backend:
    recorded = recorded_backend(op)
    if recorded and target.as_recorded:
        return recorded
    attention = _attention_of(op)
    release = target.settings.torch_version
    if recorded == "efficient" and attention.shares_keys:  # which shows the release, where the trace does not name it
        release = max(release, EFFICIENT_SHARES_KEYS)
    if recorded:  # A trace does not tell whether its forward pass trains, and both passes have to get one backend.
        return choose_backend(attention._replace(is_training=False), target.gpu, release)
    if not _can_be_fused(op):
        return "math"
    listed = op.value("allowed_backends")
    return choose_backend(attention, target.gpu, release, listed if isinstance(listed, tuple) else BACKENDS)


def _can_be_fused(op: Arguments) -> bool:
    inputs = [op.tensor(name) for name in ("input", "key", "value")]
    strided = (tensor for tensor in (*inputs, *op.tensors("mask")) if tensor.strides and tensor.shape[-1] != 1)
    rows_are_dense = all(tensor.strides and tensor.strides[-1] == 1 for tensor in strided)
    return rows_are_dense and all(len(tensor.shape) == 4 for tensor in inputs)


def fused_part(attention: Attention, backend: Backend, target: Target) -> Part:
    query, key, value = attention.query, attention.key, attention.value
    is_backward = attention.is_backward
    is_triangular = attention.causal and attention.queries > 1
    unmasked = 1 - min(attention.queries, attention.keys) / (2 * attention.keys) if is_triangular else 1.0
    scores = attention.scores * unmasked

    # Backward makes the scores again and four gradients: five matmuls, to the forward's two.
    forward_depth = attention.width + attention.value_width
    flops = 2 * scores * (2 * forward_depth + attention.width if is_backward else forward_depth)
    result_bytes = query.nbytes * attention.value_width / attention.width
    nbytes = (query.nbytes + key.nbytes + value.nbytes + result_bytes) * (2 if is_backward else 1)
    nbytes += stored_bytes(attention.mask) if attention.mask else 0
    cycles = scores * (2 if is_backward else 1) / _EXPONENTIALS_PER_CYCLE + nbytes / TILE_BYTES_PER_CYCLE
    tiles = attention.rows * ceil((attention.keys if is_backward else attention.queries) / TILE)

    # PyTorch's own kernels issue Ampere's instructions, which a later SM runs little faster.
    half_rate = architecture(target.gpu.compute_capability).half_flops_per_cycle
    is_outdated = backend != "cudnn" and half_rate > _AMPERE_HALF_FLOPS_PER_CYCLE
    precision = target.precision(query.dtype, allows_tf32=True)
    if precision is TF32:
        issuing_cycles = flops / min(half_rate / _HALF_FLOPS_PER_FLOAT_FLOP, _OUTDATED_FLOAT_FLOPS_PER_CYCLE)
    else:
        issuing_cycles = flops / _OUTDATED_HALF_FLOPS_PER_CYCLE if is_outdated else 0.0

    sizes = {
        "rows": attention.rows,
        "queries": attention.queries,
        "keys": attention.keys,
        "width": attention.width,
        "itemsize": query.itemsize,
        "sharing": attention.heads / attention.key_heads,
    }
    features = features_of(
        [backend, precision.feature],
        sizes,
        backward=is_backward,
        causal=attention.causal,
        masked=attention.mask is not None,
        dropout=attention.dropout > 0,
        outdated=is_outdated,
        query_fill=fill(attention.queries, TILE),
        key_fill=fill(attention.keys, TILE),
        width_fill=fill(attention.width, _WIDTH_TILE),
    )
    return Part(
        "attention",
        features,
        nbytes,
        cycles,
        blocks=tiles,
        flops=flops,
        precision=precision,
        tiles=tiles,
        tile_flops=flops / tiles,
        launches=_BACKWARD_LAUNCHES if is_backward else 1,
        fixed_cycles=issuing_cycles,
    )


def _unfused_parts(attention: Attention, target: Target) -> list[Part]:
    """PyTorch's math backend, which works in fp32 and writes the scores out."""
    dtype = FP64.dtype if attention.query.dtype == FP64.dtype else FP32.dtype

    def for_each_head(rows: int, columns: int) -> Tensor:
        return Tensor((attention.rows, rows, columns), dtype)

    queries, keys, width = attention.queries, attention.keys, attention.width
    scores = for_each_head(queries, keys)
    precision = target.cublas_precision(dtype)
    products = [
        matmul_part(for_each_head(queries, width), for_each_head(width, keys), precision, target),
        matmul_part(scores, for_each_head(keys, width), precision, target),
    ]

    passes_over_scores = 1 + (attention.dropout > 0)
    if attention.is_backward:
        products = [part._replace(repeats=2) for part in products]
        products.append(pointwise_part(MULTIPLY, [scores, scores]))  # the gradient by the probabilities
        softmax = arguments_of(make_call("aten::_softmax_backward_data", scores, scores, -1))
    else:
        passes_over_scores += 1  # to guard rows that are all masked
        passes_over_scores += attention.causal or attention.mask is not None
        softmax = arguments_of(make_call("aten::_softmax", scores, -1))
    assert softmax.spec.parts is not None
    return [
        *products,
        *softmax.spec.parts(softmax, target),
        pointwise_part(MULTIPLY, [scores])._replace(repeats=passes_over_scores),
        pointwise_part(MULTIPLY, [for_each_head(2 * (queries + keys), width)]),  # casting and scaling the inputs
    ]


def _attention(op: Arguments, target: Target) -> list[Part]:
    attention = _attention_of(op)
    if not attention.query.numel or not attention.key.numel:
        return []
    backend = backend_on(op, target)
    return _unfused_parts(attention, target) if backend == "math" else [fused_part(attention, backend, target)]


def _kept_for_backward(op: Arguments, target: Target) -> int:
    """The unfused form keeps its probabilities, and with dropout also the mask and what is left of them."""
    attention = _attention_of(op)
    if not attention.is_training or backend_on(op, target) != "math":
        return 0
    return attention.scores * (_UNFUSED_FORWARD_BYTES if attention.dropout else _FLOAT_BYTES)


def _workspace(op: Arguments, target: Target) -> int:
    attention = _attention_of(op)
    if backend_on(op, target) == "math":
        keys_and_values = attention.rows * attention.keys * (attention.width + attention.value_width)
        input_bytes = _FLOAT_BYTES * (attention.query.numel + keys_and_values)
        if attention.is_backward:
            return input_bytes + attention.scores * _UNFUSED_BACKWARD_BYTES
        return input_bytes + attention.scores * _UNFUSED_FORWARD_BYTES - _kept_for_backward(op, target)
    if not attention.is_backward:
        return 0
    # The query's gradient is summed in fp32, and shared keys and values first get a gradient for each head.
    sharing = attention.heads // attention.key_heads
    shared_bytes = 2 * sharing * attention.key.nbytes if sharing > 1 else 0
    return _FLOAT_BYTES * attention.query.numel + shared_bytes


_ATTENTION: dict[str, Any] = {
    "family": "attention",
    "parts": _attention,
    "host": "attention",
    "autocast": Autocast.LOWER,
}
_FORWARD = _ATTENTION | {"shows_batch": ShowsBatch.ATTENTION}
_BACKWARD = _ATTENTION | {"is_backward": True}

# A dry run records the call as it was made, since the choice depends on the GPU. It adds the last argument, and its
# own op for the backward pass.
_UNCHOSEN: dict[str, Any] = {
    "arguments": "input key value mask dropout causal _ _ allowed_backends",
    "variant": _Kernel(None),
    "workspace": _workspace,
}
define("scaled_dot_product_attention", kept_for_backward=_kept_for_backward, **_UNCHOSEN, **_FORWARD)
define("scaled_dot_product_attention_backward", **_UNCHOSEN, **_BACKWARD)


def _chosen(name: str, kernel: _Kernel, options: str) -> None:
    define(name, arguments=f"input key value {options}", variant=kernel, **_FORWARD)


def _chosen_backward(name: str, kernel: _Kernel, options: str) -> None:
    define(name, arguments=f"gradient input key value {options}", variant=kernel, **_BACKWARD)


_chosen("_scaled_dot_product_flash_attention", _Kernel("flash"), "dropout causal")
_chosen("_scaled_dot_product_efficient_attention", _Kernel("efficient"), "mask _ dropout causal")
_chosen("_scaled_dot_product_cudnn_attention", _Kernel("cudnn"), "mask _ dropout causal")
_chosen("_flash_attention_forward", _Kernel("flash", heads_first=False), "_ _ _ _ dropout causal")
_chosen("_efficient_attention_forward", _Kernel("efficient", heads_first=False), "mask _ _ _ _ dropout causal")
_chosen("_cudnn_attention_forward", _Kernel("cudnn"), "mask _ _ _ _ _ dropout causal")

_chosen_backward("_scaled_dot_product_flash_attention_backward", _Kernel("flash"), "_ _ _ _ _ _ dropout causal")
_chosen_backward(
    "_scaled_dot_product_efficient_attention_backward", _Kernel("efficient"), "mask _ _ _ _ dropout _ causal"
)
_chosen_backward(
    "_scaled_dot_product_cudnn_attention_backward _cudnn_attention_backward",
    _Kernel("cudnn"),
    "_ _ _ _ mask _ _ _ _ dropout causal",
)
_chosen_backward("_flash_attention_backward", _Kernel("flash", heads_first=False), "_ _ _ _ _ _ dropout causal")
_chosen_backward(
    "_efficient_attention_backward", _Kernel("efficient", heads_first=False), "mask _ _ _ _ _ _ dropout _ _ causal"
)
