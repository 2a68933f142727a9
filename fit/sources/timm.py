"""timm's benchmark tables: whole vision models on four graphics cards."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from fit.families import family_of
from fit.observations import Observation, counted_step, runs_of
from fit.timm_ops import Workload, at_batch, read_ops, read_table
from kerbitat.gpus import find
from kerbitat.ops import Target, arguments_of
from kerbitat.ops.builtin.convolution import convolution_of
from kerbitat.record import Call, Settings
from measurements.data import GAP_US

_SETTINGS = Settings(matmul_tf32=True, cudnn_benchmark=True)

# These are chosen.
_RANKING_GPU = "RTX 4090"  # on which a model's ops are split into parts, to rank them
# How far a model's log time for an image may differ:
_MOST_VERSION_GAP = 0.15  # between two versions of PyTorch, on one card
_MOST_SIBLING_GAP = 0.35  # between two cards with the same chip


def observations(data: Path) -> list[Observation]:
    calls_by_workload = read_ops()
    found: list[Observation] = []
    for key, rows in _usable_rows(data).groupby(list(Workload._fields)):
        workload = Workload(*key)
        if workload in calls_by_workload:
            found += _steps(workload, calls_by_workload[workload], rows)
    return found


def _usable_rows(data: Path) -> pd.DataFrame:
    """For each workload and GPU, the row with the newest PyTorch."""
    table = read_table(data).sort_values("torch_version", kind="stable")
    is_consistent = ~table.model.isin(_inconsistent_models(table))
    table = table[is_consistent | (table["mode"] == "train")]
    return table.drop_duplicates([*Workload._fields, "gpu"], keep="last")


def _inconsistent_models(table: pd.DataFrame) -> set[str]:
    """Models that cannot have run the same ops in every table: some runs folded branches together, for one."""
    rows = table.query("mode == 'infer' and memory_format == 'nchw' and compiled == 0")
    rows = rows.eval("image_ms = step_ms / batch")
    image_ms = rows.pivot_table("image_ms", index=["model", "image_size"], columns=["gpu", "torch_version"])
    log_ms = np.log(image_ms)

    version_gap = log_ms["RTX 4090"].iloc[:, 1] - log_ms["RTX 4090"].iloc[:, 0]
    sibling_gap = log_ms["RTX 5090"].iloc[:, 0] - log_ms["RTX PRO 6000 Blackwell Max-Q"].iloc[:, 0]
    is_inconsistent = (version_gap.abs() > _MOST_VERSION_GAP) | (sibling_gap.abs() > _MOST_SIBLING_GAP)
    return set(log_ms.index[is_inconsistent].get_level_values("model"))


def _steps(workload: Workload, ops: list[tuple[Call, int]], rows: pd.DataFrame) -> Iterator[Observation]:
    trains_channels_last = workload.mode == "train" and workload.memory_format == "nhwc"
    if trains_channels_last and any(_is_grouped_convolution(call) for call, _ in ops):
        return  # that table's cuDNN 8.3 is erratic on these: some take three times as long as in NCHW

    step = counted_step(ops, Target(find(_RANKING_GPU), _SETTINGS))
    if step is None:
        return

    dataset = "timm compiled" if workload.compiled else f"timm {workload.mode}"
    gpu_bound_rows = rows[1e3 * rows.step_ms > step.least_gpu_bound_us]
    for row in gpu_bound_rows.itertuples():
        gpu = find(row.gpu)
        calls = [(at_batch(call, row.batch), times) for call, times in step.calls]
        yield Observation(
            dataset=dataset,
            gpu=gpu,
            runs=runs_of(calls, gpu, _SETTINGS),
            time_us=1e3 * row.step_ms,
            name="-".join(map(str, workload)),
            family=family_of(row.model),
            fixed_us=GAP_US * step.launches,
        )


def _is_grouped_convolution(call: Call) -> bool:
    if call.name != "aten::convolution":
        return False
    convolution = convolution_of(arguments_of(call))
    return convolution.groups > 1 and not convolution.depthwise
