"""Matmuls, which cuBLAS runs."""

from math import ceil, prod

from kerbitat.gpus import Gpu
from kerbitat.gpus.architecture import BLACKWELL, HOPPER
from kerbitat.ops.builtin.steps import copy, repacked
from kerbitat.ops.layouts import stored_bytes, strides
from kerbitat.ops.parts import FULL_ALIGNMENT, MatmulSize, Part, Target, alignment, features_of, fill, tiled_part
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, Autocast, BatchAxis, NoShapesError, ShowsBatch
from kerbitat.precision import INT8, TF32, Precision, precision_of
from kerbitat.record import Call, Tensor, make_call

GROUPED_MATMUL = "aten::_grouped_mm"

_SMALL_TILE = 64
_NARROWEST_RESULT_BYTES = 2  # Narrower operands still give a result of 16 bits or more.
_REAL_MATMULS_IN_COMPLEX = 4
_INT32_BYTES = 4
_GROUPED_KERNEL_GENERATIONS = (HOPPER, BLACKWELL)  # from PyTorch's source
_MOST_UNROLLED_EXPERTS = 4096  # chosen

# Hopper reaches its peak only with its own instructions, and cuBLAS has no int8 kernels that use them.
_HOPPER_INT8_OPS_PER_LOST_CYCLE = 14_000  # fitted to an H100, which then reaches under half of its peak


def matmul_part(a: Tensor, b: Tensor, precision: Precision, target: Target, bias: bool = False) -> Part:
    """[..., m, k] @ [..., k, n]."""
    batches = prod(a.shape[:-2])
    m, k = a.shape[-2:]
    k *= precision_of(a.dtype).numbers_per_element
    n = b.shape[-1]
    outputs = batches * m * n

    a_is_transposed = strides(a)[-1] != 1
    b_is_transposed = strides(b)[-1] != 1
    leading_sizes = (m if a_is_transposed else k, k if b_is_transposed else n, n)
    least_alignment = min(map(alignment, leading_sizes))
    if precision is TF32 and target.gpu.compute_capability[0] != HOPPER:
        # Only Hopper's tensor cores need k to be the dense axis of TF32 operands, by the tables in CUTLASS's manual.
        # The other layouts lose up to 40% there, and were timed nowhere else. So other GPUs are priced at this one.
        a_is_transposed, b_is_transposed = False, True
    features = features_of(
        [precision.feature],
        {"count": batches, "m": m, "n": n, "k": k, "outputs": outputs, "itemsize": a.itemsize},
        a_turned=a_is_transposed,
        b_turned=b_is_transposed,
        bias=bias,
        batched=batches > 1,
        aligned=least_alignment,
        output_aligned=alignment(n),
        misaligned=least_alignment < FULL_ALIGNMENT,
        odd=least_alignment == 0,
        m_fill=fill(m, _SMALL_TILE),
        n_fill=fill(n, _SMALL_TILE),
    )

    nbytes = stored_bytes(a) + stored_bytes(b) + outputs * max(_NARROWEST_RESULT_BYTES, a.itemsize)
    part = tiled_part("gemm", features, MatmulSize(batches, m, n, k), nbytes, precision, a.itemsize)
    is_complex = a.dtype in ("complex64", "complex128")
    return part._replace(flops=_REAL_MATMULS_IN_COMPLEX * part.flops) if is_complex else part


def int8_matmul_part(a: Tensor, b: Tensor, target: Target) -> Part:
    """cuBLAS's, whose result is int32."""
    part = matmul_part(a, b, target.gpu.runs_as(INT8), target)
    outputs = prod(a.shape[:-1]) * b.shape[-1]
    part = part._replace(nbytes=part.nbytes + outputs * (_INT32_BYTES - _NARROWEST_RESULT_BYTES))
    is_hopper = target.gpu.compute_capability[0] == HOPPER
    return part._replace(fixed_cycles=part.flops / _HOPPER_INT8_OPS_PER_LOST_CYCLE) if is_hopper else part


def _int8_matmul(op: Arguments, target: Target) -> list[Part]:
    a = op.tensor("input")
    b = op.tensor("other")
    return [int8_matmul_part(a, b, target)] if a.numel and b.numel else []


def _matmul(op: Arguments, target: Target) -> list[Part]:
    a = op.tensor("input")
    b = op.tensor("other")
    if not a.numel or not b.numel:
        return []
    if len(a.shape) < 2:
        a = Tensor((1, *a.shape), a.dtype)
    if len(b.shape) < 2:
        b = Tensor((*b.shape, 1), b.dtype)
    return [matmul_part(a, b, target.cublas_precision(a.dtype), target, bias=op.has("bias"))]


def _expert_operands(op: Arguments) -> tuple[int, Tensor, Tensor]:
    """How many experts get work, and the matrices of one. The split among them depends on data: it is taken as even."""
    a = op.tensor("input")
    b = op.tensor("other")
    offsets = op.optional_tensor("offsets")
    experts = offsets.numel if offsets else a.shape[0]
    m, k = a.shape[-2:]
    n = b.shape[-1]
    if len(a.shape) == len(b.shape) == 2:
        k = ceil(k / experts)
    elif len(a.shape) == 2:
        experts = max(1, min(experts, m))  # An expert with no row is not read.
        m = ceil(m / experts)
    elif len(b.shape) == 2:
        n = ceil(n / experts)
    return experts, Tensor((m, k), a.dtype), Tensor((k, n), b.dtype)


def _grouped_matmul(op: Arguments, target: Target) -> list[Part]:
    experts, a, b = _expert_operands(op)
    precision = target.cublas_precision(a.dtype)
    if _loops_over_experts(op, target.gpu):
        return [matmul_part(a, b, precision, target)._replace(repeats=experts)]
    return [matmul_part(Tensor((experts, *a.shape), a.dtype), Tensor((experts, *b.shape), b.dtype), precision, target)]


def has_grouped_kernels(gpu: Gpu) -> bool:
    return gpu.compute_capability[0] in _GROUPED_KERNEL_GENERATIONS


def _loops_over_experts(op: Arguments, gpu: Gpu) -> bool:
    """Without offsets, it is a batched matmul."""
    dtype = op.tensor("input").dtype
    if dtype.startswith("float8") or op.optional_tensor("offsets") is None:
        return False
    return dtype != "bfloat16" or not has_grouped_kernels(gpu)


def expert_loop(op: Arguments, gpu: Gpu) -> list[Call]:
    """With no kernel for a grouped matmul, PyTorch reads the offsets back and calls cuBLAS for each expert in turn.

    Empty if it has one, and for more experts than any model has.
    """
    if not _loops_over_experts(op, gpu):
        return []
    experts, a, b = _expert_operands(op)
    if experts > _MOST_UNROLLED_EXPERTS:
        return []
    return [make_call("aten::_local_scalar_dense", op.tensor("offsets")), *[make_call("aten::mm", a, b)] * experts]


def _matmul_for_each_pair(op: Arguments, target: Target) -> list[Part]:
    """Of two lists of matrices. That PyTorch may run several pairs in one kernel is ignored."""
    pairs = list(zip(op.tensors("input"), op.tensors("other"), strict=True))
    if not pairs:
        raise NoShapesError
    return [matmul_part(a, b, target.cublas_precision(a.dtype), target) for a, b in pairs if a.numel and b.numel]


def _fits_blas(matrix: Tensor) -> bool:
    """cuBLAS takes rows or columns that lie side by side and do not overlap."""
    if len(matrix.shape) < 2 or 1 in matrix.shape[-2:]:
        return True
    rows, columns = matrix.shape[-2:]
    row_stride, column_stride = strides(matrix)[-2:]
    return (column_stride == 1 and row_stride >= columns) or (row_stride == 1 and column_stride >= rows)


def _lower(op: Arguments) -> list[Call]:
    return repacked(op, "input other", _fits_blas)


def _lower_with_bias(op: Arguments) -> list[Call]:
    """Only a vector is added inside the matmul's kernel. A matrix is first copied into the result."""
    bias = op.tensor("bias")
    is_copied = len(bias.shape) > 1 and op.call.outputs and op.value("beta") != 0 and not op.is_in_place
    return [copy(bias, op.output()), *_lower(op)] if is_copied else _lower(op)


_PLAIN = {"arguments": "input other", "family": "gemm", "parts": _matmul, "blas_libraries": ("cublas",)}
_WITH_BIAS = _PLAIN | {"arguments": "bias input other beta"}
_LAYER = {"host": "gemm", "batch_axis": BatchAxis.MATMUL, "shows_batch": ShowsBatch.ROWS, "weights": "other"}

define("mm", lowering=_lower, autocast=Autocast.LOWER, **_PLAIN, **_LAYER)
define("bmm", lowering=_lower, autocast=Autocast.LOWER, host="gemm", shows_batch=ShowsBatch.ROWS, **_PLAIN)
define("mv", autocast=Autocast.LOWER, **_PLAIN)
define("dot vdot", autocast=Autocast.WIDEST, **_PLAIN)
define("_scaled_mm _scaled_mm_v2", **_PLAIN, **_LAYER)
define("_int_mm", **_PLAIN | {"parts": _int8_matmul}, **_LAYER)
define(
    "addmm _addmm_activation",
    lowering=_lower_with_bias,
    autocast=Autocast.LOWER,
    **_WITH_BIAS | {"blas_libraries": ("cublas", "cublaslt")},
    **_LAYER,
)
define("baddbmm", lowering=_lower_with_bias, autocast=Autocast.LOWER, host="gemm", **_WITH_BIAS)
define("addbmm", autocast=Autocast.LOWER, host="gemm", **_WITH_BIAS)
define("addmv", autocast=Autocast.LOWER, **_WITH_BIAS)
define("_foreach_mm", host="gemm", **_PLAIN | {"parts": _matmul_for_each_pair})
define(
    GROUPED_MATMUL,
    arguments="input other offsets",
    family="gemm",
    parts=_grouped_matmul,
    blas_libraries=("cublas",),
    host="gemm",
)
define("_scaled_grouped_mm", arguments="input other _ _ offsets", family="gemm", parts=_grouped_matmul, host="gemm")
