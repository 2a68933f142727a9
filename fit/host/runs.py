"""Steps that were timed with no profiler attached, and then traced."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fit.families import family_of
from kerbitat import load
from kerbitat.cost.costs import Floats
from kerbitat.gpus import find
from kerbitat.simulate.recorded import Replay, replay_of
from kerbitat.simulate.steps import select_step

USUAL_LAUNCH_US = 6.5  # the median launch call in the traces of an otherwise idle machine
FOLDS = 5


class Run(NamedTuple):
    workload: str
    gpu: str
    sms: int
    step_us: float
    return_us: float  # until the step returned, before waiting for the GPU
    replay: Replay
    single_op: bool  # an operator or small block, not a model


def read_runs(data: Path) -> list[Run]:
    runs = []
    for line in (data / "truth" / "times.jsonl").read_text().splitlines():
        row = json.loads(line)
        profile = load(data / "truth" / row["trace"])
        replay = replay_of(profile, select_step(profile), USUAL_LAUNCH_US)
        times_us = 1e3 * row["step_ms"], 1e3 * row["host_return_ms"]
        runs.append(
            Run(row["workload"], profile.gpu, find(profile.gpu).sms, *times_us, replay, "operators" in row["trace"])
        )
    return runs


def folds(workloads: list[str]) -> np.ndarray:
    """Each workload's fold. A family of models stays together, and the largest go first to the emptiest fold."""
    families = [family_of(workload) for workload in workloads]
    sizes, fold_of = [0] * FOLDS, {}
    for family in sorted(set(families), key=lambda name: (-families.count(name), name)):
        fold_of[family] = sizes.index(min(sizes))
        sizes[fold_of[family]] += families.count(family)
    return np.array([fold_of[family] for family in families])


def sigma_of(log_errors: Floats) -> float:
    """That of the normal distribution whose 90% range holds 90% of these errors."""
    return float(np.quantile(np.abs(log_errors), 0.9) / 1.645)


def percent(log_errors: Floats) -> str:
    return f"{100 * np.abs(np.expm1(log_errors)).mean():.1f}%"
