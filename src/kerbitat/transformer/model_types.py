"""From a Hugging Face config to the keys of a model's description, for the types that need no transformers.

A key that a reader sets to None is left to its default.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from kerbitat.common.wording import shown
from kerbitat.errors import InputError

Config = dict[str, Any]
Reader = Callable[[Config], Config]

_DEFAULT_LABELS = 2  # as in transformers
_GLOBAL, _SLIDING, _CHUNKED = "full_attention", "sliding_attention", "chunked_attention"


def _sizes(config: Config) -> Config:
    return {
        "layers": config["num_hidden_layers"],
        "hidden": config["hidden_size"],
        "heads": config["num_attention_heads"],
        "ffn": config["intermediate_size"],
    }


def _numbers(config: Config) -> range:
    """Of the blocks."""
    return range(config["num_hidden_layers"])


def _decoder(config: Config) -> Config:
    """Llama's, from which the others differ."""
    return _sizes(config) | {
        "kv_heads": config.get("num_key_value_heads"),
        "head_dim": config.get("head_dim"),
        "vocab": config["vocab_size"],
        "gated": True,
        "tied": config.get("tie_word_embeddings", False),
        "bias": config.get("attention_bias"),
        "mlp_bias": config.get("mlp_bias", False),
    }


def _with(**keys: Any) -> Reader:
    return lambda _: keys


def _windows(config: Config, window: int | None, is_global: Callable[[int], bool]) -> Config:
    """`is_global` tells by a block's number, unless the config lists their types."""
    if not window:
        return {}
    if kinds := config.get("layer_types"):
        return {"window": window, "global_blocks": [number for number, kind in enumerate(kinds) if kind == _GLOBAL]}
    return {"window": window, "global_blocks": list(filter(is_global, _numbers(config)))}


def _sliding(config: Config) -> Config:
    """Where there is a `sliding_window_pattern`, the last of each so many blocks is global."""
    period = config.get("sliding_window_pattern") or 0
    return _windows(config, config.get("sliding_window"), lambda number: period > 0 and (number + 1) % period == 0)


def _qwen_sliding(is_global: Callable[[int, int], bool]) -> Reader:
    """`is_global` takes a block's number and `max_window_layers`."""

    def read(config: Config) -> Config:
        window = config["sliding_window"] if config.get("use_sliding_window") else None
        return _windows(config, window, lambda number: is_global(number, config["max_window_layers"]))

    return read


def _experts(config: Config) -> Config:
    """transformers has three names for their number."""
    counts = (config.get(key) for key in ("n_routed_experts", "num_experts", "num_local_experts"))
    return {
        "experts": next(filter(None, counts), None) or config["default_experts"],
        "experts_per_token": config["num_experts_per_tok"],
        "expert_ffn": config.get("moe_intermediate_size"),
    }


def _qwen_experts(config: Config) -> Config:
    listed = config.get("mlp_only_layers") or ()
    step = config.get("decoder_sparse_step", 1)
    return _experts(config) | {
        "dense_blocks": [number for number in _numbers(config) if number in listed or (number + 1) % step],
        "shared_ffn": config.get("shared_expert_intermediate_size"),
    }


def _deepseek_experts(config: Config) -> Config:
    return _experts(config) | {
        "dense_blocks": list(_numbers(config)[: config["first_k_dense_replace"]]),
        "shared_ffn": (config["n_shared_experts"] or 0) * config["moe_intermediate_size"],
        "shared_gate": False,
    }


def _latent_attention(config: Config) -> Config:
    return {
        "kv_heads": None,
        "head_dim": config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
        "rope_dim": config["qk_rope_head_dim"],
        "value_dim": config["v_head_dim"],
        "kv_rank": config["kv_lora_rank"],
        "q_rank": config["q_lora_rank"],
    }


def _glm(config: Config) -> Config:
    return {"bias": False, "qkv_bias": config.get("attention_bias"), "qk_norm": config.get("use_qk_norm")}


def _qwen2_moe(config: Config) -> Config:
    return {"bias": False, "qkv_bias": config.get("qkv_bias", True)}


def _llama4(config: Config) -> Config:
    step = config["interleave_moe_layer_step"]
    with_experts = config.get("moe_layers")
    if with_experts is None:
        with_experts = _numbers(config)[step - 1 :: step]
    rotated = config.get("no_rope_layers")  # Despite its name, 1 is for a block that rotates.

    def is_global(number: int) -> bool:
        return not rotated[number] if rotated else (number + 1) % config["no_rope_layer_interval"] == 0

    windows = _windows(config, config["attention_chunk_size"], is_global)
    return (
        _experts(config)
        | (windows and windows | {"chunked": True})
        | {
            "ffn": config["intermediate_size_mlp"],
            "expert_ffn": config["intermediate_size"],
            "shared_ffn": config["intermediate_size"],
            "shared_gate": False,
            "dense_blocks": [number for number in _numbers(config) if number not in with_experts],
            "qk_norm": config["use_qk_norm"],
            "qk_norm_scales": "none",
        }
    )


def _gpt2(config: Config) -> Config:
    return {
        "layers": config["n_layer"],
        "hidden": config["n_embd"],
        "heads": config["n_head"],
        "ffn": config.get("n_inner"),
        "vocab": config["vocab_size"],
        "positions": config["n_positions"],
        "tied": config.get("tie_word_embeddings", True),
    }


def _neox(config: Config) -> Config:
    return _sizes(config) | {
        "vocab": config["vocab_size"],
        "rotary": True,
        "tied": config.get("tie_word_embeddings", False),
        "bias": config.get("attention_bias"),
        "mlp_bias": True,
    }


def _vit(config: Config) -> Config:
    labels = config.get("id2label")
    return _sizes(config) | {
        "image_size": config["image_size"],
        "patch_size": config["patch_size"],
        "channels": config.get("num_channels"),
        "classes": len(labels) if isinstance(labels, dict) else config.get("num_labels", _DEFAULT_LABELS),
        "qkv_bias": config.get("qkv_bias"),
    }


class _Type(NamedTuple):
    readers: tuple[Reader, ...]  # A later one overrides an earlier one.
    defaults: Config  # transformers' own, for what a config leaves out


def _like_llama(*readers: Reader, **defaults: Any) -> _Type:
    return _Type((_decoder, *readers), defaults)


_QK_NORM = _with(qk_norm=True)
_WIDE_QK_NORM = _with(qk_norm=True, qk_norm_scales="each-head")
_QWEN_DENSE_WINDOWS = _qwen_sliding(lambda number, first_sliding: number < first_sliding)

_QWEN = {"vocab_size": 151936, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {"vocab_size": 256000, "head_dim": 256, "tie_word_embeddings": True}
_GEMMA_2 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}

TYPES = {
    "llama": _like_llama(),
    "llama4_text": _like_llama(
        _llama4, num_key_value_heads=8, head_dim=128, intermediate_size_mlp=16384, default_experts=16,
        num_experts_per_tok=1, interleave_moe_layer_step=1, no_rope_layer_interval=4, attention_chunk_size=8192,
        use_qk_norm=True,
    ),
    "mistral": _like_llama(_sliding, num_key_value_heads=8, sliding_window=4096),
    "mixtral": _like_llama(_sliding, _experts, num_key_value_heads=8, default_experts=8, num_experts_per_tok=2),
    "phi3": _like_llama(_sliding),
    "qwen2": _like_llama(_with(qkv_bias=True), _QWEN_DENSE_WINDOWS, num_key_value_heads=32, **_QWEN),
    "qwen3": _like_llama(_QK_NORM, _QWEN_DENSE_WINDOWS, num_key_value_heads=32, head_dim=128, **_QWEN),
    "qwen2_moe": _like_llama(
        _qwen2_moe, _qwen_experts, _qwen_sliding(lambda number, end: number % 2 == 1 or number >= end),
        num_key_value_heads=16, default_experts=60, num_experts_per_tok=4, moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632, **_QWEN,
    ),
    "qwen3_moe": _like_llama(
        _QK_NORM, _qwen_experts, _qwen_sliding(lambda *_: False), _with(shared_ffn=None),
        num_key_value_heads=4, default_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, **_QWEN,
    ),
    "gemma": _like_llama(num_key_value_heads=16, **_GEMMA),
    "gemma2": _like_llama(_sliding, _with(post_norms=True), sliding_window_pattern=2, **_GEMMA_2),
    "gemma3_text": _like_llama(
        _sliding, _with(post_norms=True), _QK_NORM, sliding_window_pattern=6, **_GEMMA_2 | {"vocab_size": 262208}
    ),
    "olmo": _like_llama(_with(norm="plain")),
    "olmo2": _like_llama(_WIDE_QK_NORM),
    "olmo3": _like_llama(_WIDE_QK_NORM, _sliding, sliding_window=4096, sliding_window_pattern=4),
    "olmoe": _like_llama(_WIDE_QK_NORM, _experts, default_experts=64, num_experts_per_tok=8),
    "deepseek_v2": _like_llama(
        _latent_attention, _deepseek_experts,
        default_experts=64, n_shared_experts=2, moe_intermediate_size=1407, first_k_dense_replace=0, **_LATENT,
    ),
    "deepseek_v3": _like_llama(
        _latent_attention, _deepseek_experts, default_experts=256, num_experts_per_tok=8, n_shared_experts=1,
        moe_intermediate_size=2048, first_k_dense_replace=3, **_LATENT,
    ),
    "glm4_moe": _like_llama(
        _glm, _deepseek_experts, num_key_value_heads=8, default_experts=128, num_experts_per_tok=8,
        n_shared_experts=1, moe_intermediate_size=1408, first_k_dense_replace=1,
    ),
    "minimax_m2": _like_llama(
        _WIDE_QK_NORM, _experts, num_key_value_heads=8, head_dim=128, default_experts=256, num_experts_per_tok=8
    ),
    "gpt_oss": _like_llama(
        _sliding, _experts, _with(sinks=True, mlp_bias=True, router_bias=True), num_key_value_heads=8, head_dim=64,
        attention_bias=True, sliding_window=128, sliding_window_pattern=2, default_experts=128, num_experts_per_tok=4,
    ),
    "gpt2": _Type((_gpt2,), {}),
    "gpt_neox": _Type((_neox,), {}),
    "vit": _Type((_vit,), {}),
}  # fmt: skip
TYPES["kimi_k2"] = TYPES["deepseek_v3"]


def keys_of(config: Config, name: str) -> Config:
    """The config's type is one of TYPES."""
    model_type = TYPES[config["model_type"]]
    return _read(model_type.readers, model_type.defaults | config, name)


def _read(readers: tuple[Reader, ...], config: Config, name: str) -> Config:
    found: Config = {}
    try:
        for read in readers:
            found |= read(config)
    except KeyError as error:
        raise InputError(f"{name} lacks the key {error}. Give the model's whole config.json.") from None
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"{name} has a value of the wrong kind ({error}). Give the model's own config.json.") from None
    return {key: value for key, value in found.items() if value is not None}


def attention_in(config: Config, name: str) -> Config:
    """The windows and the latent vectors in a config of any type, which transformers has completed."""
    kinds = set(config.get("layer_types") or ())
    if unknown := sorted(kinds - {_GLOBAL, _SLIDING, _CHUNKED}):
        raise InputError(f"{name} has blocks of the type {shown(unknown[0])}, which a job cannot express.")
    readers: list[Reader] = [_latent_attention] if config.get("kv_lora_rank") else []
    if _CHUNKED in kinds:
        readers.append(lambda _: _windows(config, config["attention_chunk_size"], bool) | {"chunked": True})
    elif _SLIDING in kinds or not kinds:
        readers.append(_sliding)
    return _read(tuple(readers), config, name)


def text_model_of(config: Config) -> Config:
    """That of a multimodal config, and otherwise the config itself."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    inherited = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    model_type = text.get("model_type")
    return (
        inherited | text | {"model_type": model_type if isinstance(model_type, str) else f"{config['model_type']}_text"}
    )


def left_out_of(config: Config) -> list[str]:
    text = text_model_of(config)
    notes = []
    if text is not config:
        notes.append("Only the config's text model is counted, not its encoders of images or sound.")
    if text.get("num_nextn_predict_layers"):
        notes.append("The config's multi-token prediction is not counted, unless training.mtp_layers asks for it.")
    return notes
