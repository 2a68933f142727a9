"""The ops that layers are made of, written as the calls that single-GPU prediction prices."""

from functools import lru_cache
from typing import NamedTuple

from kerbitat.cost import Work, register_cost
from kerbitat.cost.parts import PRECISION_DTYPES, TENSOR_PRECISIONS
from kerbitat.record import Call, Tensor, make_call

# Each kind has a fitted factor: from an op timed alone to the same op in a long run.
KINDS = ("matmul", "fp8_matmul", "attention", "flash_attention", "streaming", "accumulation")
ARITHMETIC = KINDS[:4]
_WORK = "kerbitat::work"

_cached = lru_cache(maxsize=1 << 14)


class Kernel(NamedTuple):
    call: Call
    kind: str
    runs: float = 1.0

    def times(self, runs: float) -> "Kernel":
        return Kernel(self.call, self.kind, self.runs * runs)


Passes = tuple[tuple[Kernel, ...], tuple[Kernel, ...]]  # forward and backward


def _work_in(call: Call) -> Work:
    flops, nbytes, precision = map(str, call.values)
    return Work(flops=float(flops), nbytes=float(nbytes), precision=precision)


register_cost(_WORK, _work_in)


def of_work(work: Work) -> Kernel:
    kind = (
        "streaming"
        if work.precision not in TENSOR_PRECISIONS
        else "fp8_matmul"
        if work.precision == "fp8"
        else "matmul"
    )
    return Kernel(make_call(_WORK, float(work.flops), float(work.nbytes), work.precision), kind)


@_cached
def sweep(elements: float, bytes_each: float, kind: str = "streaming") -> Kernel:
    """A fused kernel that does next to no arithmetic on each element."""
    return Kernel(make_call(_WORK, float(elements), float(elements * bytes_each), "fp32"), kind)


def _matrix(groups: int, rows: int, columns: int, dtype: str, turned: bool) -> Tensor:
    shape, strides = (groups, rows, columns), (rows * columns, *((1, rows) if turned else (columns, 1)))
    return Tensor(shape, dtype, strides) if groups > 1 else Tensor(shape[1:], dtype, strides[1:])


@_cached
def products(groups: int, rows: int, inputs: int, outputs: int, precision: str) -> Passes:
    """`groups` products [rows, inputs] @ [outputs, inputs]ᵀ, and the gradients of both operands."""
    dtype, fp8 = PRECISION_DTYPES[precision], precision == "fp8"

    def product(m: int, k: int, n: int, turned: tuple[bool, bool]) -> Kernel:
        left, right = (False, True) if fp8 else turned  # FP8 kernels take only this layout
        operands = _matrix(groups, m, k, dtype, left), _matrix(groups, k, n, dtype, right)
        name = "aten::bmm" if groups > 1 else "aten::_scaled_mm" if fp8 else "aten::mm"
        return Kernel(make_call(name, *operands), "fp8_matmul" if fp8 else "matmul")

    gradients = product(rows, outputs, inputs, (False, False)), product(outputs, rows, inputs, (True, False))
    return (product(rows, inputs, outputs, (False, True)),), gradients


@_cached
def fused_attention(
    query: tuple[int, int, int, int], kv_heads: int, keys: int, causal: bool, dropout: bool, precision: str, cudnn: bool
) -> Passes:
    """`query` is (samples, heads, length, width). Without `cudnn`, the kernel is FlashAttention's on every GPU."""
    dtype = PRECISION_DTYPES[precision]
    q, kv = Tensor(query, dtype), Tensor((query[0], kv_heads, keys, query[3]), dtype)
    backends = None if cudnn else ("flash", "efficient", "math")
    arguments = (q, kv, kv, None, 0.1 * dropout, causal, None, kv_heads != query[1], backends)
    kind, name = "attention" if cudnn else "flash_attention", "aten::scaled_dot_product_attention"
    return (Kernel(make_call(name, *arguments), kind),), (Kernel(make_call(f"{name}_backward", *arguments), kind),)


def _streaming(name: str, *arguments: Tensor | tuple[int] | int) -> tuple[Kernel]:
    return (Kernel(make_call(f"aten::{name}", *arguments), "streaming"),)


@_cached
def softmax(rows: int, length: int, precision: str) -> Passes:
    x = Tensor((rows, length), PRECISION_DTYPES[precision])
    return _streaming("_softmax", x, -1), _streaming("_softmax_backward_data", x, x, -1)


@_cached
def norm(rows: int, length: int, kind: str, precision: str) -> Passes:
    x, name = (
        Tensor((rows, length), PRECISION_DTYPES[precision]),
        "_fused_rms_norm" if kind == "rms" else "native_layer_norm",
    )
    return _streaming(name, x, (length,)), _streaming(f"{name}_backward", x, x, (length,))


@_cached
def gelu(elements: int, precision: str) -> Passes:
    x = Tensor((elements,), PRECISION_DTYPES[precision])
    return _streaming("gelu", x), _streaming("gelu_backward", x, x)
