"""aiconfigurator's times of one layer of fused experts, in each engine. All constants here are chosen."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from kerbitat.cluster.step.op_times import OpTimes
from kerbitat.cost.costs import Floats
from kerbitat.gpus import Gpu
from kerbitat.serving.job import read_job
from kerbitat.serving.placing import deploy_as_given
from kerbitat.serving.timing import Traits, traits_of
from kerbitat.serving.work import SIZES, expert_work

_WEIGHTS_OF_DTYPE = {
    "bfloat16": "bf16",
    "fp8_block": "fp8",
    "nvfp4": "nvfp4",
    "int4_wo": "int4",
    "w4a16_mxfp4": "mxfp4",
    "w4a8_mxfp4_mxfp8": "mxfp4",
}
_SHAPE = ["moe_dtype", "hidden_size", "inter_size", "topk", "num_experts", "moe_tp_size", "moe_ep_size"]
_SHAPES_OF_EACH_TABLE = 8
_MOST_GPUS = 8
_LEAST_EXPERTS = 32


class ExpertLayer(NamedTuple):
    job: dict[str, Any]
    amounts: Floats  # [KINDS]
    traits: Traits
    time_us: float


def expert_layers(data: Path, op_times: Callable[[Gpu], OpTimes]) -> Iterator[ExpertLayer]:
    for path in sorted(data.glob("public/operators/aiconfigurator-serving/*/moe/*/*/*.parquet")):
        table = _usable_rows(pd.read_parquet(path))
        shapes = table[_SHAPE].drop_duplicates()
        for shape in shapes.sample(min(len(shapes), _SHAPES_OF_EACH_TABLE), random_state=0).itertuples(index=False):
            job = _job(shape, engine=path.parent.parent.name, gpu=table.device.iloc[0])
            deployment = deploy_as_given(read_job(job))
            work = expert_work(deployment, op_times(deployment.cluster.gpu))
            own = table[(table[_SHAPE] == shape).all(axis=1)]
            for tokens, latency_ms in own.groupby("num_tokens").latency.min().items():  # of the engine's kernels
                amounts = work[SIZES.tolist().index(tokens)]
                yield ExpertLayer(job, amounts, traits_of(deployment), 1e3 * latency_ms)


def _usable_rows(table: pd.DataFrame) -> pd.DataFrame:
    """With the least skewed routing that is not forced to be even."""
    has_own_arithmetic = (table.moe_dtype != "w4a16_mxfp4") | ~table.device.str.contains("B200")
    return table[
        (table.distribution == "power_law_1.01")
        & table.moe_dtype.isin(_WEIGHTS_OF_DTYPE)
        & table.num_tokens.isin(SIZES)
        & (table.moe_tp_size * table.moe_ep_size <= _MOST_GPUS)
        & (table.num_experts >= _LEAST_EXPERTS)
        & has_own_arithmetic
    ]


def _job(shape: Any, engine: str, gpu: str) -> dict[str, Any]:
    """Of a model with one block, in which only the experts matter."""
    gpus = shape.moe_tp_size * shape.moe_ep_size
    model = {"layers": 1, "hidden": shape.hidden_size, "heads": _MOST_GPUS, "vocab": 1, "gated": True}
    model |= {"experts": shape.num_experts, "experts_per_token": shape.topk, "expert_ffn": shape.inter_size}
    serving = {"engine": engine, "weights": _WEIGHTS_OF_DTYPE[shape.moe_dtype], "input_tokens": 1, "output_tokens": 1}
    return {"model": model, "serving": serving, "cluster": {"gpu": gpu}, "layout": {"tp": gpus, "ep": shape.moe_ep_size}}
