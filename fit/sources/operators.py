"""Others' timings of single operators."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fit.families import family_of
from fit.observations import Observation, Run, balance_gpus, runs_of
from kerbitat.gpus import Gpu, find
from kerbitat.ops import Target, parts_of
from kerbitat.record import Call, Settings, Tensor, make_call

Row = tuple[Gpu, list[Call], float]  # the time is in microseconds
_PLAIN = Settings(cudnn_tf32=False)
_TUNED = Settings(cudnn_tf32=False, cudnn_benchmark=True)
_BF16 = "bfloat16"


def _some(table: pd.DataFrame, count: int) -> Iterator:
    return table.sample(min(count, len(table)), random_state=0).itertuples()


def _linear(m: int, k: int, n: int, dtype: str, bias: bool = False) -> Call:
    operands = Tensor((m, k), dtype), Tensor((k, n), dtype, (1, k))
    return make_call("aten::addmm", Tensor((n,), dtype), *operands) if bias else make_call("aten::mm", *operands)


def _attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, backward: bool = False) -> Call:
    name = "aten::scaled_dot_product_attention" + "_backward" * backward
    return make_call(name, q, k, v, None, 0.0, causal, None, q.shape[1] != k.shape[1])


def _neusight_call(kind: str, row: pd.Series) -> Call:
    if kind == "linear":
        return _linear(row.B * row.M, row.N, row.K, "float32", bias=True)
    if kind == "bmm":
        return make_call("aten::bmm", *(Tensor((row.B, *s), "float32") for s in ((row.M, row.N), (row.N, row.K))))
    if kind == "conv":
        x = Tensor((row.B, row.Input_Channel, row.Input_Size, row.Input_Size), "float32")
        weight = Tensor((row.Output_Channel, row.Input_Channel, row.Kernel_Szie, row.Kernel_Szie), "float32")
        bias, geometry = Tensor(weight.shape[:1], "float32"), ((row.Stride,), (row.Padding,), (1,), False, (0,), 1)
        return make_call("aten::convolution", x, weight, bias, *geometry)
    x = Tensor((row.B, row.H), "float32")
    others = {"softmax": ("_softmax", -1), "ln": ("native_layer_norm", (row.H,)), "pow": ("atan2", x)}
    others |= {name: (name, x) for name in ("add", "mul", "div")} | {f"{n}u": (n, 2) for n in ("add", "mul", "div")}
    name, second = others.get(kind, (kind, None))
    return make_call(f"aten::{name}", x, second)


def _neusight(folder: Path) -> Iterator[Row]:
    """Each time includes a launch, which the table's quickest rows show. Rows that it dominates are left out."""
    for path in sorted(folder.glob("neusight/*/*.csv.gz")):
        kind, table = path.parent.name, pd.read_csv(path)
        if kind == "powu":
            continue  # its cost depends on the exponent, which the table does not give
        gpu, floor = find(path.name.removesuffix(".csv.gz").replace("_", " ")), table.Latency.min()
        counts = {"linear": 900, "bmm": 900, "conv": 500, "softmax": 150, "ln": 150}
        for row in _some(table[table.Latency > 4 * floor], counts.get(kind, 25)):
            yield gpu, [_neusight_call(kind, row)], 1e3 * (row.Latency - 0.7 * floor)


def _aiconfigurator(folder: Path) -> Iterator[Row]:
    """L2 is not flushed there, so rows that it could serve are left out."""
    for path in sorted(folder.glob("aiconfigurator/*/gemm/sglang/*/*.parquet")):
        table = pd.read_parquet(path)
        gpu = find(table.device.iloc[0])
        table = table[(table.m >= 256) | (table.n * table.k > gpu.l2_mb * 2**20)]
        for rows, count in ((table.m >= 512, 700), (table.m < 512, 400)):
            for row in _some(table[rows & (table.gemm_dtype == _BF16)], count):
                yield gpu, [_linear(row.m, row.k, row.n, _BF16)], 1e3 * row.latency
        for row in _some(table[(table.gemm_dtype == "fp8") & (table.n >= 4096) & (table.k >= 1024)], 200):
            x = Tensor((row.m, row.k), _BF16)
            quantise = make_call("aten::copy_", Tensor(x.shape, "float8"), x)
            yield gpu, [quantise, _linear(row.m, row.k, row.n, "float8")], 1e3 * row.latency


def _aiconfigurator_attention(folder: Path) -> Iterator[Row]:
    patterns = ("attention/sglang/*/*.parquet", "encoder_attention/vllm/*/*.parquet")
    for path in sorted(path for pattern in patterns for path in folder.glob(f"aiconfigurator/*/{pattern}")):
        table, kind = pd.read_parquet(path), path.name.split("_")[0]
        gpu, defaults = find(table.device.iloc[0]), {"kv_cache_dtype": _BF16, "window_size": 0, "step": 0}
        if "window_size" in table and gpu.name == "B200":
            continue  # these imply more than the GPU's peak
        table = table.assign(**{name: value for name, value in defaults.items() if name not in table})
        table = table.query(f"attn_dtype == kv_cache_dtype == '{_BF16}' and kernel_source != 'triton'")
        for row in _some(table[(table.latency > 0.05) & (table.window_size == 0)], 60 if kind == "generation" else 200):
            q = Tensor((row.batch_size, row.num_heads, row.isl, row.head_dim), _BF16)
            heads = getattr(row, "num_key_value_heads", row.num_heads)
            k = Tensor((row.batch_size, heads, row.isl + row.step, row.head_dim), _BF16)
            yield gpu, [_attention(q, k, k, kind == "context")], 1e3 * row.latency


def _pipeweave(folder: Path) -> Iterator[Row]:
    for name, table in pd.read_csv(folder / "pipeweave/gemm_fp8_test.csv.gz").groupby("hardware"):
        for row in _some(table, 150):
            yield find(str(name)), [_linear(row.M, row.K, row.N, "float8")], row.avg_duration


def _projections(hidden: int, kv: int, ffn: int, gated: bool, shards: int = 1) -> list[tuple[int, int]]:
    """(inputs, outputs) of a transformer layer's four products: QKV, attention's output, up and down."""
    qkv, up = (hidden + 2 * kv) // shards, ffn * (1 + gated) // shards
    return [(hidden, qkv), (hidden // shards, hidden), (hidden, up), (ffn // shards, hidden)]


def _vidur(folder: Path) -> Iterator[Row]:
    for path in sorted(folder.glob("vidur/compute/*/*/*/mlp.csv.gz")):
        gpu = find({"a100": "A100 SXM4 80GB"}.get(path.parts[-4], path.parts[-4]))
        table = pd.read_csv(path).rename(columns=lambda name: name.removeprefix("time_stats.").replace(".", "_"))
        for row in _some(table, 20):
            kv, shards = row.n_embd // row.n_head * row.n_kv_head, row.num_tensor_parallel_workers
            sizes = _projections(row.n_embd, kv, row.n_expanded_embd, row.use_gated_mlp, shards)
            for layer, size in zip(("attn_pre", "attn_post", "mlp_up", "mlp_down"), sizes, strict=True):
                yield gpu, [_linear(row.num_tokens, *size, "float16")], 1e3 * getattr(row, f"{layer}_proj_median")


def _llmservingsim(folder: Path) -> Iterator[Row]:
    names = {"A6000": "RTX A6000", "RTXPRO6000": "RTX PRO 6000 Blackwell Server"}
    for path in sorted(folder.glob("llmservingsim/hf/*/meta-llama/*/tp1/layers.csv.gz")):
        gpu, table = find(names.get(path.parts[-5], path.parts[-5])), pd.read_csv(path)
        sizes = {"q_proj": (4096, 4096), "k_proj": (4096, 1024), "up_proj": (4096, 14336), "down_proj": (14336, 4096)}
        for row in _some(table[table.layer_name.isin(sizes)].rename(columns={"latency(ns)": "ns"}), 300):
            yield gpu, [_linear(row.input, *sizes[row.layer_name], "float16")], row.ns / 1e3
    for path in sorted(folder.glob("llmservingsim/vllm/*/meta-llama/*/bf16/tp1/dense.csv.gz")):
        gpu, table = find(names.get(path.parts[-6], path.parts[-6])), pd.read_csv(path)
        shape = (4096, 1024, 14336) if "8B" in path.parts[-4] else (2048, 512, 8192)
        sizes = dict(zip(("qkv_proj", "o_proj", "gate_up_proj", "down_proj"), _projections(*shape, True), strict=True))
        for row in _some(table[table.layer.isin(sizes)], 300):
            yield gpu, [_linear(row.tokens, *sizes[row.layer], _BF16)], row.time_us


def _cudnn_frontend(folder: Path) -> Iterator[Row]:
    for path in sorted(folder.glob("cudnn-frontend/sdpa*/results/**/*.csv*")):
        table = pd.read_csv(path).query(f"success and backend == 'cudnn' and data_type == '{_BF16}'")
        for row in table[table.sliding_window_size.isna() & ~table.deterministic_bwd].itertuples():
            q = Tensor((row.batch_size, row.num_q_heads, row.q_seqlen, row.head_dim_qk), _BF16)
            widths = row.head_dim_qk, row.head_dim_vo
            k, v = (Tensor((row.batch_size, row.num_kv_heads, row.kv_seqlen, width), _BF16) for width in widths)
            for way in ("fwd", "bwd") if row.profile_pass == "both" else (row.profile_pass,):
                call = _attention(q, k, v, row.attn_mask != "no_mask", way == "bwd")
                yield find(row.gpu_name), [call], 1e3 * getattr(row, f"{way}_time_ms", getattr(row, "time_ms", 0))
    for path in sorted(folder.glob("cudnn-frontend/norms/results/*/*.csv")):
        for row in pd.read_csv(path).query("success and backend == 'pytorch'").itertuples():
            x, name = (
                Tensor((row.N, row.C), _BF16),
                "_fused_rms_norm" if "rms" in row.norm_type else "native_layer_norm",
            )
            yield find(row.gpu_name), [make_call(f"aten::{name}", x, (row.C,))], 1e3 * row.fwd_time_ms
            yield find(row.gpu_name), [make_call(f"aten::{name}_backward", x, x, (row.C,))], 1e3 * row.bwd_time_ms


def _deepbench_sheet(sheet: pd.DataFrame, gpu: Gpu, dtype: str) -> Iterator[tuple[str, list[Run], float]]:
    table, target = "", Target(gpu, _TUNED)
    for title, _, *cells in sheet.itertuples(index=False):
        table = title if isinstance(title, str) else table
        numbers = pd.to_numeric(pd.Series(cells[:14]), errors="coerce").fillna(0).tolist()
        sizes = [int(number) for number in numbers]
        if table.startswith("Dense") and numbers[6] > 0.05 and sizes[0]:
            m, n, k = sizes[:3]  # of column-major matrices
            a = Tensor((n, k), dtype, (1, n) if cells[4] == "T" else None)
            b = Tensor((k, m), dtype, (1, k) if cells[3] == "T" else None)
            if dtype == "float32" or not (m % 8 or n % 8 or k % 8):  # the benchmark pads the others
                yield "deepbench", runs_of([(make_call("aten::mm", a, b), 1)], gpu, _TUNED), numbers[6]
        elif table.startswith("Conv") and sizes[0] and gpu.fp16_tflops and (dtype == "float32" or sizes[2] % 8 == 0):
            w, h, c, n, k, s, r, pad_w, pad_h, stride_w, stride_h = sizes[:11]
            x, weight = Tensor((n, c, h, w), dtype), Tensor((k, c, r, s), dtype)
            geometry = (stride_h, stride_w), (pad_h, pad_w), (1, 1), False, (0, 0), 1
            calls = [make_call("aten::convolution", x, weight, None, *geometry)]
            for wanted in ((True, False, False), (False, True, False)):
                calls.append(make_call("aten::convolution_backward", x, x, weight, None, *geometry, wanted))
            for call, ms in zip(calls, numbers[11:14], strict=True):
                if ms > 0.04:
                    yield "deepbench convolution", [Run(parts_of(call, target) or ())], ms
        elif table.endswith(("LSTM", "GRU")) and sizes[2] > 1 and numbers[4] and gpu.fp16_tflops:
            x, mode = Tensor((sizes[2], sizes[1], sizes[0]), dtype), 2 if table.endswith("LSTM") else 3
            for name, blanks, ms in (("_cudnn_rnn", 5, numbers[4]), ("_cudnn_rnn_backward", 9, numbers[5])):
                parts = parts_of(make_call(f"aten::{name}", x, *[None] * blanks, mode, sizes[0], 0, 1), target)
                yield "deepbench", [Run((parts or ())[-1:])], ms  # it skips the products with the input


def _deepbench(folder: Path) -> Iterator[Observation]:
    """Convolutions and RNNs count only from cuDNN 7 on."""
    names = {"1080Ti": "GTX 1080 Ti", "M40": "M40", "T4": "T4", "TitanX": "GeForce GTX TITAN X (Maxwell)"}
    names |= {"TitanX_Pascal": "TITAN X (Pascal)", "TitanXp": "TITAN Xp", "V100": "Tesla V100 SXM2 16GB"}
    for stem, name in names.items():
        with warnings.catch_warnings(action="ignore"):
            sheets = pd.read_excel(folder / f"deepbench/train/DeepBench_NV_{stem}.xlsx", None, header=None)
        for title, sheet in sheets.items():
            if "FP" in title:
                for dataset, runs, ms in _deepbench_sheet(sheet, find(name), "float16" if "16" in title else "float32"):
                    yield Observation(
                        dataset, find(name), runs, 1e3 * ms, family=family_of(f"{runs[0].parts[0].flops:.0f} FLOPs")
                    )


def observations(data: Path) -> list[Observation]:
    folder = data / "public/operators"
    readers = {
        "neusight": _neusight, "aiconfigurator": _aiconfigurator, "aiconfigurator attention": _aiconfigurator_attention,
        "pipeweave": _pipeweave, "vidur": _vidur, "llmservingsim": _llmservingsim, "cudnn-frontend": _cudnn_frontend,
    }  # fmt: skip
    found = [
        Observation(dataset, gpu, runs_of([(call, 1) for call in calls], gpu, _PLAIN), time_us)
        for dataset, read in readers.items()
        for gpu, calls, time_us in read(folder)
        if time_us > 0
    ]
    for o in found:
        if o.dataset == "neusight":  # each is one call: only a long one meets the power limit as a step does
            o.weight = o.time_us**0.25
    found += _deepbench(folder)
    balance_gpus(found)
    return found
