"""LLMServingSim's linear layers of Llama models, as Transformers and vLLM run them."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fit.sources.operators.timings import Linear, Timing, projections, sampled_rows
from kerbitat.gpus import Gpu, find

_ROWS_PER_TABLE = 300  # chosen
_GPU_NAMES = {"A6000": "RTX A6000", "RTXPRO6000": "RTX PRO 6000 Blackwell Server"}

# The sizes are from the models' configs. vLLM joins layers that share their input, and Transformers does not.
_LLAMA_8B = projections(hidden=4096, kv_width=1024, ffn_width=14336, gated=True)
_LLAMA_1B = projections(hidden=2048, kv_width=512, ffn_width=8192, gated=True)
_LLAMA_8B_IN_TRANSFORMERS = {
    "q_proj": Linear(4096, 4096),
    "k_proj": Linear(4096, 1024),
    "up_proj": Linear(4096, 14336),
    "down_proj": Linear(14336, 4096),
}


def timings(folder: Path) -> Iterator[Timing]:
    for model_folder in sorted(folder.glob("llmservingsim/hf/*/meta-llama/*")):
        for path in model_folder.glob("tp1/layers.csv.gz"):
            yield from _in_transformers(pd.read_csv(path), _gpu_of(model_folder))
    for model_folder in sorted(folder.glob("llmservingsim/vllm/*/meta-llama/*")):
        for path in model_folder.glob("bf16/tp1/dense.csv.gz"):
            yield from _in_vllm(pd.read_csv(path), _gpu_of(model_folder), model=model_folder.name)


def _gpu_of(model_folder: Path) -> Gpu:
    name = model_folder.parent.parent.name
    return find(_GPU_NAMES.get(name, name))


def _in_transformers(table: pd.DataFrame, gpu: Gpu) -> Iterator[Timing]:
    layers = _LLAMA_8B_IN_TRANSFORMERS
    table = table.rename(columns={"latency(ns)": "time_ns", "input": "tokens"})
    for row in sampled_rows(table[table.layer_name.isin(layers)], _ROWS_PER_TABLE):
        yield Timing(gpu, [layers[row.layer_name].call(row.tokens, "float16")], row.time_ns / 1e3)


def _in_vllm(table: pd.DataFrame, gpu: Gpu, model: str) -> Iterator[Timing]:
    block = _LLAMA_8B if "8B" in model else _LLAMA_1B
    layers = {
        "qkv_proj": block.qkv,
        "o_proj": block.attention_output,
        "gate_up_proj": block.up,
        "down_proj": block.down,
    }
    for row in sampled_rows(table[table.layer.isin(layers)], _ROWS_PER_TABLE):
        yield Timing(gpu, [layers[row.layer].call(row.tokens, "bfloat16")], row.time_us)
