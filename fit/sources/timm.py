"""timm's benchmark tables: whole vision models on four graphics cards."""

from pathlib import Path

import numpy as np
import pandas as pd

from fit.families import family_of
from fit.observations import GAP_US, Observation, rough_us, runs_of, thinning
from fit.timm_ops import Workload, at_batch, read_ops, read_table
from kerbitat.gpus import find
from kerbitat.ops import Lowered, Target, arguments_of
from kerbitat.ops.builtin.convolution import convolution_of
from kerbitat.record import Call, Settings

_SETTINGS = Settings(matmul_tf32=True, cudnn_benchmark=True)
_HOST_US = 30  # for each op, at most: a step that is quicker than this may have waited for its host


def _inconsistent(table: pd.DataFrame) -> set[str]:
    """Models that cannot have run the same ops in every table: some runs folded branches together, for one."""
    rows = table.query("mode == 'infer' and memory_format == 'nchw' and compiled == 0").eval("each = step_ms / batch")
    each = np.log(rows.pivot_table("each", ["model", "image_size"], ["gpu", "torch_version"]))
    versions = each["RTX 4090"].diff(axis=1).iloc[:, 1].abs() > 0.15
    siblings = (each["RTX 5090"].iloc[:, 0] - each["RTX PRO 6000 Blackwell Max-Q"].iloc[:, 0]).abs() > 0.35
    return set(each.index[versions | siblings].get_level_values("model"))


def _is_grouped_convolution(call: Call) -> bool:
    conv = convolution_of(arguments_of(call)) if call.name == "aten::convolution" else None
    return conv is not None and conv.groups > 1 and not conv.depthwise


def observations(data: Path) -> list[Observation]:
    kept, found, middling = read_ops(), [], Target(find("RTX 4090"), _SETTINGS)
    table = read_table(data).sort_values("torch_version", kind="stable")
    table = table[~table.model.isin(_inconsistent(table)) | (table["mode"] == "train")]
    table = table.drop_duplicates([*Workload._fields, "gpu"], keep="last")
    for key, rows in table.groupby(list(Workload._fields)):
        workload = Workload(*key)
        if workload not in kept:
            continue
        ops = [(call, times, Lowered(call)) for call, times in kept[workload]]
        if workload[2:4] == ("train", "nhwc") and any(map(_is_grouped_convolution, (call for call, _, _ in ops))):
            continue  # that table's cuDNN 8.3 is erratic on these: some take three times as long as in NCHW
        costs = [times * rough_us(op.parts(middling)) + 1e-6 for _, times, op in ops]
        if sum(cost for cost, (_, _, op) in zip(costs, ops, strict=True) if op.is_guessed) > 0.02 * sum(costs):
            continue
        calls = [(ops[i][0], ops[i][1] * scale) for i, scale in thinning(costs)]
        count = sum(times * len(op.steps) for _, times, op in ops)
        dataset = "timm compiled" if workload.compiled else f"timm {workload.mode}"
        name = "-".join(map(str, workload))
        for row in rows[1e3 * rows.step_ms > _HOST_US * count].itertuples():
            gpu, time_us = find(row.gpu), 1e3 * row.step_ms
            runs = runs_of([(at_batch(call, row.batch), times) for call, times in calls], gpu, _SETTINGS)
            found.append(Observation(dataset, gpu, runs, time_us, name, family_of(row.model), fixed_us=GAP_US * count))
    return found
