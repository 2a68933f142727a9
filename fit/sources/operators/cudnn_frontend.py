"""cudnn-frontend's attention and norms, forward and backward, in bf16."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fit.sources.operators.timings import Row, Timing, attention_call
from kerbitat.gpus import find
from kerbitat.record import Tensor, make_call


def timings(folder: Path) -> Iterator[Timing]:
    for path in sorted(folder.glob("cudnn-frontend/sdpa*/results/**/*.csv*")):
        table = pd.read_csv(path).query("success and backend == 'cudnn' and data_type == 'bfloat16'")
        is_plain = table.sliding_window_size.isna() & ~table.deterministic_bwd
        for row in table[is_plain].itertuples():
            yield from _attention_timings(row)

    for path in sorted(folder.glob("cudnn-frontend/norms/results/*/*.csv")):
        table = pd.read_csv(path).query("success and backend == 'pytorch'")
        for row in table.itertuples():
            yield from _norm_timings(row)


def _attention_timings(row: Row) -> Iterator[Timing]:
    query = Tensor((row.batch_size, row.num_q_heads, row.q_seqlen, row.head_dim_qk), "bfloat16")
    key = Tensor((row.batch_size, row.num_kv_heads, row.kv_seqlen, row.head_dim_qk), "bfloat16")
    value = Tensor((row.batch_size, row.num_kv_heads, row.kv_seqlen, row.head_dim_vo), "bfloat16")

    directions = ("fwd", "bwd") if row.profile_pass == "both" else (row.profile_pass,)
    for direction in directions:
        call = attention_call(query, key, value, causal=row.attn_mask != "no_mask", backward=direction == "bwd")
        # Some tables have a column for each direction, and others a row.
        column = f"{direction}_time_ms" if hasattr(row, f"{direction}_time_ms") else "time_ms"
        yield Timing(find(row.gpu_name), [call], 1e3 * getattr(row, column, 0))


def _norm_timings(row: Row) -> Iterator[Timing]:
    gpu = find(row.gpu_name)
    name = "aten::_fused_rms_norm" if "rms" in row.norm_type else "aten::native_layer_norm"
    x = Tensor((row.N, row.C), "bfloat16")
    gradient = x
    normalized_shape = (row.C,)
    yield Timing(gpu, [make_call(name, x, normalized_shape)], 1e3 * row.fwd_time_ms)
    yield Timing(gpu, [make_call(f"{name}_backward", gradient, x, normalized_shape)], 1e3 * row.bwd_time_ms)
