"""NeuSight's fp32 operators. Each time is of one eager call, with its launch. All constants here are chosen."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fit.sources.operators.timings import ConvolutionGeometry, Linear, Row, Timing, sampled_rows
from kerbitat.gpus import find
from kerbitat.record import Call, Tensor, make_call

# How many rows are taken of each kind of op on each GPU.
_ROWS_OF_KIND = {"linear": 900, "bmm": 900, "conv": 500, "softmax": 150, "ln": 150}
_POINTWISE_ROWS = 25

# A table's floor is the time of its quickest row, which is mostly the launch.
_LAUNCH_SHARE_OF_FLOOR = 0.7
_LEAST_TIME_IN_FLOORS = 4

_WEIGHT_EXPONENT = 0.25  # on a row's time: only a long call meets the power limit as a step does
_ANY_SCALAR = 2


def timings(folder: Path) -> Iterator[Timing]:
    for path in sorted(folder.glob("neusight/*/*.csv.gz")):
        kind = path.parent.name
        if kind == "powu":
            continue  # its cost depends on the exponent, which the table does not give

        gpu = find(path.name.removesuffix(".csv.gz").replace("_", " "))
        table = pd.read_csv(path)
        floor_ms = table.Latency.min()
        long_enough = table[table.Latency > _LEAST_TIME_IN_FLOORS * floor_ms]
        for row in sampled_rows(long_enough, _ROWS_OF_KIND.get(kind, _POINTWISE_ROWS)):
            time_us = 1e3 * (row.Latency - _LAUNCH_SHARE_OF_FLOOR * floor_ms)
            yield Timing(gpu, [_call(kind, row)], time_us, weight=time_us**_WEIGHT_EXPONENT)


def _call(kind: str, row: Row) -> Call:
    """In these tables N is the size that a matmul sums over."""
    if kind == "linear":
        return Linear(in_features=row.N, out_features=row.K).call(row.B * row.M, "float32", bias=True)
    if kind == "bmm":
        return make_call("aten::bmm", _tensor(row.B, row.M, row.N), _tensor(row.B, row.N, row.K))
    if kind == "conv":
        return _convolution_call(row)

    x = _tensor(row.B, row.H)
    if kind == "softmax":
        return make_call("aten::_softmax", x, -1)
    if kind == "ln":
        return make_call("aten::native_layer_norm", x, (row.H,))
    if kind == "pow":  # A power with a tensor of exponents is priced as atan2 is.
        return make_call("aten::atan2", x, x)
    if kind in ("add", "mul", "div"):
        return make_call(f"aten::{kind}", x, x)
    if kind in ("addu", "mulu", "divu"):
        return make_call(f"aten::{kind.removesuffix('u')}", x, _ANY_SCALAR)
    return make_call(f"aten::{kind}", x, None)


def _convolution_call(row: Row) -> Call:
    kernel_size = row.Kernel_Szie  # as the table spells it
    x = _tensor(row.B, row.Input_Channel, row.Input_Size, row.Input_Size)
    weight = _tensor(row.Output_Channel, row.Input_Channel, kernel_size, kernel_size)
    bias = _tensor(row.Output_Channel)
    geometry = ConvolutionGeometry.plain(stride=(row.Stride,), padding=(row.Padding,))
    return make_call("aten::convolution", x, weight, bias, *geometry)


def _tensor(*shape: int) -> Tensor:
    return Tensor(shape, "float32")
