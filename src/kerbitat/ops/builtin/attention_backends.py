"""The kernel that PyTorch picks for attention on a given GPU.

These are the rules and the numbers of `select_sdp_backend` in PyTorch 2.11, with CUDA 13 and cuDNN 9.19.
"""

from typing import Literal, NamedTuple, get_args

from kerbitat.gpus.spec import Gpu
from kerbitat.precision import FP16, FP32, HALF_DTYPES
from kerbitat.record import Tensor

Backend = Literal["flash", "cudnn", "efficient", "math"]
BACKENDS: tuple[Backend, ...] = get_args(Backend)

_VOLTA, _AMPERE, _HOPPER, _BLACKWELL = 7, 8, 9, 10
_SMALL_SHARED_MEMORY = ((8, 6), (8, 9), (12, 0), (12, 1))  # 100 KB for each SM
_VECTOR_BYTES = 16


class Attention(NamedTuple):
    """The query, key and value are [batch, heads, length, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: bool
    causal: bool
    is_backward: bool
    is_training: bool

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def key_heads(self) -> int:
        return self.key.shape[1]

    @property
    def queries(self) -> int:
        return self.query.shape[2]

    @property
    def keys(self) -> int:
        return self.key.shape[2]

    @property
    def width(self) -> int:
        return self.query.shape[3]

    @property
    def value_width(self) -> int:
        return self.value.shape[3]

    @property
    def rows(self) -> int:
        """Heads, over the whole batch."""
        return self.query.shape[0] * self.heads

    @property
    def scores(self) -> int:
        return self.rows * self.queries * self.keys


def choose_backend(attention: Attention, gpu: Gpu, allowed: tuple[object, ...] = BACKENDS) -> Backend:
    major = gpu.compute_capability[0]
    cudnn_can = "cudnn" in allowed and _cudnn_can(attention, gpu)
    if cudnn_can and major in (_HOPPER, _BLACKWELL):
        return "cudnn"
    if "flash" in allowed and _flash_can(attention, gpu):
        return "flash"
    if "efficient" in allowed and _efficient_can(attention, gpu):
        return "efficient"
    return "cudnn" if cudnn_can and "math" not in allowed else "math"


def _cudnn_can(attention: Attention, gpu: Gpu) -> bool:
    major = gpu.compute_capability[0]
    if major < _AMPERE or attention.query.dtype not in HALF_DTYPES:
        return False
    widths = attention.width, attention.value_width
    widest = 256 if major == _HOPPER else 128
    is_narrow = max(widths) <= widest or (major == _BLACKWELL and widths == (192, 128))
    is_aligned = all(width % 8 == 0 for width in widths)
    return is_narrow and is_aligned and attention.keys > 1 and not (attention.dropout and attention.queries == 1)


def _flash_can(attention: Attention, gpu: Gpu) -> bool:
    width = attention.width
    if gpu.compute_capability[0] < _AMPERE or attention.query.dtype not in HALF_DTYPES or attention.mask:
        return False
    if width != attention.value_width or width > 256 or (attention.causal and attention.queries != attention.keys):
        return False
    needs_wide_backward = attention.is_training and width > 192 and (width <= 224 or attention.dropout)
    return not (needs_wide_backward and gpu.compute_capability in _SMALL_SHARED_MEMORY)


def _efficient_can(attention: Attention, gpu: Gpu) -> bool:
    major = gpu.compute_capability[0]
    dtype = attention.query.dtype
    dtypes = (FP32.dtype, *HALF_DTYPES) if major >= _AMPERE else (FP32.dtype, FP16.dtype)
    if dtype not in dtypes or attention.heads != attention.key_heads:
        return False
    uses_tensor_cores = major >= _AMPERE or (major == _VOLTA and dtype == FP16.dtype)
    vector = _VECTOR_BYTES // attention.query.itemsize if uses_tensor_cores else 1
    return attention.width % vector == 0 and attention.value_width % vector == 0
