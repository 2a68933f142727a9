"""Softmax and the norms."""

from math import ceil, prod
from typing import Any, NamedTuple

from kerbitat.ops.builtin.rows import row_parts, with_more_cycles
from kerbitat.ops.builtin.steps import copied_bytes, in_format
from kerbitat.ops.layouts import is_channels_last
from kerbitat.ops.parts import Part, Target, fill
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, Autocast, Fusion, ShowsBatch
from kerbitat.precision import BF16
from kerbitat.record import Call, Tensor, make_call

_SERIAL_INNER = 64  # With rows further apart than this, a thread walks a whole row and waits for each load.
_SERIAL_ROWS_PER_BLOCK = 1024
_SERIAL_CYCLES_PER_ELEMENT = 400
# From PyTorch's source: a softmax keeps rows of these lengths in the registers of a block of this many threads.
_IN_REGISTERS = range(2049, 9217)
_REGISTER_BLOCK_THREADS = 1024
_CYCLES_PER_REGISTER = 0.3  # measured on Hopper, beyond moving the row: so few such blocks fit an SM that it waits
# Kernels that give every row or plane a block pay for the block, however little it holds.
_CYCLES_PER_ROW = 200
_CYCLES_PER_PLANE = 100
_LAYER_NORM_VECTOR = 4


def _passes(op: Arguments) -> int:
    """Forward reads and writes. Backward also reads a gradient."""
    return 3 if op.spec.is_backward else 2


def _softmax(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    shape = x.shape or (1,)
    dim = range(len(shape))[op.integer("dim", default=-1)]
    length = shape[dim]
    inner = prod(shape[dim + 1 :])
    widens = op.has("half_to_float") and op.value("half_to_float") is True
    is_serial = inner > _SERIAL_INNER
    flags = {"backward": op.spec.is_backward, "log": op.spec.variant == "log", "serial": is_serial}
    is_in_registers = length in _IN_REGISTERS and inner == 1 and not op.spec.is_backward
    tags = ["softmax", "in registers"] if is_in_registers else ["softmax"]
    parts = row_parts(tags, x, length, _passes(op) + widens, inner, False, **flags)
    if is_in_registers:
        registers = x.numel / fill(length, _REGISTER_BLOCK_THREADS)
        return [part._replace(fixed_cycles=registers * _CYCLES_PER_REGISTER) for part in parts]
    if not is_serial:
        return parts
    blocks = prod(shape[:dim]) * ceil(inner / _SERIAL_ROWS_PER_BLOCK)
    parts = with_more_cycles(parts, _SERIAL_CYCLES_PER_ELEMENT * blocks * length)
    return [part._replace(blocks=blocks) for part in parts]


def _layer_norm(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    length = prod(op.integers("normalized_shape", default=x.shape[-1:]))
    flags = {
        "backward": op.spec.is_backward,
        "rms": op.spec.variant == "rms",
        "vectors": length % _LAYER_NORM_VECTOR == 0,
    }
    parts = row_parts(["layer norm"], x, length, _passes(op), 1, False, **flags)
    return with_more_cycles(parts, x.numel // length * _CYCLES_PER_ROW)


def _group_norm(op: Arguments, target: Target) -> list[Part]:
    """The forward pass gives each group of a sample to one block, and the backward pass each channel."""
    x = op.tensor("input")
    length = prod(x.shape[2:]) if op.spec.is_backward else prod(x.shape[1:]) // op.integer("groups")
    return row_parts(["group norm"], x, length, _passes(op), backward=op.spec.is_backward)


def takes_statistics(op: Arguments) -> bool:
    """Of a batch or group norm. A frozen batch norm uses stored statistics."""
    if op.has("training"):
        return op.value("training") is not False
    return op.spec.is_backward or op.has("groups")


def _batch_norm(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    channels = x.shape[1]
    channels_last = is_channels_last(x) or len(x.shape) == 2
    has_block_per_plane = not channels_last and not takes_statistics(op)
    parts = row_parts(
        ["batch norm" if takes_statistics(op) else "frozen batch norm", op.spec.variant],
        x,
        length=x.numel // channels,
        passes=_passes(op),
        inner=channels if channels_last else 1,
        shares_rows=channels_last or has_block_per_plane,
        backward=op.spec.is_backward,
        area=prod(x.shape[2:]).bit_length(),
    )
    return with_more_cycles(parts, prod(x.shape[:2]) * _CYCLES_PER_PLANE) if has_block_per_plane else parts


def _images(op: Arguments) -> str:
    """The names of the arguments that are as large as the input."""
    return " ".join(name for name in op.spec.positions if name in ("input", "gradient", "saved"))


def _on_contiguous(op: Arguments) -> list[Call]:
    return in_format(op, _images(op), channels_last=False)


def _lower_softmax_backward(op: Arguments) -> list[Call]:
    """A kernel of its own first multiplies the gradient by the probabilities."""
    gradient = op.tensor("input")
    product = Tensor(gradient.shape, gradient.dtype)
    return [make_call("aten::mul", gradient, op.tensor("saved")), *_on_contiguous(op.with_tensor("input", product))]


def _product_bytes(op: Arguments, target: Target) -> int:
    return op.tensor("input").nbytes


def _in_inputs_format(op: Arguments) -> list[Call]:
    return in_format(op, _images(op), is_channels_last(op.tensor("input")))


def _lower_weight_norm(op: Arguments) -> list[Call]:
    """Each way sums over all but one axis of the weight, and then scales it."""
    weight = op.tensor("input")
    summed_dims = tuple(range(1, len(weight.shape)))
    return [make_call("aten::sum", weight, summed_dims, True), make_call("aten::mul", weight, 2)]


class _ByDtype(NamedTuple):
    """PyTorch gives batch norm to cuDNN in every type but bf16."""

    cudnn: str
    native: str

    def __call__(self, dtype: str) -> str:
        return self.native if dtype == BF16.dtype else self.cudnn


_NORM: dict[str, Any] = {"family": "normalisation", "fusion": Fusion.REDUCTION}
_CONTIGUOUS: dict[str, Any] = {"lowering": _on_contiguous, "workspace": copied_bytes}

_SOFTMAX = _NORM | {"parts": _softmax, "autocast": Autocast.FLOAT32_RESULT}
_SOFTMAX_FORWARD = _SOFTMAX | _CONTIGUOUS | {"arguments": "input dim half_to_float", "shows_batch": ShowsBatch.TOKENS}
_SOFTMAX_BACKWARD = _SOFTMAX | _CONTIGUOUS | {"arguments": "input saved dim", "is_backward": True}
define("_softmax", **_SOFTMAX_FORWARD)
define("_log_softmax", variant="log", **_SOFTMAX_FORWARD)
define("_safe_softmax", arguments="input dim", shows_batch=ShowsBatch.TOKENS, **_SOFTMAX)
define("_masked_softmax", arguments="input _ dim", **_SOFTMAX)
define(
    "_softmax_backward_data", **_SOFTMAX_BACKWARD | {"lowering": _lower_softmax_backward, "workspace": _product_bytes}
)
define("_log_softmax_backward_data", variant="log", **_SOFTMAX_BACKWARD)

_LAYER = _NORM | _CONTIGUOUS | {"parts": _layer_norm, "host": "norm", "autocast": Autocast.FLOAT32}
_LAYER_FORWARD = _LAYER | {"arguments": "input normalized_shape weight", "weights": "weight"}
_LAYER_BACKWARD = _LAYER | {"arguments": "gradient input normalized_shape", "is_backward": True}
define("native_layer_norm", shows_batch=ShowsBatch.TOKENS, **_LAYER_FORWARD)
define("_fused_rms_norm", variant="rms", shows_batch=ShowsBatch.TOKENS, **_LAYER_FORWARD)
define("native_layer_norm_backward", **_LAYER_BACKWARD)
define("_fused_rms_norm_backward", variant="rms", **_LAYER_BACKWARD)

_GROUP = _NORM | {
    "parts": _group_norm,
    "lowering": _on_contiguous,
    "host": "norm",
    "autocast": Autocast.FLOAT32,
    "fusion": Fusion.STATISTICS,
}
define("native_group_norm", arguments="input weight _ _ _ _ groups", weights="weight", **_GROUP)
define("native_group_norm_backward", arguments="input saved _ _ _ _ _ _ groups", is_backward=True, **_GROUP)

_BATCH = _NORM | {"parts": _batch_norm, "host": "batch_norm", "fusion": Fusion.STATISTICS}
_FROZEN = _BATCH | {"arguments": "input weight bias mean variance", "weights": "weight bias mean variance"}
_BATCH_FORWARD = _FROZEN | {
    "arguments": "input weight bias mean variance training",
    "in_dtype": _ByDtype("aten::cudnn_batch_norm", "aten::native_batch_norm"),
}
_BATCH_BACKWARD = _BATCH | {
    "arguments": "input saved",
    "is_backward": True,
    "in_dtype": _ByDtype("aten::cudnn_batch_norm_backward", "aten::native_batch_norm_backward"),
}
define("cudnn_batch_norm", variant="cudnn", lowering=_in_inputs_format, **_BATCH_FORWARD)
define("native_batch_norm _native_batch_norm_legit", variant="native", **_BATCH_FORWARD)
define("_native_batch_norm_legit_no_training batch_norm_elemt", variant="native", **_FROZEN)
define("cudnn_batch_norm_backward", variant="cudnn", lowering=_in_inputs_format, **_BATCH_BACKWARD)
define("native_batch_norm_backward", variant="native", **_BATCH_BACKWARD)

define(
    "_weight_norm_interface _weight_norm_interface_backward",
    arguments="input",
    lowering=_lower_weight_norm,
    host="norm",
    fusion=Fusion.POINTWISE,
)
