"""Ops that touch each element once: arithmetic, activations and losses, and the kernels that torch.compile fuses."""

from itertools import chain, zip_longest
from typing import Any, Literal, NamedTuple

from kerbitat.ops.builtin.steps import on_a_copy
from kerbitat.ops.layouts import axes, has_no_gaps, run_length, stored_bytes, strides
from kerbitat.ops.parts import ELEMENTS_PER_BLOCK, Part, Target, features_of, streaming_part
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, Autocast, Fusion, NoShapesError
from kerbitat.precision import BF16, FP32, FP64
from kerbitat.record import Call, Tensor, make_call

# How much arithmetic an element takes, so that a function that was never measured is priced like its kind.
Arithmetic = Literal["plain", "comparison", "dividing", "transcendental", "writing", "random"]

FUSED = "aten::fused"  # No op of PyTorch's: the fusion pass makes it.
LONGEST_RUN = 4096  # elements side by side, past which a longer run is no faster
_CHEAP_EXPONENTS = (2, 3, 0.5, -0.5, -1, -2)  # Any other goes through a logarithm and an exponential.


class Function(NamedTuple):
    kernel: str  # the tag by which the network knows it
    arithmetic: Arithmetic = "plain"
    writes_mask: bool = False


ADD = Function("add")
MULTIPLY = Function("mul")
MAXIMUM = Function("maximum")
COPY = Function("copy")
_GENERAL_POWER = Function("atan2", "transcendental")  # which costs about as much


def _result(function: Function, inputs: list[Tensor]) -> Tensor:
    """It takes the broadcast shape, the widest dtype, and the order in memory of the first input that is whole."""
    sizes_from_last = zip_longest(*(reversed(tensor.shape) for tensor in inputs), fillvalue=1)
    shape = tuple(map(max, sizes_from_last))[::-1]
    widest = max(inputs, key=lambda tensor: tensor.itemsize)
    dtype = "bool" if function.arithmetic == "comparison" else widest.dtype

    whole = (tensor for tensor in inputs if tensor.shape == shape and stored_bytes(tensor) == tensor.nbytes)
    result_strides = [1] * len(shape)
    stride = 1
    for axis in axes(next(whole, Tensor(shape))):
        result_strides[axis.dim] = stride
        stride *= axis.size
    return Tensor(shape, dtype, tuple(result_strides))


def pointwise_part(
    function: Function, inputs: list[Tensor], output: Tensor | None = None, in_place: bool = False
) -> Part:
    """ATen vectorises a kernel only when all its tensors are dense and in one order; others compute an offset each."""
    output = output or _result(function, inputs)
    operands = [output, *inputs]
    order = axes(output)
    inner_dim = order[0].dim if order else -1
    inner_size = order[0].size if order else 1
    unbroadcast = [tensor for tensor in inputs if stored_bytes(tensor) == output.numel * tensor.itemsize]
    has_broadcast = len(unbroadcast) < len(inputs)
    is_uniform = not has_broadcast and has_no_gaps(output) and all(axes(tensor) == order for tensor in inputs)

    # From one element of the result to the next, the farthest that any operand jumps.
    along_inner = (tensor for tensor in operands if len(tensor.shape) >= -inner_dim and tensor.shape[inner_dim] > 1)
    jump = max((strides(tensor)[inner_dim] for tensor in along_inner), default=1)
    # The innermost size of an input that is transposed against the result.
    innermost_axes = (found[0] for found in map(axes, unbroadcast) if found)
    across = next((axis.size for axis in innermost_axes if axis.dim != inner_dim), 1)
    run = LONGEST_RUN if is_uniform else min(LONGEST_RUN, *map(run_length, (output, *unbroadcast)))

    nbytes = output.nbytes + sum(map(stored_bytes, inputs)) + function.writes_mask * output.numel
    sizes = {
        "elements": output.numel,
        "itemsize": output.itemsize,
        "bytes_each": nbytes / output.numel,
        "jump": max(jump, 1),
        "across": across,
        "width": 1 if is_uniform else inner_size,
        "run": run,
    }
    features = features_of(
        [function.kernel, function.arithmetic],
        sizes,
        uniform=is_uniform,
        rank=1 if is_uniform else len(order),
        inputs=len(inputs),
        broadcast=has_broadcast,
        mixed=len({tensor.dtype for tensor in operands} - {"bool"}) > 1,
        widening=any(tensor.itemsize < output.itemsize for tensor in unbroadcast if tensor.dtype != "bool"),
        bfloat16=output.dtype == BF16.dtype,
        in_place=in_place,
    )
    part = streaming_part("pointwise", features, nbytes, output.numel / ELEMENTS_PER_BLOCK)
    return part._replace(flops=output.numel, precision=FP64 if output.dtype == FP64.dtype else FP32)


def _operands(op: Arguments) -> list[Tensor]:
    """A trace lists `out=` among the arguments, so the entry of an op that PyTorch calls that way names its inputs."""
    held = op.call.tensors[: len(op.spec.positions) or None]
    return [tensor for tensor in chain(*held) if not tensor.on_host]


def _apply(function: Function, op: Arguments) -> list[Part]:
    operands = _operands(op)
    if not operands:
        raise NoShapesError
    if not operands[0].numel:
        return []
    inputs = [tensor for tensor in operands if tensor.shape and tensor.numel] or operands[:1]
    return [pointwise_part(function, inputs, operands[0] if op.is_in_place else None, op.is_in_place)]


def _pointwise(op: Arguments, target: Target) -> list[Part]:
    return _apply(op.spec.variant, op)


def _power(op: Arguments, target: Target) -> list[Part]:
    return _apply(op.spec.variant if op.value("exponent") in _CHEAP_EXPONENTS else _GENERAL_POWER, op)


def _write(op: Arguments, target: Target) -> list[Part]:
    """For an op that reads nothing."""
    candidates = [*op.call.outputs, *_operands(op)]
    if not candidates:
        raise NoShapesError
    output = next((tensor for tensor in candidates if tensor.numel), None)
    return [pointwise_part(op.spec.variant, [], output)] if output else []


def _fused(op: Arguments, target: Target) -> list[Part]:
    elements = op.integer("elements")
    nbytes = sum(map(stored_bytes, (*op.tensors("reads"), *op.tensors("writes"))))
    if not elements or not nbytes:
        return []
    sizes = {"elements": elements, "itemsize": 2, "bytes_each": nbytes / elements, "run": LONGEST_RUN}
    features = features_of(
        ["compiled", "plain"],
        sizes | {"ops": op.integer("ops")},
        uniform=True,
        rank=1,
        inputs=1,
        reduces=bool(op.value("reduces")),
    )
    return [streaming_part("pointwise", features, nbytes, elements / ELEMENTS_PER_BLOCK)]


def _then_mean(op: Arguments) -> list[Call]:
    return [op.call, make_call("aten::mean", op.tensor("input"))]


def _functions(names: str, arithmetic: Arithmetic, kernel: str = "", writes_mask: bool = False, **facts: Any) -> None:
    """Enter pointwise functions. `kernel` names another function whose kernel they run."""
    defaults: dict[str, Any] = {"family": "elementwise", "fusion": Fusion.POINTWISE}
    defaults["parts"] = _write if arithmetic in ("writing", "random") else _pointwise
    for name in names.split():
        define(name, variant=Function(kernel or name, arithmetic, writes_mask), **defaults | facts)


_UNARY = "input"
_BINARY = "input other"
_FLOAT32 = Autocast.FLOAT32

_functions("abs neg", "plain", arguments=_UNARY)
_functions("add mul", "plain", arguments=_BINARY)
_functions("sub", "plain", kernel="add", arguments=_BINARY)
_functions("relu clamp clamp_min clamp_max hardtanh", "plain", kernel="clamp")
_functions(
    """leaky_relu threshold sign sgn ceil floor round trunc frac rsub maximum minimum fmax fmin where lerp nan_to_num
    bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_left_shift bitwise_right_shift __lshift__ __rshift__
    hardshrink softshrink copysign heaviside triu tril flip roll complex threshold_backward hardtanh_backward
    leaky_relu_backward sigmoid_backward tanh_backward native_dropout_backward hardshrink_backward softshrink_backward
    hardsigmoid_backward""",
    "plain",
)
_functions("addcmul", "plain", autocast=Autocast.WIDEST)
_functions("_prelu_kernel _prelu_kernel_backward", "plain", autocast=Autocast.LOWER)
_functions("masked_fill", "plain", arguments="input mask value", lowering=on_a_copy)
_functions("mse_loss smooth_l1_loss huber_loss", "plain", arguments=_BINARY, lowering=_then_mean, autocast=_FLOAT32)
_functions("mse_loss_backward smooth_l1_loss_backward huber_loss_backward", "plain", autocast=_FLOAT32)
# GradScaler's update of its scale, which one thread makes.
_functions("_amp_update_scale", "plain", kernel="add", fusion=Fusion.LIBRARY)

_functions("eq ne lt le gt ge", "comparison", arguments=_BINARY)
_functions("isnan isinf isneginf isposinf signbit logical_and logical_or logical_not logical_xor", "comparison")

_functions("div", "dividing", arguments=_BINARY)
_functions("sqrt sigmoid", "dividing", arguments=_UNARY)
_functions("exp", "dividing", arguments=_UNARY, autocast=_FLOAT32)
_functions("reciprocal rsqrt", "dividing", autocast=_FLOAT32)
_functions("pow", "dividing", arguments="input exponent", parts=_power, autocast=_FLOAT32)
_functions("addcdiv", "dividing", autocast=Autocast.WIDEST)
_functions(
    """exp2 silu silu_backward hardswish hardswish_backward hardsigmoid elu elu_backward celu floor_divide remainder
    fmod glu glu_backward""",
    "dividing",
)

_functions("tanh log_sigmoid_forward", "transcendental", arguments=_UNARY)
_functions("log", "transcendental", arguments=_UNARY, autocast=_FLOAT32)
_functions(
    "erfinv log2 log10 log1p expm1 tan asin acos sinh cosh softplus softplus_backward",
    "transcendental",
    autocast=_FLOAT32,
)
_functions("atan2", "transcendental", autocast=Autocast.WIDEST)
_functions(
    """gelu gelu_backward erf erfc sin cos atan asinh acosh atanh mish mish_backward xlogy logit logaddexp
    log_sigmoid_backward binary_cross_entropy_backward lgamma digamma polar hypot angle""",
    "transcendental",
)
_functions("binary_cross_entropy", "transcendental", arguments="input target weight", lowering=_then_mean)
_functions("native_dropout", "transcendental", writes_mask=True)

_functions("fill zero", "writing", kernel="fill")
_functions("arange linspace eye", "writing")
_functions("normal uniform bernoulli random exponential", "random")

define(FUSED, arguments="reads writes elements ops reduces", family="elementwise", parts=_fused)
