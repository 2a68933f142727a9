"""Vidur's linear layers of language models, in fp16."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fit.sources.operators.timings import Row, Timing, projections, sampled_rows
from kerbitat.gpus import Gpu, find

_ROWS_PER_MODEL = 20  # chosen
_GPU_NAMES = {"a100": "A100 SXM4 80GB"}  # chosen: the tables don't tell SXM from PCIe


def timings(folder: Path) -> Iterator[Timing]:
    for gpu_folder in sorted(folder.glob("vidur/compute/*/")):
        for path in sorted(gpu_folder.glob("*/*/mlp.csv.gz")):
            gpu = find(_GPU_NAMES.get(gpu_folder.name, gpu_folder.name))
            table = pd.read_csv(path).rename(columns=_as_identifier)
            for row in sampled_rows(table, _ROWS_PER_MODEL):
                yield from _block_timings(row, gpu)


def _as_identifier(column: str) -> str:
    return column.removeprefix("time_stats.").replace(".", "_")


def _block_timings(row: Row, gpu: Gpu) -> Iterator[Timing]:
    head_width = row.n_embd // row.n_head
    block = projections(
        hidden=row.n_embd,
        kv_width=head_width * row.n_kv_head,
        ffn_width=row.n_expanded_embd,
        gated=row.use_gated_mlp,
        shards=row.num_tensor_parallel_workers,
    )
    for layer, time_ms in (
        (block.qkv, row.attn_pre_proj_median),
        (block.attention_output, row.attn_post_proj_median),
        (block.up, row.mlp_up_proj_median),
        (block.down, row.mlp_down_proj_median),
    ):
        yield Timing(gpu, [layer.call(row.num_tokens, "float16")], 1e3 * time_ms)
