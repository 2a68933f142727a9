"""DeepBench's matmuls, convolutions and RNNs. A workbook has a sheet for each precision, and that several tables."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from fit.families import family_of
from fit.observations import Observation, Run, runs_of
from fit.sources.operators.timings import ConvolutionGeometry
from kerbitat.gpus import Gpu, find
from kerbitat.ops import Target, parts_of
from kerbitat.record import Settings, Tensor, make_call

_SETTINGS = Settings(cudnn_tf32=False, cudnn_benchmark=True)
_GPU_OF_WORKBOOK = {
    "1080Ti": "GTX 1080 Ti",
    "M40": "M40",
    "T4": "T4",
    "TitanX": "GeForce GTX TITAN X (Maxwell)",
    "TitanX_Pascal": "TITAN X (Pascal)",
    "TitanXp": "TITAN Xp",
    "V100": "Tesla V100 SXM2 16GB",
}

# Chosen: these times are from the host's clock, so quicker rows may show only their launches.
_LEAST_MATMUL_MS = 0.05
_LEAST_CONVOLUTION_MS = 0.04

_FP16_ALIGNMENT = 8  # The benchmark pads other sizes to this, for tensor cores.
_CUDNN_LSTM_MODE = 2
_CUDNN_GRU_MODE = 3
_ARGUMENTS_BEFORE_MODE = {"aten::_cudnn_rnn": 5, "aten::_cudnn_rnn_backward": 9}  # not counting the input


# The columns of each table. A cell that holds no number is read as 0.
class _MatmulRow(NamedTuple):
    m: int
    n: int
    k: int
    a_transposed: bool
    b_transposed: bool
    time_ms: float


class _ConvolutionRow(NamedTuple):
    width: int
    height: int
    channels_in: int
    batch: int
    channels_out: int
    filter_width: int
    filter_height: int
    padding_across: int
    padding_down: int
    stride_across: int
    stride_down: int
    forward_ms: float
    input_gradient_ms: float
    weight_gradient_ms: float


class _RnnRow(NamedTuple):
    hidden: int
    batch: int
    time_steps: int
    forward_ms: float
    input_gradient_ms: float


def observations(folder: Path) -> Iterator[Observation]:
    for workbook, gpu_name in _GPU_OF_WORKBOOK.items():
        path = folder / f"deepbench/train/DeepBench_NV_{workbook}.xlsx"
        with warnings.catch_warnings(action="ignore"):
            sheets = pd.read_excel(path, sheet_name=None, header=None)
        for title, sheet in sheets.items():
            if "FP" in title:
                dtype = "float16" if "16" in title else "float32"
                yield from _of_sheet(sheet, find(gpu_name), dtype)


def _of_sheet(sheet: pd.DataFrame, gpu: Gpu, dtype: str) -> Iterator[Observation]:
    # Convolutions and RNNs count only from cuDNN 7 on, which is what the GPUs with tensor cores were timed with.
    has_recent_cudnn = bool(gpu.fp16_tflops)
    table = ""
    for title, _application, *cells in sheet.itertuples(index=False):
        if isinstance(title, str):
            table = title
        if table.startswith("Dense"):
            yield from _of_matmul(_matmul_row(cells), gpu, dtype)
        elif table.startswith("Conv") and has_recent_cudnn:
            yield from _of_convolution(_convolution_row(cells), gpu, dtype)
        elif table.endswith(("LSTM", "GRU")) and has_recent_cudnn:
            mode = _CUDNN_LSTM_MODE if table.endswith("LSTM") else _CUDNN_GRU_MODE
            yield from _of_rnn(_rnn_row(cells), mode, gpu, dtype)


def _numbers(cells: list[Any]) -> list[float]:
    return pd.to_numeric(pd.Series(cells, dtype=object), errors="coerce").fillna(0).tolist()


def _matmul_row(cells: list[Any]) -> _MatmulRow:
    m, n, k, a_layout, b_layout, _blank, time_ms, *_ = cells
    *sizes, time_ms = _numbers([m, n, k, time_ms])
    return _MatmulRow(*map(int, sizes), a_layout == "T", b_layout == "T", time_ms)


def _convolution_row(cells: list[Any]) -> _ConvolutionRow:
    *sizes, forward_ms, input_gradient_ms, weight_gradient_ms = _numbers(cells[: len(_ConvolutionRow._fields)])
    return _ConvolutionRow(*map(int, sizes), forward_ms, input_gradient_ms, weight_gradient_ms)


def _rnn_row(cells: list[Any]) -> _RnnRow:
    hidden, batch, time_steps, _blank, forward_ms, input_gradient_ms, *_ = _numbers(cells)
    return _RnnRow(int(hidden), int(batch), int(time_steps), forward_ms, input_gradient_ms)


def _of_matmul(row: _MatmulRow, gpu: Gpu, dtype: str) -> Iterator[Observation]:
    is_padded = dtype == "float16" and any(size % _FP16_ALIGNMENT for size in (row.m, row.n, row.k))
    if not row.m or row.time_ms <= _LEAST_MATMUL_MS or is_padded:
        return

    # The table's matrices are column-major, and its A B is Bᵀ Aᵀ to PyTorch.
    left = Tensor((row.n, row.k), dtype, strides=(1, row.n) if row.b_transposed else None)
    right = Tensor((row.k, row.m), dtype, strides=(1, row.k) if row.a_transposed else None)
    runs = runs_of([(make_call("aten::mm", left, right), 1)], gpu, _SETTINGS)
    yield _observation("deepbench", gpu, runs, row.time_ms)


def _of_convolution(row: _ConvolutionRow, gpu: Gpu, dtype: str) -> Iterator[Observation]:
    is_padded = dtype == "float16" and row.channels_in % _FP16_ALIGNMENT
    if not row.width or is_padded:
        return

    x = Tensor((row.batch, row.channels_in, row.height, row.width), dtype)
    weight = Tensor((row.channels_out, row.channels_in, row.filter_height, row.filter_width), dtype)
    bias = None
    geometry = ConvolutionGeometry.plain(
        stride=(row.stride_down, row.stride_across), padding=(row.padding_down, row.padding_across)
    )
    arguments = (x, weight, bias, *geometry)

    gradient = x  # a stand-in: the rule works out the output's shape itself
    only_for_input = (True, False, False)
    only_for_weight = (False, True, False)
    for call, time_ms in (
        (make_call("aten::convolution", *arguments), row.forward_ms),
        (make_call("aten::convolution_backward", gradient, *arguments, only_for_input), row.input_gradient_ms),
        (make_call("aten::convolution_backward", gradient, *arguments, only_for_weight), row.weight_gradient_ms),
    ):
        if time_ms > _LEAST_CONVOLUTION_MS:
            parts = parts_of(call, Target(gpu, _SETTINGS)) or ()
            yield _observation("deepbench convolution", gpu, [Run(parts)], time_ms)


def _of_rnn(row: _RnnRow, mode: int, gpu: Gpu, dtype: str) -> Iterator[Observation]:
    if row.time_steps <= 1 or not row.forward_ms:
        return

    x = Tensor((row.time_steps, row.batch, row.hidden), dtype)
    projection_size = 0
    layers = 1
    for name, time_ms in (("aten::_cudnn_rnn", row.forward_ms), ("aten::_cudnn_rnn_backward", row.input_gradient_ms)):
        unread = [None] * _ARGUMENTS_BEFORE_MODE[name]
        call = make_call(name, x, *unread, mode, row.hidden, projection_size, layers)
        parts = parts_of(call, Target(gpu, _SETTINGS)) or ()
        recurrence = parts[-1:]  # The benchmark skips the matmuls with the input.
        yield _observation("deepbench", gpu, [Run(recurrence)], time_ms)


def _observation(dataset: str, gpu: Gpu, runs: list[Run], time_ms: float) -> Observation:
    """A problem is named for its FLOPs, so that it falls into the same fold on every GPU."""
    flops = runs[0].parts[0].flops
    return Observation(dataset, gpu, runs, 1e3 * time_ms, family=family_of(f"{flops:.0f} FLOPs"))
