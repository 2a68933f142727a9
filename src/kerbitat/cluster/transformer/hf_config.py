"""From a Hugging Face config to the keys of a job's model."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kerbitat.cluster.common.keys import either, shown
from kerbitat.errors import InputError
from kerbitat.gpus.reading import read_text

Config = dict[str, Any]
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")


def _common(c: Config, ffn: str = "intermediate_size") -> Config:
    return {
        "layers": c["num_hidden_layers"],
        "hidden": c["hidden_size"],
        "heads": c["num_attention_heads"],
        "ffn": c[ffn],
    }


def _llama(c: Config) -> Config:
    return _common(c) | {
        "kv_heads": c.get("num_key_value_heads"),
        "head_dim": c.get("head_dim"),
        "vocab": c["vocab_size"],
        "gated": True,
        "tied": c.get("tie_word_embeddings", c["model_type"] == "gemma"),
        "bias": c.get("attention_bias"),
        "mlp_bias": c.get("mlp_bias", False),
        "qkv_bias": c.get("attention_bias", c["model_type"].startswith("qwen2")),
        "qk_norm": c["model_type"].startswith("qwen3"),
    }


def _mixtral(c: Config) -> Config:
    return _llama(c) | {"experts": c["num_local_experts"], "experts_per_token": c["num_experts_per_tok"]}


def _qwen_moe(c: Config) -> Config:
    if c.get("mlp_only_layers") or c.get("decoder_sparse_step", 1) != 1:
        raise InputError("This model has both dense and expert blocks. Describe it with one kind, by the job's keys.")
    return _llama(c) | {
        "experts": c.get("num_experts") or c["num_local_experts"],
        "experts_per_token": c["num_experts_per_tok"],
        "expert_ffn": c["moe_intermediate_size"],
        "shared_ffn": c.get("shared_expert_intermediate_size"),
    }


def _gpt2(c: Config) -> Config:
    shape = {"layers": c["n_layer"], "hidden": c["n_embd"], "heads": c["n_head"], "ffn": c.get("n_inner")}
    return shape | {"vocab": c["vocab_size"], "positions": c["n_positions"], "tied": c.get("tie_word_embeddings", True)}


def _neox(c: Config) -> Config:
    return _common(c) | {"vocab": c["vocab_size"], "rotary": True, "tied": c.get("tie_word_embeddings", False)}


def _vit(c: Config) -> Config:
    labels = c.get("id2label")
    return _common(c) | {
        "image_size": c["image_size"],
        "patch_size": c["patch_size"],
        "channels": c.get("num_channels"),
        "classes": len(labels) if isinstance(labels, dict) else c.get("num_labels", 2),  # 2 is transformers' default
        "qkv_bias": c.get("qkv_bias"),
    }


_READERS: dict[str, Callable[[Config], Config]] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3", "gemma", "phi3"], _llama),
    **dict.fromkeys(["qwen2_moe", "qwen3_moe"], _qwen_moe),
    "mixtral": _mixtral,
    "gpt2": _gpt2,
    "gpt_neox": _neox,
    "vit": _vit,
}


def model_keys(source: object) -> Config:
    """`source` is the path of a config.json or of its folder, or a model's id on the hub."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"model.config is {shown(source)}. Give the path of a config.json, or a hub id, in quotes.")
    text = read_text(_located(os.fspath(source)), "a Hugging Face config.json")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}. Give a Hugging Face config.json.") from None
    kind = config.get("model_type") if isinstance(config, dict) else None
    if not isinstance(kind, str) or kind not in _READERS:
        raise InputError(
            f"{source} has the model_type {shown(kind)}, and kerbitat reads {either(_READERS)}. "
            "Describe the model by layers, hidden, heads, ffn and vocab instead."
        )
    try:
        return {key: value for key, value in _READERS[kind](config).items() if value is not None}
    except KeyError as error:
        raise InputError(f"{source} lacks the key {error}. Give the model's whole config.json.") from None


def _located(source: str) -> Path | str:
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        return Path(path, "config.json")
    name = source.removeprefix("hf:")
    if os.path.exists(path) or source.endswith(".json") or not _HUB_ID.fullmatch(name):
        return path
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(
            f"{source} is not a file. To fetch it from the Hugging Face hub, run: pip install huggingface_hub"
        ) from None
    try:
        return hf_hub_download(name, "config.json")
    except Exception as error:  # the hub's client raises those of its HTTP library too
        raise InputError(
            f"{source} is not a file, and its config.json could not be fetched from the Hugging Face hub "
            f"({type(error).__name__}). Check the name and your access to the model, or give the file's path."
        ) from error
