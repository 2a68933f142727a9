"""Matmuls that read packed weights, and unpack them on the way to the arithmetic units."""

from math import ceil, prod
from typing import Any, NamedTuple

from kerbitat.gpus.architecture import BLACKWELL, HOPPER
from kerbitat.ops.builtin.handwritten import handwritten_part
from kerbitat.ops.builtin.matmul import matmul_part
from kerbitat.ops.parts import MatmulSize, Part, Target
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments
from kerbitat.precision import PRECISIONS, Precision
from kerbitat.record import Tensor

QUANTISED_MM = "kerbitat::quantised_mm"  # No op of PyTorch's: a model by name runs it for AWQ, GPTQ, FP8 and the like.

_UNPACKED_WEIGHTS_PER_BLOCK = 8192  # chosen: these kernels split k among warps, so that a few rows fill the GPU
_FLOPS_PER_LOST_CYCLE = 7000  # chosen: with Ampere's instructions, those two lose as much as an H100 does in int8


class Unpacking(NamedTuple):
    """A kernel that unpacks each weight once for each tile of rows. Cycles are an SM's, for one weight in one tile."""

    kernel: str
    tile_rows: int
    cycles: float
    cycles_per_row: float = 0.0

    def total_cycles(self, size: MatmulSize) -> float:
        tiles = ceil(size.m / self.tile_rows)
        return size.batches * size.n * size.k * (tiles * self.cycles + size.m * self.cycles_per_row)


# Fitted to times on an H100. A block makes 8 columns, so that the rows are read from L2 again for every 8 weights.
_TINYGEMM = Unpacking("tinygemm", tile_rows=16, cycles=0.015, cycles_per_row=0.0102)
# Chosen: Marlin's tile, and unpacking that costs what the above does for one row.
_MARLIN = Unpacking("marlin", tile_rows=64, cycles=0.025)
_QUANTISING_CYCLES = 0.1  # chosen: for each activation, whose row is read for its largest value and then scaled


def rows_of(tensor: Tensor) -> int:
    return prod(tensor.shape[:-1])


def linear_part(size: MatmulSize, dtype: str, precision: Precision, target: Target, bias: bool = False) -> Part:
    """cuBLAS's kernel for an `nn.Linear`."""
    batches, m, n, k = map(int, size)
    weight = Tensor((batches, k, n), dtype, (n * k, 1, k))
    return matmul_part(Tensor((batches, m, k), dtype), weight, precision, target, bias)


def unpacking_part(unpacking: Unpacking, size: MatmulSize, x: Tensor, weight_bytes: float, target: Target) -> Part:
    """For a kernel whose unpacking takes longer than its arithmetic, which is therefore not priced apart."""
    weights = size.batches * size.n * size.k
    nbytes = weight_bytes + size.batches * size.m * (size.k + size.n) * x.itemsize
    part = handwritten_part(unpacking.kernel, weights, nbytes, blocks=weights / _UNPACKED_WEIGHTS_PER_BLOCK)
    return part._replace(
        flops=2 * size.m * weights,
        precision=target.cublas_precision(x.dtype),
        fixed_cycles=unpacking.total_cycles(size),
        bytes_measured=True,  # L2 could hold a layer's weights, but the other layers have pushed them out.
    )


def _int4_matmul(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    scales = op.tensor("scales")  # [groups, n, 2]
    size = MatmulSize(1, rows_of(x), scales.shape[1], x.shape[-1])
    weight_bytes = op.tensor("packed").nbytes + scales.nbytes
    return [unpacking_part(_TINYGEMM, size, x, weight_bytes, target)] if x.numel else []


def _narrow_precision(op: Arguments, target: Target) -> Precision | None:
    """The one to which the activations are quantised. A GPU that lacks it unpacks the weights instead."""
    precision = PRECISIONS.get(str(op.value("activations")))
    return precision if precision and target.gpu.peak_tflops(precision) else None


def _weight_only_part(size: MatmulSize, x: Tensor, weight_bytes: float, target: Target) -> Part:
    """Few rows wait for the weights. Many run like a plain matmul, but with Ampere's instructions everywhere."""
    if size.m <= _MARLIN.tile_rows:
        part = unpacking_part(_MARLIN, size, x, weight_bytes, target)
    else:
        part = linear_part(size, x.dtype, target.cublas_precision(x.dtype), target)
        part = _with_weights_of(part, size, x.dtype, weight_bytes)
    if target.gpu.compute_capability[0] not in (HOPPER, BLACKWELL):
        return part
    return part._replace(fixed_cycles=max(part.fixed_cycles, part.flops / _FLOPS_PER_LOST_CYCLE))


def _with_weights_of(part: Part, size: MatmulSize, dtype: str, weight_bytes: float) -> Part:
    """The part of a linear layer in `dtype`, whose weights take so many bytes instead."""
    plain_bytes = size.batches * size.n * size.k * Tensor((), dtype).itemsize
    return part._replace(nbytes=part.nbytes - plain_bytes + weight_bytes)


def _quantised_matmul(op: Arguments, target: Target) -> list[Part]:
    """As a serving engine's fused kernels would run it. The rows are spread evenly over the experts, if it has any."""
    x = op.tensor("input")
    packed = op.tensor("packed")  # [experts, bytes]
    if not x.numel:
        return []
    experts = packed.shape[0]
    busy_experts = min(experts, rows_of(x))
    size = MatmulSize(busy_experts, ceil(rows_of(x) / busy_experts), op.integer("columns"), x.shape[-1])
    weight_bytes = packed.nbytes * busy_experts / experts

    precision = _narrow_precision(op, target)
    if precision is None:
        return [_weight_only_part(size, x, weight_bytes, target)]
    stored = size._replace(k=ceil(size.k / precision.numbers_per_element))
    plain = linear_part(stored, precision.dtype, precision, target)
    matmul = _with_weights_of(plain, stored, precision.dtype, weight_bytes)
    quantising = handwritten_part("quantise rows", x.numel, x.nbytes + _narrow_bytes(op, target), _QUANTISING_CYCLES)
    return [quantising, matmul]


def _narrow_bytes(op: Arguments, target: Target) -> int:
    """Of the quantised activations."""
    precision = _narrow_precision(op, target)
    return op.tensor("input").numel // precision.numbers_per_element if precision else 0


_PACKED: dict[str, Any] = {"family": "gemm", "host": "gemm"}
define("_weight_int4pack_mm", arguments="input packed _ scales", parts=_int4_matmul, weights="packed scales", **_PACKED)
define(
    QUANTISED_MM,
    arguments="input packed columns activations",
    parts=_quantised_matmul,
    workspace=_narrow_bytes,
    weights="packed",
    **_PACKED,
)
