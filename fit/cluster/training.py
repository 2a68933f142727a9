"""Fits the constants of a training step, and scores each publisher's runs with that publisher left out."""

import json
from collections import Counter
from pathlib import Path

import numpy as np

from fit.cluster.runs import Run, load
from fit.cluster.solver import markdown, percent, solve
from kerbitat.cluster.caveats import NINE_IN_TEN, own_sigma
from kerbitat.cluster.step import timing
from kerbitat.cluster.step.memory import memory_of
from kerbitat.cluster.step.workload import Loads, loads_of
from kerbitat.cost import collectives
from kerbitat.files import write_atomically

PRIORS = {
    # Kernels in a long run, over the same op timed alone: a hot GPU holds a lower clock.
    "throttling": (0.2, 0.7),
    "matmul": (1.05, 0.1),
    "fp8_matmul": (1.05, 0.15),
    "attention": (1.05, 0.15),
    "flash_attention": (1.2, 0.3),
    "streaming": (1.0, 0.2),
    "accumulation": (0.5, 0.5),  # much of it hides in the product that makes the gradient
    "gap_us": (2, 0.5),
    "collective": (1.15, 0.2),
    "hidden_share": (0.25, 0.6),
    "launch_us": (30, 0.5),
    "call_us": (50, 0.7),
    "sharpness": (5, 0.5),
    "gpu_spread": (0.01, 0.7),
}
_EVIDENCE = 12  # each series counts as this many independent runs, or as its own number if that is less


def joined(each: list[Loads]) -> Loads:
    """Single layouts of different jobs as one batch."""
    each = [
        one._replace(**{name: getattr(one, name)[one.cut] for name in ("work", "host_speed", "strain")}) for one in each
    ]
    return Loads(*map(np.concatenate, zip(*each, strict=True)))._replace(cut=np.arange(len(each)))


class Timed:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = [run for run in runs if run.step_ms]
        self.loads = joined([loads_of(run.batch()) for run in self.runs])
        self.step_us = np.array([1e3 * run.step_ms for run in self.runs])
        self.publisher = np.array([run.publisher for run in self.runs])
        self.series = np.array([run.series for run in self.runs])
        sizes = Counter(self.series)
        self.weights = np.array([min(1, _EVIDENCE / sizes[series]) for series in self.series])

    def log_errors(self, constants: dict[str, float]) -> np.ndarray:
        return np.log(timing.timing_of(self.loads, constants).step_us / self.step_us)

    def fit(self, without: str = "") -> dict[str, float]:
        return solve(self.log_errors, self.weights * (self.publisher != without), PRIORS)

    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each run's error and own spread, by constants that were fitted without its publisher."""
        errors, sigmas = np.zeros((2, len(self.runs)))
        for publisher in dict.fromkeys(self.publisher):
            own, constants = self.publisher == publisher, self.fit(publisher)
            errors[own] = self.log_errors(constants)[own]
            sigmas[own] = own_sigma(self.loads, collectives.fitted()["sigma"], constants)[own]
        return errors, sigmas


def main(data: Path) -> None:
    runs = load(data)
    timed = Timed(runs)
    constants, (unseen, own_sigmas) = timed.fit(), timed.left_out()
    fitted = timed.log_errors(constants)

    def within(sigma: float) -> np.ndarray:
        return np.abs(unseen) <= NINE_IN_TEN * np.hypot(sigma, own_sigmas)

    sigmas = np.arange(0.01, 1, 0.001).round(3)
    constants["sigma"] = float(next(s for s in sigmas if np.average(within(s), weights=timed.weights) >= 0.9))
    write_atomically(timing.CONSTANTS_FILE, json.dumps(constants, indent=2) + "\n")
    timing.fitted.cache_clear()

    covered, rows = within(constants["sigma"]), []
    for series in sorted(set(timed.series), key=str.lower):
        own = timed.series == series
        errors = (percent(errors[own]).mean() for errors in (fitted, unseen))
        rows.append([series, own.sum(), timed.loads.gpus[own].max(), *errors, 100 * covered[own].mean()])
    rows.append(["The mean series", "", "", *np.mean([row[3:] for row in rows], axis=0)])
    print(markdown(["Runs", "Count", "Most GPUs", "Mean error", "Publisher left out", "In range"], rows), end="\n\n")
    print(markdown(["Peak memory", "Count", "Median error", "Worst"], _memory_rows(runs)))


def _memory_rows(runs: list[Run]) -> list[list[object]]:
    """Memory has no fitted constant."""
    errors: dict[str, list[float]] = {}
    for run in runs:
        if run.peak_bytes:
            error = percent(np.log(memory_of(run.batch()).sum() / run.peak_bytes))
            errors.setdefault(run.publisher, []).append(error)
    errors["Both"] = [error for own in errors.values() for error in own]
    return [[name, len(own), np.median(own), max(own)] for name, own in errors.items()]
