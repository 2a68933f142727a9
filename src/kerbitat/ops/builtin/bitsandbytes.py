"""The kernels of bitsandbytes: 4-bit weights, LLM.int8 and its optimizers.

The cycles are what an element costs an SM beyond moving it. Unless they are said to be chosen, they are fitted to times
on an H100.
"""

from math import prod
from typing import Any

from kerbitat.ops.builtin.bitsandbytes_choice import MOST_VECTOR_ROWS, is_fused
from kerbitat.ops.builtin.handwritten import handwritten_part
from kerbitat.ops.builtin.matmul import int8_matmul_part
from kerbitat.ops.builtin.pointwise import ADD, pointwise_part
from kerbitat.ops.builtin.quantised import Unpacking, linear_part, rows_of, unpacking_part
from kerbitat.ops.parts import MatmulSize, Part, Target
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, BatchAxis, ShowsBatch
from kerbitat.precision import BF16, FP16, FP32
from kerbitat.record import DTYPE_BYTES, Tensor

_DEQUANTISING_CYCLES = 0.085
_QUANTISING_CYCLES = 0.5  # chosen: a search of the code for each element
_ROW_QUANTISING_CYCLES = 0.3
_RESCALING_CYCLES = 0.09
_8_BIT_UPDATE_CYCLES = 2.05  # for each state, whose new value is searched for in a table of 256
_8_BIT_BLOCK_ELEMENTS = 256
_32_BIT_BLOCK_ELEMENTS = 4096

_ON_VECTOR_UNITS = Unpacking("4-bit gemv", tile_rows=1, cycles=0.065)  # More rows are taken to cost as much each.
_ON_TENSOR_CORES = Unpacking("4-bit gemm", tile_rows=32, cycles=0.175)  # Its tile is chosen.

_TRACED_ON = (9, 0), 132  # A trace does not tell a rule its GPU: this is an H100's compute capability, and its SMs.
_FLOAT32_SCALAR_TYPE = 6  # as a trace writes that dtype


def _result_dtype(op: Arguments) -> str:
    """Of an op that is given one. Any that is not float32 has 16 bits."""
    return FP32.dtype if op.value("dtype") in (FP32.dtype, _FLOAT32_SCALAR_TYPE) else BF16.dtype


def _dequantising_part(elements: int, read_bytes: int, dtype: str) -> Part:
    nbytes = read_bytes + elements * DTYPE_BYTES[dtype]
    return handwritten_part("dequantise blocks", elements, nbytes, _DEQUANTISING_CYCLES)


def _dequantise(op: Arguments, target: Target) -> list[Part]:
    packed = op.tensor("packed")
    elements = prod(op.integers("shape")) if op.has("shape") else packed.numel
    return [_dequantising_part(elements, packed.nbytes + op.tensor("scales").nbytes, _result_dtype(op))]


def _quantise(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    written_bytes = x.numel * op.spec.variant
    return [handwritten_part("quantise blocks", x.numel, x.nbytes + written_bytes, _QUANTISING_CYCLES)]


def _size(op: Arguments) -> MatmulSize:
    n, k = op.integers("shape")
    return MatmulSize(1, rows_of(op.tensor("input")), n, k)


def _is_fused(op: Arguments, target: Target) -> bool:
    """A trace's kernels are those of its own GPU, so there the choice is the same for every target."""
    size = _size(op)
    if size.k % op.integer("block"):
        return False
    gpu = (target.gpu.compute_capability, target.gpu.sms) if op.call.outputs else _TRACED_ON
    return is_fused(size, op.tensor("input").dtype, *gpu)


def _fused_matmul(op: Arguments, target: Target) -> list[Part]:
    size = _size(op)
    scales = op.optional_tensor("nested_scales") if op.has("nested_scales") else None
    weight_bytes = op.tensor("packed").nbytes + (scales or op.tensor("scales")).nbytes
    unpacking = _ON_VECTOR_UNITS if size.m <= MOST_VECTOR_ROWS else _ON_TENSOR_CORES
    if unpacking.total_cycles(size) > _ON_TENSOR_CORES.total_cycles(size):
        unpacking = _ON_TENSOR_CORES  # The library has both for a few rows, and is taken to pick the faster.
    return [unpacking_part(unpacking, size, op.tensor("input"), weight_bytes, target)]


def _matmul_4bit(op: Arguments, target: Target) -> list[Part]:
    """Unfused, it calls PyTorch to add the scales' offset and for the matmul. A trace shows those as ops inside it."""
    if _is_fused(op, target):
        return _fused_matmul(op, target)
    size = _size(op)
    dtype = op.tensor("input").dtype
    nested_scales = op.optional_tensor("nested_scales")
    scales = Tensor(nested_scales.shape, FP32.dtype) if nested_scales else op.tensor("scales")

    parts = [_dequantising_part(int(size.n * size.k), op.tensor("packed").nbytes + scales.nbytes, dtype)]
    if nested_scales:
        parts.append(_dequantising_part(scales.numel, nested_scales.nbytes, scales.dtype))
    if not op.call.outputs:
        return parts
    if nested_scales:
        parts.append(pointwise_part(ADD, [scales]))
    has_bias = op.optional_tensor("bias") is not None
    return [*parts, linear_part(size, dtype, target.cublas_precision(dtype), target, has_bias)]


def _dequantised_bytes(op: Arguments, target: Target) -> int:
    """The weight, and nested scales before and after their offset is added."""
    if _is_fused(op, target):
        return 0
    nested_scales = op.optional_tensor("nested_scales")
    scale_bytes = 2 * nested_scales.numel * DTYPE_BYTES[FP32.dtype] if nested_scales else 0
    return prod(op.integers("shape")) * op.tensor("input").itemsize + scale_bytes


def _quantise_rows(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    return [handwritten_part("quantise rows", x.numel, x.nbytes + x.numel, _ROW_QUANTISING_CYCLES)]


def _matmul_8bit(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    weight = op.tensor("weight")
    n, k = weight.shape
    return [int8_matmul_part(Tensor((rows_of(x), k), x.dtype), Tensor((k, n), weight.dtype, (1, k)), target)]


def _rescale(op: Arguments, target: Target) -> list[Part]:
    sums = op.tensor("input")
    nbytes = sums.nbytes + sums.numel * DTYPE_BYTES[FP16.dtype]
    return [handwritten_part("rescale int32", sums.numel, nbytes, _RESCALING_CYCLES)]


def _update(op: Arguments, target: Target) -> list[Part]:
    """It reads the gradient, and reads and writes the weight and its states."""
    weight = op.tensor("weight")
    states = (*op.tensors("first_state"), *op.tensors("second_state"))
    nbytes = op.tensor("gradient").nbytes + 2 * sum(tensor.nbytes for tensor in (weight, *states))
    if op.tensor("first_state").dtype == FP32.dtype:
        return [handwritten_part("32-bit update", weight.numel, nbytes, blocks=weight.numel / _32_BIT_BLOCK_ELEMENTS)]
    cycles_each = _8_BIT_UPDATE_CYCLES * sum(state.numel for state in states) / weight.numel
    return [handwritten_part("8-bit update", weight.numel, nbytes, cycles_each, weight.numel / _8_BIT_BLOCK_ELEMENTS)]


def _define(names: str, **facts: Any) -> None:
    define(" ".join(f"bitsandbytes::{name}" for name in names.split()), host="from_python", **facts)


_ON_WEIGHTS: dict[str, Any] = {"family": "elementwise", "batch_axis": BatchAxis.NONE}
_define("dequantize_4bit", arguments="packed scales _ _ shape dtype", parts=_dequantise, **_ON_WEIGHTS)
_define("dequantize_blockwise", arguments="packed scales _ _ dtype", parts=_dequantise, **_ON_WEIGHTS)
# Their variant is the bytes that an element takes afterwards.
_define("quantize_4bit", arguments="input", variant=0.5, parts=_quantise, **_ON_WEIGHTS)
_define("quantize_blockwise", arguments="input", variant=1.0, parts=_quantise, **_ON_WEIGHTS)

_LAYER: dict[str, Any] = {"family": "gemm", "shows_batch": ShowsBatch.ROWS}
_define(
    "gemm_4bit",
    arguments="input packed shape scales block _ bias nested_scales",
    parts=_matmul_4bit,
    depends_on_sms=True,
    workspace=_dequantised_bytes,
    blas_libraries=("cublas",),
    weights="packed scales bias nested_scales",
    **_LAYER,
)
_define("gemv_4bit", arguments="input packed shape scales", parts=_fused_matmul, weights="packed scales", **_LAYER)

_ROWS_FIRST: dict[str, Any] = {"batch_axis": BatchAxis.IMAGES, "weights": "weight"}
_define("int8_linear_matmul", arguments="input weight", parts=_matmul_8bit, **_LAYER, **_ROWS_FIRST)
_define("int8_vectorwise_quant", arguments="input", family="elementwise", parts=_quantise_rows)
_define("int8_mm_dequant", arguments="input _ weight", family="elementwise", parts=_rescale, **_ROWS_FIRST)
_define(
    "optimizer_update_32bit optimizer_update_8bit_blockwise",
    arguments="_ gradient weight first_state second_state",
    family="optimizer",
    parts=_update,
    batch_axis=BatchAxis.NONE,
)
