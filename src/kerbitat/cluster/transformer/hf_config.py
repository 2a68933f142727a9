"""From a Hugging Face config to the keys of a model's description.

Each model type has a reader. A key that a reader sets to None is left to its default.
"""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kerbitat.cluster.common.wording import either, shown
from kerbitat.errors import InputError
from kerbitat.gpus.reading import read_text

Config = dict[str, Any]
_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")  # a name or owner/name, each of up to 96 characters
_DEFAULT_LABELS = 2  # as in transformers


def _common(config: Config) -> Config:
    return {
        "layers": config["num_hidden_layers"],
        "hidden": config["hidden_size"],
        "heads": config["num_attention_heads"],
        "ffn": config["intermediate_size"],
    }


def _llama(config: Config) -> Config:
    return _common(config) | {
        "kv_heads": config.get("num_key_value_heads"),
        "head_dim": config.get("head_dim"),
        "vocab": config["vocab_size"],
        "gated": True,
        "tied": config.get("tie_word_embeddings", config["model_type"] == "gemma"),
        "bias": config.get("attention_bias"),
        "mlp_bias": config.get("mlp_bias", False),
        "qkv_bias": config.get("attention_bias", config["model_type"].startswith("qwen2")),
        "qk_norm": config["model_type"].startswith("qwen3"),
    }


def _mixtral(config: Config) -> Config:
    return _llama(config) | {"experts": config["num_local_experts"], "experts_per_token": config["num_experts_per_tok"]}


def _qwen_moe(config: Config) -> Config:
    if config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1:
        raise InputError("This model has both dense and expert blocks. Describe it with one kind, by the job's keys.")
    return _llama(config) | {
        "experts": config.get("num_experts") or config["num_local_experts"],
        "experts_per_token": config["num_experts_per_tok"],
        "expert_ffn": config["moe_intermediate_size"],
        "shared_ffn": config.get("shared_expert_intermediate_size"),
    }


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
    return _common(config) | {
        "vocab": config["vocab_size"],
        "rotary": True,
        "tied": config.get("tie_word_embeddings", False),
    }


def _vit(config: Config) -> Config:
    labels = config.get("id2label")
    return _common(config) | {
        "image_size": config["image_size"],
        "patch_size": config["patch_size"],
        "channels": config.get("num_channels"),
        "classes": len(labels) if isinstance(labels, dict) else config.get("num_labels", _DEFAULT_LABELS),
        "qkv_bias": config.get("qkv_bias"),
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
    text = read_text(_config_path(os.fspath(source)), "a Hugging Face config.json")
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}. Give a Hugging Face config.json.") from None
    model_type = config.get("model_type") if isinstance(config, dict) else None
    if not isinstance(model_type, str) or model_type not in _READERS:
        raise InputError(
            f"{source} has the model_type {shown(model_type)}, and kerbitat reads {either(_READERS)}. "
            "Describe the model by layers, hidden, heads, ffn and vocab instead."
        )
    try:
        found = _READERS[model_type](config)
    except KeyError as error:
        raise InputError(f"{source} lacks the key {error}. Give the model's whole config.json.") from None
    return {key: value for key, value in found.items() if value is not None}


def _config_path(source: str) -> Path | str:
    path = os.path.expanduser(source)
    if os.path.isdir(path):
        return Path(path, "config.json")
    name = source.removeprefix("hf:")
    if os.path.exists(path) or source.endswith(".json") or not _HUB_ID.fullmatch(name):
        return path
    return _download(name, source)


def _download(name: str, source: str) -> str:
    """`source` is the model's name as the user wrote it."""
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
