"""Attention in compiled code. The compiler needs one of the fused ops, and the dry run leaves their choice for later.

So attention is traced as one of two ops, which the compiler treats alike, and is recorded as it was called.
"""

from typing import Any

import torch
from torch import Tensor

from kerbitat.capture.dry import attention
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.operators import Schema

_aten = torch.ops.aten
_ANY_HEADS = _aten._scaled_dot_product_cudnn_attention.default
_LEARNED_MASK = _aten._scaled_dot_product_efficient_attention.default
STOOD_IN_FOR = [f"{op.name()}{ending}" for op in (_ANY_HEADS, _LEARNED_MASK) for ending in ("", "_backward")]


def traced_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Any:
    dropout, is_causal, scale, is_grouped = options
    if not query.is_cuda or not attention.can_be_fused(query, key, value, is_grouped):
        return NotImplemented
    if not attention.has_dense_rows(query, key, value, mask):
        return NotImplemented

    mask = attention.as_bias(mask, query)
    learns_mask = mask is not None and mask.requires_grad
    trains = torch.is_grad_enabled() and (learns_mask or any(one.requires_grad for one in (query, key, value)))
    if learns_mask and mask is not None:
        mask = mask.expand(*query.shape[:3], key.shape[2])
    op = _LEARNED_MASK if learns_mask or query.dtype is torch.float32 else _ANY_HEADS
    return op(query, key, value, mask, trains, dropout, is_causal, scale=scale)[0]


def record_attention(run: Dispatcher, schema: Schema, bound: list[Any]) -> Any:
    """For any op of STOOD_IN_FOR."""
    named = dict(zip(dict(schema.arguments), bound, strict=True))
    inputs = [named[name] for name in ("query", "key", "value", "attn_bias")]
    is_grouped = named["query"].shape[1] != named["key"].shape[1]
    arguments = [*inputs, named["dropout_p"], named["is_causal"], named["scale"], is_grouped]

    results = schema.op(*bound[:-1], scale=named["scale"])
    if "compute_log_sumexp" in named:
        run.record(attention.FORWARD, arguments, results[: 2 if named["compute_log_sumexp"] else 1])
    else:
        run.record(attention.BACKWARD, arguments, results)
    return results
