"""CUDA's autocast, for meta tensors. The lists of ops are those of PyTorch's documentation of `torch.amp`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch

from kerbitat.capture.dry import private
from kerbitat.capture.dry.operators import map_tensors, schema_of, tensors_in
from kerbitat.capture.dry.storages import Block, Ledger, Place
from kerbitat.capture.patches import Patches

_LOWER = """
    _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm
    bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell scaled_dot_product_attention
"""
_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa norm.Scalar norm.ScalarOpt_dim
"""
_FLOAT32_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"


@dataclass(eq=False)
class CachedCast:
    """Autocast casts a weight once, and keeps the copy until its region ends."""

    weight: int  # its id
    block: Block | None
    uses: int = 0
    is_cleared: bool = False


class Autocast:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.cached: dict[int, CachedCast] = {}
        self._pretended: dict[int, tuple[object, Callable[[], NoReturn]]] = {}

    def pretend_cached(self, weight: int, storage: object, on_use: Callable[[], NoReturn]) -> None:
        """Hold the memory of a copy that a replayed pass would have made. There is no such tensor to use again."""
        self._pretended[weight] = storage, on_use

    def count_cached(self, weights: Iterable[int]) -> int:
        held = self.cached.keys() | self._pretended.keys()
        return len(held.intersection(weights)) if held else 0

    def install(self, patches: Patches, library: Any) -> None:
        policies = {_LOWER: self._lower, _FLOAT32: self._float32, _FLOAT32_RESULT: self._result, _WIDEST: self._widest}
        for names, policy in policies.items():
            for op in map(private.operator, names.split()):
                if op is not None and private.has_kernel(op, "AutocastCUDA"):
                    library.impl(op, partial(self._kernel, policy, op), "AutocastCUDA")
        patches.wrap(torch, "clear_autocast_cache", self._clear)

    def _clear(self, original: Callable[[], None]) -> None:
        for cast in self.cached.values():
            cast.is_cleared = True
        for cache in (self._casts, self.cached, self._pretended):
            cache.clear()
        original()

    def _kernel(self, policy: Any, op: private.Operator, *args: Any, **kwargs: Any) -> Any:
        with private.no_autocast(), private.no_function_modes():
            args, kwargs = policy(op, args, kwargs)
            return op(*args, **kwargs)

    def _is_eligible(self, tensor: torch.Tensor) -> bool:
        on_gpu = tensor.is_cuda or self._ledger.place(tensor) is Place.GPU
        return on_gpu and tensor.is_floating_point() and tensor.dtype is not torch.float64

    def cast(self, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dtype is dtype or not self._is_eligible(tensor):
            return tensor
        weight = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf
        caching = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not weight or private.is_view(tensor) or not caching:
            return tensor.to(dtype)
        if id(tensor) in self._pretended:
            self._pretended[id(tensor)][1]()
        if id(tensor) not in self._casts:
            with torch.enable_grad():  # A cast made under no_grad may be reused where gradients are wanted.
                self._casts[id(tensor)] = tensor, tensor.to(dtype)
            self.cached[id(tensor)] = CachedCast(id(tensor), self._ledger.find(self._casts[id(tensor)][1]))
        self.cached[id(tensor)].uses += 1
        return self._casts[id(tensor)][1]

    def _lower(self, op: private.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        return map_tensors(partial(self.cast, torch.get_autocast_dtype("cuda")), (args, kwargs))

    def _float32(self, op: private.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        return map_tensors(partial(self.cast, torch.float32), (args, kwargs))

    def _result(self, op: private.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        position = list(dict(schema_of(op).arguments)).index("dtype")
        if self._is_eligible(args[0]) and schema_of(op).bind(args, kwargs)[position] is None:
            return args[:position], kwargs | {"dtype": torch.float32}
        return args, kwargs

    def _widest(self, op: private.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        wide = any(tensor.dtype is torch.float32 and self._is_eligible(tensor) for tensor in tensors_in(args))
        return (self._float32 if wide else self._lower)(op, args, kwargs)
