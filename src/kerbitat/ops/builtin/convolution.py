"""Convolutions, as the matmuls that cuDNN turns them into."""

from math import prod
from typing import Any, Literal, NamedTuple

from kerbitat.ops.builtin.steps import in_format
from kerbitat.ops.layouts import dense, has_memory_format, in_memory_format, is_channels_last, is_contiguous
from kerbitat.ops.parts import (
    ELEMENTS_PER_BLOCK,
    Features,
    MatmulSize,
    Part,
    Target,
    alignment,
    features_of,
    fill,
    streaming_part,
    tiled_part,
)
from kerbitat.ops.registry import arguments_of, define
from kerbitat.ops.spec import Arguments, Autocast, BatchAxis, ShowsBatch
from kerbitat.precision import BF16, FP16, FP32, FP64, Precision
from kerbitat.record import Call, Tensor, make_call

Pass = Literal["forward", "data", "weight"]  # the last two give the gradients of the input and of the weight

_OPPOSITE: dict[Pass, Pass] = {"forward": "data", "data": "forward", "weight": "weight"}
_CHANNEL_TILE = 64
_USUAL_GROUP_WIDTHS = (1, 4, 8, 16, 32)  # cuDNN has kernels for these, and otherwise takes the groups one by one.
_FEW_CHANNELS = 8
_DEPTHWISE_FLOPS_PER_CYCLE = 32
_DEPTHWISE_BYTES_PER_CYCLE = 64
_LAYOUT_BYTES_PER_BLOCK = 4096
_LAYOUT_LAUNCHES = 3  # for the input, the weight and the result
_COLOUR_CHANNELS = 4
_RESNET_STEM_WINDOW = 49


class Convolution(NamedTuple):
    """Seen in its plain direction: a transposed convolution is the data gradient of a plain one."""

    batch: int
    channels_in: int
    channels_out: int
    groups: int
    size_in: tuple[int, ...]
    size_out: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilated: bool
    transposed: bool
    channels_last: bool
    dtype: str

    @property
    def depthwise(self) -> bool:
        return self.groups == self.channels_in > 1

    @property
    def group_in(self) -> int:
        return self.channels_in // self.groups

    @property
    def group_out(self) -> int:
        return self.channels_out // self.groups

    @property
    def window(self) -> int:
        return prod(self.kernel)

    @property
    def input_positions(self) -> int:
        return self.batch * prod(self.size_in)

    @property
    def output_positions(self) -> int:
        return self.batch * prod(self.size_out)

    @property
    def itemsize(self) -> int:
        return Tensor((), self.dtype).itemsize

    @property
    def avoids_cudnn(self) -> bool:
        """Whether PyTorch runs its own depthwise kernel. The numbers are those of ConvParams::use_cudnn_depthwise."""
        if not self.depthwise or self.transposed or self.channels_last:
            return False
        if self.dtype != FP16.dtype or self.dilated or len(self.kernel) > 2 or self.channels_in < 32:
            return True
        if len(self.kernel) == 1 or self.size_in[0] == 1:
            return self.stride[-1] != 1
        if self.kernel not in ((1, 1), (3, 3), (5, 5)) or self.size_in[-1] < 7:
            return True
        is_small = self.size_in[-1] <= 28 and self.kernel[0] > 1 and self.batch <= 16
        return not (self.stride == (1, 1) or (self.stride == (2, 2) and is_small))


def convolution_of(op: Arguments) -> Convolution:
    x = op.tensor("input")
    weight = op.tensor("weight")
    kernel = weight.shape[2:]
    stride = op.integers("stride", len(kernel))
    padding = op.integers("padding", len(kernel))
    dilation = op.integers("dilation", len(kernel))
    groups = op.integer("groups") if op.has("groups") else x.shape[1]
    transposed = bool(op.value("transposed")) if op.has("transposed") else op.spec.variant == "transposed"

    # How far one window reaches over the unpadded input.
    reach = [gap * (width - 1) + 1 - 2 * pad for gap, width, pad in zip(dilation, kernel, padding, strict=True)]
    sides = list(zip(x.shape[2:], stride, reach, strict=True))
    if transposed:
        size_in = tuple((side - 1) * step + extent for side, step, extent in sides)
        size_out = x.shape[2:]
    else:
        size_in = x.shape[2:]
        size_out = tuple((side - extent) // step + 1 for side, step, extent in sides)

    return Convolution(
        batch=x.shape[0],
        channels_in=weight.shape[1] * groups,
        channels_out=weight.shape[0],
        groups=groups,
        size_in=size_in,
        size_out=size_out,
        kernel=kernel,
        stride=stride,
        dilated=max(dilation) > 1,
        transposed=transposed,
        channels_last=is_channels_last(x) or is_channels_last(weight),
        dtype=x.dtype,
    )


def _features(conv: Convolution, tags: list[str], autotuned: bool) -> Features:
    area = prod(conv.size_out)
    sizes = {
        "batch": conv.batch,
        "in": conv.group_in,
        "out": conv.group_out,
        "groups": conv.groups,
        "area": area,
        "width": conv.size_out[-1],
        "window": conv.window,
        "stride": prod(conv.stride),
        "itemsize": conv.itemsize,
        "positions": conv.output_positions,
    }
    return features_of(
        tags,
        sizes,
        channels_last=conv.channels_last,
        rank=len(conv.kernel),
        dilated=conv.dilated,
        in_aligned=alignment(conv.group_in),
        out_aligned=alignment(conv.group_out),
        groups_aligned=alignment(conv.groups),
        area_aligned=alignment(area),
        pointwise=conv.window == 1,
        three=set(conv.kernel) == {3},
        square=len(set(conv.kernel)) == 1,
        bfloat16=conv.dtype == BF16.dtype,
        autotuned=autotuned,
        in_fill=fill(conv.group_in, _CHANNEL_TILE),
        out_fill=fill(conv.group_out, _CHANNEL_TILE),
        usual_groups=conv.groups > 1 and conv.group_in == conv.group_out in _USUAL_GROUP_WIDTHS,
        multiplied=conv.depthwise and conv.group_out > 1,
        few_in=conv.channels_in < _FEW_CHANNELS,
        patches=conv.window > 1 and conv.kernel == conv.stride,
    )


def _as_matmul(conv: Convolution, which: Pass) -> MatmulSize:
    patch = conv.group_in * conv.window
    if which == "forward":
        return MatmulSize(conv.groups, m=conv.output_positions, n=conv.group_out, k=patch)
    if which == "weight":
        return MatmulSize(conv.groups, m=conv.group_out, n=patch, k=conv.output_positions)
    depth = conv.group_out * conv.window * conv.output_positions / conv.input_positions
    return MatmulSize(conv.groups, m=conv.input_positions, n=conv.group_in, k=depth)


def _moved_bytes(conv: Convolution, which: Pass) -> float:
    """A stride wider than the kernel skips rows, and only the data gradient has to write them."""
    touched = 1.0 if which == "data" else min(1.0, prod(conv.kernel[:-1]) / prod(conv.stride[:-1]))
    inputs = conv.input_positions * conv.channels_in * touched
    outputs = conv.output_positions * conv.channels_out
    weights = conv.channels_out * conv.group_in * conv.window
    return (inputs + outputs + weights) * conv.itemsize


def _style(conv: Convolution, avoids_cudnn: bool) -> str:
    if avoids_cudnn:
        return "native"
    if conv.depthwise:
        return "depthwise"
    return "grouped" if conv.groups > 1 else "dense"


def _pass_parts(conv: Convolution, which: Pass, precision: Precision, features: Features) -> list[Part]:
    """One matmul, and one change of layout where tensor cores need it."""
    nbytes = _moved_bytes(conv, which)
    part = tiled_part("convolution", features, _as_matmul(conv, which), nbytes, precision, conv.itemsize)
    if conv.depthwise:  # It has no tiles: each thread walks the window of its own output.
        outputs = conv.output_positions * conv.channels_out
        part = part._replace(
            tiles=0,
            cycles=part.flops / _DEPTHWISE_FLOPS_PER_CYCLE + nbytes / _DEPTHWISE_BYTES_PER_CYCLE,
            blocks=conv.groups if which == "weight" else outputs / ELEMENTS_PER_BLOCK,
        )
    if conv.channels_last or not precision.on_tensor_cores:
        return [part]
    return [part, streaming_part("layout", features, 2 * nbytes, nbytes / _LAYOUT_BYTES_PER_BLOCK, _LAYOUT_LAUNCHES)]


def _passes_asked(op: Arguments) -> list[Pass]:
    if not op.spec.is_backward:
        return ["forward"]
    gradients: tuple[Pass, ...] = ("data", "weight")
    return [which for which, is_asked in zip(gradients, op.integers("output_mask", 3), strict=False) if is_asked]


def _convolution(op: Arguments, target: Target) -> list[Part]:
    conv = convolution_of(op)
    if not conv.batch:
        return []
    precision = target.cudnn_precision(conv.dtype)
    if conv.depthwise and precision is not FP64:
        precision = FP32
    # An op with a variant is one that PyTorch has already chosen.
    avoids_cudnn = op.spec.variant == "native" if op.spec.variant else conv.avoids_cudnn

    parts = []
    for asked in _passes_asked(op):
        which = _OPPOSITE[asked] if conv.transposed else asked
        tags = [which, _style(conv, avoids_cudnn), precision.feature]
        parts += _pass_parts(conv, which, precision, _features(conv, tags, target.settings.cudnn_benchmark))
    return parts


def _lower(op: Arguments) -> list[Call]:
    conv = convolution_of(op)
    steps = in_format(op, "input weight", conv.channels_last)
    bias = op.optional_tensor("bias")
    if bias and not conv.avoids_cudnn:  # cuDNN leaves the bias to a kernel of its own.
        size = conv.size_in if conv.transposed else conv.size_out
        result = dense((conv.batch, bias.numel, *size), conv.dtype, conv.channels_last and len(size) > 1)
        broadcast_bias = Tensor((1, bias.numel, *[1] * len(size)), conv.dtype)
        steps.append(make_call("aten::add_", result, broadcast_bias, 1))
    return steps


def _lower_backward(op: Arguments) -> list[Call]:
    channels_last = is_channels_last(op.tensor("input")) or is_channels_last(op.tensor("weight"))
    steps = in_format(op, "gradient input weight", channels_last)
    asked = op.value("output_mask")
    if isinstance(asked, tuple) and asked[-1]:  # the bias's gradient
        gradient = arguments_of(steps[-1]).tensor("gradient")
        steps.append(make_call("aten::sum", gradient, (0, *range(2, len(gradient.shape))), False))
    return steps


def _workspace(op: Arguments, target: Target) -> int:
    """Tensor cores want channels last, so cuDNN transposes other inputs and outputs into its workspace.

    This comes from measuring single ops on an H200. cuDNN's autotuner may pick kernels that need more.
    """
    x = op.tensor("input")
    weight = op.tensor("weight")
    result = op.tensor("gradient") if op.spec.is_backward else op.output()
    input_is_channels_last = has_memory_format(x, channels_last=True) and not is_contiguous(x)
    channels_last = input_is_channels_last or not all(map(is_contiguous, op.call.outputs[:2]))
    copied_bytes = sum(tensor.nbytes for tensor in (x, result) if not has_memory_format(tensor, channels_last))

    window = prod(weight.shape[2:])
    precision = target.cudnn_precision(x.dtype if x.itemsize > 2 else FP16.dtype)
    is_depthwise = weight.shape[1] == 1
    is_matmul = window == 1 and x.shape[2:] == result.shape[2:]
    is_first_layer = x.shape[1] <= _COLOUR_CHANNELS and window != _RESNET_STEM_WINDOW  # which has its own kernel
    runs_as_it_is = is_depthwise or is_matmul or (is_first_layer and not op.spec.is_backward)
    if channels_last or runs_as_it_is or not precision.on_tensor_cores:
        return copied_bytes
    return copied_bytes + x.nbytes + weight.nbytes + result.nbytes


def _when_compiled(op: Arguments) -> Call:
    """Inductor turns images channels-last, and adds the bias in the next kernel."""
    names = ("gradient", "input", "weight") if op.spec.is_backward else ("input", "weight")
    images = {name: op.optional_tensor(name) for name in names}
    compiled = op if op.spec.is_backward else op.with_tensor("bias", None)
    for name, image in images.items():
        if image is None or len(image.shape) != 4:
            return op.call
        compiled = compiled.with_tensor(name, in_memory_format(image, channels_last=True))
    return compiled.call


_CONVOLUTION: dict[str, Any] = {
    "family": "convolution",
    "parts": _convolution,
    "host": "convolution",
    "autocast": Autocast.LOWER,
    "batch_axis": BatchAxis.IMAGES,
    "weights": "weight",
}
_FORWARD = _CONVOLUTION | {"shows_batch": ShowsBatch.CONVOLUTION}

define(
    "convolution",
    arguments="input weight bias stride padding dilation transposed _ groups",
    lowering=_lower,
    workspace=_workspace,
    when_compiled=_when_compiled,
    **_FORWARD,
)
define(
    "convolution_backward",
    arguments="gradient input weight _ stride padding dilation transposed _ groups output_mask",
    is_backward=True,
    lowering=_lower_backward,
    workspace=_workspace,
    when_compiled=_when_compiled,
    **_CONVOLUTION,
)
define("cudnn_convolution", arguments="input weight padding stride dilation groups", variant="cudnn", **_FORWARD)
define(
    "cudnn_convolution_transpose",
    arguments="input weight padding _ stride dilation groups",
    variant="transposed",
    **_FORWARD,
)
define(
    "_conv_depthwise2d conv_depthwise3d",
    arguments="input weight _ _ stride padding dilation",
    variant="native",
    **_FORWARD,
)
