"""timm's benchmark tables: whole vision models on four graphics cards."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fit.families import family_of
from fit.observations import GAP_US, Observation, rough_us, runs_of, subsample
from fit.timm_ops import Workload, at_batch, read_ops, read_table
from kerbitat.gpus import find
from kerbitat.ops import Lowered, Target, arguments_of
from kerbitat.ops.builtin.convolution import convolution_of
from kerbitat.record import Call, Settings

_SETTINGS = Settings(matmul_tf32=True, cudnn_benchmark=True)

# These are chosen.
_RANKING_GPU = "RTX 4090"  # on which a model's ops are split into parts, to rank them
_MOST_HOST_US_PER_OP = 30  # A step that is quicker than this may have waited for its host.
_MOST_GUESSED_SHARE = 0.02  # of a step's time, in ops that have no rule
_LEAST_COST_US = 1e-6  # keeps a view's cost above zero
# How far a model's log time for an image may differ:
_MOST_VERSION_GAP = 0.15  # between two versions of PyTorch, on one card
_MOST_SIBLING_GAP = 0.35  # between two cards with the same chip


class _Op(NamedTuple):
    call: Call
    times: int
    lowered: Lowered


def observations(data: Path) -> list[Observation]:
    calls_by_workload = read_ops()
    found: list[Observation] = []
    for key, rows in _usable_rows(data).groupby(list(Workload._fields)):
        workload = Workload(*key)
        if workload in calls_by_workload:
            ops = [_Op(call, times, Lowered(call)) for call, times in calls_by_workload[workload]]
            found += _steps(workload, ops, rows)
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


def _steps(workload: Workload, ops: list[_Op], rows: pd.DataFrame) -> Iterator[Observation]:
    trains_channels_last = workload.mode == "train" and workload.memory_format == "nhwc"
    if trains_channels_last and any(_is_grouped_convolution(op.call) for op in ops):
        return  # that table's cuDNN 8.3 is erratic on these: some take three times as long as in NCHW

    ranking_target = Target(find(_RANKING_GPU), _SETTINGS)
    costs_us = [op.times * rough_us(op.lowered.parts(ranking_target)) + _LEAST_COST_US for op in ops]
    guessed_us = sum(cost_us for cost_us, op in zip(costs_us, ops, strict=True) if op.lowered.is_guessed)
    if guessed_us > _MOST_GUESSED_SHARE * sum(costs_us):
        return

    kept_calls = [(ops[position].call, ops[position].times * scale) for position, scale in subsample(costs_us)]
    launch_count = sum(op.times * len(op.lowered.steps) for op in ops)
    dataset = "timm compiled" if workload.compiled else f"timm {workload.mode}"
    gpu_bound_rows = rows[1e3 * rows.step_ms > _MOST_HOST_US_PER_OP * launch_count]
    for row in gpu_bound_rows.itertuples():
        gpu = find(row.gpu)
        calls = [(at_batch(call, row.batch), times) for call, times in kept_calls]
        yield Observation(
            dataset=dataset,
            gpu=gpu,
            runs=runs_of(calls, gpu, _SETTINGS),
            time_us=1e3 * row.step_ms,
            name="-".join(map(str, workload)),
            family=family_of(row.model),
            fixed_us=GAP_US * launch_count,
        )


def _is_grouped_convolution(call: Call) -> bool:
    if call.name != "aten::convolution":
        return False
    convolution = convolution_of(arguments_of(call))
    return convolution.groups > 1 and not convolution.depthwise
