"""The shape of a language model, from the weights that transformers makes for it on the meta device."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from kerbitat.capture.failures import describe_error
from kerbitat.capture.models.hugging_face import config_and_class, quiet_and_offline
from kerbitat.errors import InputError

Keys = dict[str, Any]

_PLAIN_MATRICES, _GATED_MATRICES = 2, 3  # of an MLP
_USUAL_NORMS = 2  # in a block


class _InexpressibleError(Exception):
    def __init__(self, module: nn.Module, reason: str) -> None:
        self.module = module
        self.reason = reason


def shape_of(name: str, settings: Keys) -> tuple[Keys, Keys]:
    """The keys of a job's [model] table, and the config as transformers has completed it.

    Windows and latent attention are left out of the first, since the config says more of them than the weights do.
    """
    with quiet_and_offline():
        config, _ = config_and_class(name, settings)
        try:
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config)
        except Exception as error:  # Each model checks its config in its own way.
            raise InputError(
                f"{name} is no language model that transformers can build: {describe_error(error)}"
            ) from None
    try:
        return _model_keys(model), model.config.to_dict()
    except _InexpressibleError as error:
        path = next(path for path, module in model.named_modules() if module is error.module)
        raise InputError(
            f"A job cannot express the layer {path or 'model'} ({type(error.module).__name__}) of {name}: "
            f"{error.reason}. Describe the model by the job's keys, or dry-run it with `kerbitat predict`."
        ) from None


def _model_keys(model: Any) -> Keys:
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise _InexpressibleError(model, "it has no list of blocks")
    blocks = max(lists, key=lambda found: sum(weight.numel() for weight in found.parameters()))
    vocab, hidden = model.get_input_embeddings().weight.shape
    keys = {"layers": len(blocks), "hidden": hidden, "vocab": vocab} | _ends_keys(model, blocks, hidden)

    dense_blocks = []
    for number, block in enumerate(blocks):
        own = _block_keys(block, model.config, hidden)
        if differing := [key for key in own if keys.get(key, own[key]) != own[key]]:
            raise _InexpressibleError(block, f"its {differing[0]} differs from that of an earlier block")
        keys |= own
        if "experts" not in own:
            dense_blocks.append(number)
    return keys | {"dense_blocks": dense_blocks} if "experts" in keys else keys


def _ends_keys(model: Any, blocks: nn.Module, hidden: int) -> Keys:
    """Of all that is outside the blocks."""
    table = model.get_input_embeddings().weight
    logits = model.get_output_embeddings().weight
    keys: Keys = {"tied": logits is table, "rotary": True}
    known = {table, logits, *blocks.parameters()}
    for module in model.modules():
        for weight in _matrices(module.parameters(recurse=False)):
            if weight in known:
                continue
            if not isinstance(module, nn.Embedding) or weight.shape[1] != hidden or "positions" in keys:
                raise _InexpressibleError(module, "it is neither the embedding, nor its positions, nor the logits")
            keys |= {"positions": weight.shape[0], "rotary": False}
    return keys


def _matrices(weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [weight for weight in weights if weight.dim() > 1]


def _is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def _has_bias(module: nn.Module) -> bool:
    return any("bias" in name for name, _ in module.named_parameters(recurse=False))


def _weighted(module: nn.Module) -> list[nn.Module]:
    """Its layers that hold matrices, in their order."""
    return [one for one in module.modules() if _matrices(one.parameters(recurse=False)) and not _is_norm(one)]


def _block_keys(block: nn.Module, config: Any, hidden: int) -> Keys:
    attentions = [child for child in block.children() if "Attention" in type(child).__name__]
    others = [child for child in block.children() if child not in attentions and _weighted(child)]
    if len(attentions) != 1:
        raise _InexpressibleError(next(iter(others), block), "its block does not have one attention and one MLP")
    norms = [child for child in block.children() if _is_norm(child)]
    mlp_layers = [layer for child in others for layer in _weighted(child)]
    return (
        _attention_keys(attentions[0], config, hidden)
        | _mlp_keys(others[0] if others else block, mlp_layers, config, hidden)
        | {"norm": "layer" if any(map(_has_bias, norms)) else "rms", "post_norms": len(norms) >= 2 * _USUAL_NORMS}
    )


def _attention_keys(attention: nn.Module, config: Any, hidden: int) -> Keys:
    layers = _weighted(attention)
    heads = config.num_attention_heads
    keys: Keys = {"heads": heads, "sinks": hasattr(attention, "sinks")}
    if not layers or not all(layer.weight.dim() == 2 for layer in layers if hasattr(layer, "weight")):
        raise _InexpressibleError(attention, "it is not made of linear layers")
    keys |= {"qkv_bias": _has_bias(layers[0]), "bias": _has_bias(layers[-1])}
    if getattr(config, "kv_lora_rank", None):
        weight_count = _latent_weight_count(config, hidden)
    else:
        head_dim = getattr(attention, "head_dim", None) or hidden // heads
        is_multi_query = getattr(config, "multi_query", False) and not getattr(
            config, "new_decoder_architecture", False
        )
        kv_heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_kv_heads", None) or heads
        kv_heads = 1 if is_multi_query else kv_heads
        weight_count = 2 * hidden * (heads + kv_heads) * head_dim
        scales = sum(weight.numel() for one in attention.modules() if _is_norm(one) for weight in one.parameters())
        keys |= {"kv_heads": kv_heads, "head_dim": head_dim, "qk_norm": scales > 0}
        keys["qk_norm_scales"] = "each-head" if scales > 2 * head_dim else "shared"
    if _weight_count(layers) != weight_count:
        raise _InexpressibleError(attention, "it has other weights than those of queries, keys, values and its output")
    return keys


def _latent_weight_count(config: Any, hidden: int) -> int:
    heads = config.num_attention_heads
    query_width = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    to_queries = config.q_lora_rank * (hidden + query_width) if config.q_lora_rank else hidden * query_width
    to_latent = hidden * (config.kv_lora_rank + config.qk_rope_head_dim)
    from_latent = config.kv_lora_rank * heads * (config.qk_nope_head_dim + config.v_head_dim)
    return to_queries + to_latent + from_latent + heads * config.v_head_dim * hidden


def _weight_count(layers: list[nn.Module]) -> int:
    return sum(weight.numel() for layer in layers for weight in _matrices(layer.parameters(recurse=False)))


def _mlp_keys(mlp: nn.Module, layers: list[nn.Module], config: Any, hidden: int) -> Keys:
    """transformers keeps all experts' weights in tensors of three dimensions."""
    weights = [weight for layer in layers for weight in _matrices(layer.parameters(recurse=False))]
    stacked = [weight for weight in weights if weight.dim() == 3]
    keys = {"mlp_bias": any(_has_bias(layer) for layer in layers[-1:])}
    if not stacked:
        gated, ffn = _mlp_shape(mlp, weights, hidden)
        return keys | {"gated": gated, "ffn": ffn}

    experts = stacked[0].shape[0]
    gated, expert_ffn = _mlp_shape(mlp, [weight[0] for weight in stacked], hidden)
    unstacked = [weight for weight in weights if weight.dim() == 2 and hidden in weight.shape]
    routers = [weight for weight in unstacked if weight.numel() == experts * hidden]
    shared = [
        weight for weight in unstacked if weight.numel() > hidden and not any(weight is one for one in routers[:1])
    ]
    if not routers or not getattr(config, "num_experts_per_tok", None):
        raise _InexpressibleError(mlp, "its experts have no plain router")
    return {
        "gated": gated,
        "experts": experts,
        "experts_per_token": config.num_experts_per_tok,
        "expert_ffn": expert_ffn,
        "shared_ffn": _mlp_shape(mlp, shared, hidden)[1] if shared else 0,
        "shared_gate": any(weight.numel() == hidden for weight in unstacked),
    }


def _mlp_shape(mlp: nn.Module, weights: list[torch.Tensor], hidden: int) -> tuple[bool, int]:
    """Whether it is gated, and its width."""
    widths = [weight.numel() // hidden for weight in weights if weight.dim() == 2 and hidden in weight.shape]
    ffn = min(widths, default=0)
    if not ffn or len(widths) < len(weights) or sum(widths) not in (_PLAIN_MATRICES * ffn, _GATED_MATRICES * ffn):
        raise _InexpressibleError(mlp, "it is neither an MLP nor a mixture of them")
    return sum(widths) == _GATED_MATRICES * ffn, ffn
