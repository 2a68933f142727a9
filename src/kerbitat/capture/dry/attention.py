"""Attention, recorded as it was called: which kernel runs it depends on a GPU that a dry run does not know.

A call that keeps something for backward has a second output, the rows' log-sum-exp. A ninth argument lists the
backends that are allowed, where that is not all of them.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kerbitat.capture.dry import private
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.storages import META, Place

FORWARD = "aten::scaled_dot_product_attention"
BACKWARD = f"{FORWARD}_backward"
_FUSES_BROADCASTS = (2, 14)  # the first release that fuses inputs with no batch, or with one head of keys for all
_SWITCHES = {
    "cudnn": torch.backends.cuda.cudnn_sdp_enabled,
    "flash": torch.backends.cuda.flash_sdp_enabled,
    "efficient": torch.backends.cuda.mem_efficient_sdp_enabled,
    "math": torch.backends.cuda.math_sdp_enabled,
}


def allowed_backends() -> tuple[str, ...]:
    return tuple(name for name, is_on in _SWITCHES.items() if is_on())


def restriction(allowed: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The ninth argument, if there is one."""
    return [allowed] if len(allowed) < len(_SWITCHES) else []


def _result_like(tensor: Tensor, width: int) -> Tensor:
    """The half-precision kernels keep their input's order of dimensions; the other puts positions before heads."""
    order = sorted(range(3), key=lambda dim: -tensor.stride(dim)) if tensor.dtype.itemsize == 2 else [0, 2, 1]
    return torch.empty_permuted((*tensor.shape[:3], width), (*order, 3), dtype=tensor.dtype, device=META)


def _forward(run: Dispatcher, arguments: list[Any], training: bool) -> list[Tensor]:
    query, _, value = arguments[:3]
    with private.real_cpu():
        outputs = [_result_like(query, value.shape[3])]
        if training:
            outputs.append(torch.empty(query.shape[:3], dtype=torch.float32, device=META))
        run.record(FORWARD, arguments, outputs)
    return outputs


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Dispatcher, *arguments: Any) -> Tensor:
        outputs = run.tape.python.uncounted(partial(_forward, run, list(arguments), training=True))
        ctx.save_for_backward(*arguments[:4], *outputs)
        ctx.run, ctx.options = run, arguments[4:]
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        query, key, value, mask, *_ = ctx.saved_tensors
        with private.real_cpu():
            grads: list[Any] = [_result_like(tensor, tensor.shape[3]) for tensor in (query, key, value)]
            # The kernel writes a mask's gradient for every sample and head, and autograd then sums it.
            grads.append(mask.new_empty(*query.shape[:3], key.shape[2]) if ctx.needs_input_grad[4] else None)
            ctx.run.record(BACKWARD, [query, key, value, mask, *ctx.options], grads)
        return None, *grads, *[None] * len(ctx.options)


def can_be_fused(query: Tensor, key: Tensor, value: Tensor, is_grouped: bool) -> bool:
    """If not, the plain definition broadcasts them, or raises PyTorch's own error."""
    inputs = (query, key, value)
    if allowed_backends() == ("math",):
        return False
    if not all(t.dim() == 4 and t.numel() and t.dtype is query.dtype and t.size(0) == query.size(0) for t in inputs):
        return False
    if private.RELEASE >= _FUSES_BROADCASTS and key.shape[1] == value.shape[1] == 1:
        is_grouped = True
    heads_match = query.shape[1] % key.shape[1] == 0 if is_grouped else query.shape[1] == key.shape[1]
    return bool(heads_match and query.shape[3] == key.shape[3] and key.shape[2] == value.shape[2])


def has_dense_rows(*tensors: Tensor | None) -> bool:
    """Every fused kernel needs that, of a mask too."""
    return all(tensor is None or tensor.stride(-1) == 1 for tensor in tensors)


def as_bias(mask: Tensor | None, query: Tensor) -> Tensor | None:
    if mask is None or mask.dtype is not torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype, device=META))


def attend(run: Dispatcher, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Any:
    learned_mask = mask is not None and mask.requires_grad and torch.is_grad_enabled()
    allowed = tuple(name for name in allowed_backends() if not (learned_mask and name == "cudnn"))
    inputs = (query, key, value)
    if private.RELEASE >= _FUSES_BROADCASTS and all(tensor.dim() == 3 for tensor in inputs):
        batched_mask = mask[None] if mask is not None and mask.dim() == 3 else mask
        out = attend(run, query[None], key[None], value[None], batched_mask, *options)
        return out if out is NotImplemented else out.squeeze(0)
    is_on_gpu = run.ledger.place(query) is Place.GPU
    if not is_on_gpu or allowed == ("math",) or not can_be_fused(query, key, value, is_grouped=options[3]):
        return NotImplemented
    if mask is not None and mask.dtype is torch.bool and not has_dense_rows(mask):  # which its bias would not show
        return NotImplemented

    mask = as_bias(mask, query)
    arguments = [*inputs, mask, *options, *restriction(allowed)]
    if learned_mask or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)):
        return _Attention.apply(run, *arguments)
    return run.tape.python.uncounted(partial(_forward, run, arguments, training=False))[0]
