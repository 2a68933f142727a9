"""Published training runs, as jobs with their measured time and memory."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec import structs

from kerbitat.cluster.job.layout import read_layout
from kerbitat.cluster.job.tables import read_job
from kerbitat.cluster.step.candidates import Batch, batch_of, layouts_of

PUBLISHERS = {
    "korthikanti2022": "Korthikanti et al. 2022",
    "vtrain": "vTrain",
    "llm_foundry": "llm-foundry",
    "dgxc": "DGX Cloud recipes",
    "simumax": "SimuMax",
    "torchtitan": "torchtitan",
}
# torchtitan's per-op checkpointing keeps attention and every other product.
_PER_OP = ["attention_norm", "rotary", "mlp_norm", "mlp_up", "mlp_activation"]
# Most of its runs were on an H100 that is not sold as such. These are its publisher's figures.
_TITAN_H100 = {"name": "H100 96GB HBM2e 500W", "bandwidth_gb_s": 2400.0, "tdp_w": 500.0, "memory_bytes": 96 * 2**30}


@dataclass(frozen=True)
class Run:
    name: str
    job: dict[str, Any]
    step_ms: float | None  # None: too little is published to estimate the time
    peak_bytes: float | None
    gpu_changes: dict[str, Any]

    @property
    def publisher(self) -> str:
        return next(shown for key, shown in PUBLISHERS.items() if self.name.startswith(key))

    @property
    def series(self) -> str:
        """A publisher's runs on one node and those on many weigh the same, however many there are of each."""
        cluster = self.job["cluster"]
        return (
            f"{self.publisher}, {'several nodes' if cluster['gpus'] > cluster.get('gpus_per_node', 8) else 'one node'}"
        )

    def batch(self) -> Batch:
        job = read_job(self.job)
        gpu = structs.replace(job.cluster.gpu, **self.gpu_changes)
        job = structs.replace(job, cluster=structs.replace(job.cluster, gpu=gpu))
        return batch_of(job, layouts_of(job, [read_layout(job)]))


def load(data: Path) -> list[Run]:
    table = pd.read_csv(data / "public/clusters/training_runs.csv.gz").set_index("run_id")
    peaks = (table.peak_mem_gb.dropna() * 2**30).to_dict()  # both publishers count in GiB
    cases = [json.loads(line) for line in (data / "truth/cases.jsonl").read_text("utf-8").splitlines()]
    runs = {c["case"]: Run(c["case"], c["job"], c["truth"], peaks.get(c["case"]), {}) for c in cases if "job" in c}
    for row in table[table.dataset.isin(["dgxc", "torchtitan"])].itertuples():
        # Row-wise FP8 is another recipe than the one modelled, and its publisher reports a slowdown in it.
        if row.Index not in runs and "rowwise" not in str(row.notes):
            runs[row.Index] = _from_row(row, peaks.get(row.Index))
    return list(runs.values())


def _from_row(row: Any, peak_bytes: float | None) -> Run:
    """Both tables hold Llama 3 runs. NeMo's recipes shard the optimizer, and overlap all that they can."""
    titan = row.dataset == "torchtitan"
    known = pd.notna(row.micro_batch) and pd.notna(row.interleave)
    model = {key: int(getattr(row, key)) for key in ("layers", "hidden", "ffn", "heads", "vocab")}
    training = {"sequence": row.seq, "global_batch": row.global_batch, "precision": row.precision}
    layout = {
        key: int(getattr(row, key))
        for key in ("dp", "tp", "pp", "cp", "micro_batch", "interleave")
        if pd.notna(getattr(row, key))
    }
    layout |= {
        "sequence_parallel": True,
        "zero": 3 if titan else 1,
        "tp_overlap": bool(row.tp_overlap) if titan else True,
    }
    if titan:
        training |= {"kernels": "fused" if row.compile else "eager", "recomputed": _PER_OP * (row.recompute != "full")}
        # PyTorch chose FlashAttention on Hopper then, and torchtitan compiled its loss only from 2025 on.
        training |= {"cudnn_attention": False, "fused_loss": "_2024" not in row.source}
        layout["recompute"] = "full" if row.recompute == "full" else "none"
    job = {
        "model": model | {"kv_heads": 8, "gated": True},
        "training": training,
        "cluster": {"gpu": row.gpu.split("-")[0], "gpus": row.n_gpus},
        "layout": layout,
    }
    return Run(
        row.Index, job, 1e3 * row.step_time_s if known else None, peak_bytes, _TITAN_H100 if "HBM2e" in row.gpu else {}
    )
