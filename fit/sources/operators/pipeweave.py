"""PipeWeave's fp8 matmuls."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from fit.sources.operators.timings import Linear, Timing, sampled_rows
from kerbitat.gpus import find

_ROWS_PER_GPU = 150  # chosen


def timings(folder: Path) -> Iterator[Timing]:
    table = pd.read_csv(folder / "pipeweave/gemm_fp8_test.csv.gz")
    for gpu_name, rows in table.groupby("hardware"):
        gpu = find(str(gpu_name))
        for row in sampled_rows(rows, _ROWS_PER_GPU):
            call = Linear(in_features=row.K, out_features=row.N).call(row.M, "float8")
            yield Timing(gpu, [call], time_us=row.avg_duration)
