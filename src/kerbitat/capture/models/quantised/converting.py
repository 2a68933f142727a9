"""Puts quantised layers in the place of a transformers model's own."""

from typing import Any

from torch import nn

from kerbitat.capture.models.linears import head_of, is_plain_linear, sizes_of
from kerbitat.capture.models.quantised.experts import PackedExperts, are_experts
from kerbitat.capture.models.quantised.layers import quantised_linear
from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.quantisation.schemes import Packed, Quantisation

_FUSED_KERNELS = NoticeKind(
    "quantized_kernels_assumed",
    Weight.MAJOR,
    "The {kind} layers are priced as a serving engine's fused kernels, by an estimate that was not measured. A GPU "
    "with no tensor cores for their format is taken to unpack the weights to 16 bits as it multiplies.",
)
_EXPERTS_LEFT = NoticeKind(
    "experts_not_quantized",
    Weight.MAJOR,
    "The experts' weights are not quantized, since {kind} converts only linear layers in this model.{remedy}",
)
_NOTHING_CONVERTED = NoticeKind("nothing_quantized", Weight.MAJOR, "The model has no layer that {kind} converts.")
_STACKED = 3  # dimensions, in the weights of all experts


def _kept_layers(model: Any, quantisation: Quantisation) -> set[nn.Module]:
    """As in transformers: those that share an embedding's weight or are to stay in float32, and mostly the head."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    in_float32 = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    linears = {name: module for name, module in model.named_modules() if is_plain_linear(module)}
    kept = {one for name, one in linears.items() if id(one.weight) in tables or in_float32 & set(name.split("."))}
    if quantisation.includes_head:
        return kept
    *_, (last_parameter, _) = model.named_parameters()
    return kept | {head_of(model), linears.get(last_parameter.removesuffix(".weight"))}


def _has_stacked_experts(name: str, module: nn.Module) -> bool:
    return "expert" in name and any(weight.dim() == _STACKED for weight in module.parameters(recurse=False))


def quantise(model: Any, quantisation: Quantisation) -> list[Notice]:
    kept = _kept_layers(model, quantisation)
    converted = 0
    leaves_experts = False
    for name, module in list(model.named_modules()):
        # A checkpoint has a layer for each expert, and its config names those.
        scheme = quantisation.scheme_of(f"{name}.0.down_proj" if are_experts(module) else name)
        if scheme is None or module in kept:
            continue
        if is_plain_linear(module):
            model.set_submodule(name, quantised_linear(*sizes_of(module), module.bias, scheme))
            converted += 1
        elif are_experts(module) and isinstance(scheme, Packed):
            model.set_submodule(name, PackedExperts(module, scheme))
            converted += 1
        else:
            leaves_experts |= _has_stacked_experts(name, module)

    notices = [] if converted else [_NOTHING_CONVERTED(kind=quantisation.name)]
    if converted and quantisation.is_fused:
        notices.append(_FUSED_KERNELS(kind=quantisation.name))
    if leaves_experts:
        remedy = "" if quantisation.is_fused else " Kinds such as int4 and fp8 convert most models' experts too."
        notices.append(_EXPERTS_LEFT(kind=quantisation.name, remedy=remedy))
    return notices
