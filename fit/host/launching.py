"""The host's time for each kind of op, from dry runs of steps whose return was timed on a GPU."""

import importlib
import json
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import least_squares

import kerbitat
from fit.host.runs import FOLDS, Run, folds, percent, sigma_of
from kerbitat.cost.costs import Floats
from kerbitat.gpus import find
from kerbitat.simulate.host import LAUNCH_REFERENCE, units_by_node
from kerbitat.simulate.pricing.calls import cost_of_calls
from kerbitat.simulate.what_if.passes import graph_as_run

_LAUNCHING = {
    "view": 3.0, "launch": 10.0, "cast": 10.0, "gemm": 25.0, "norm": 20.0, "batch_norm": 35.0, "convolution": 35.0,
    "attention": 50.0,
}  # fmt: skip
# In microseconds, to the order of magnitude that a trace shows. The fit scales them together, and then moves each.
_START = {
    **_LAUNCHING, **{f"{kind}_backward": us for kind, us in _LAUNCHING.items()},
    "tracked": 2.0, "list": 20.0, "listed_tensor": 0.7, "rnn_launch": 5.0, "compiled_launch": 15.0,
}  # fmt: skip
# Weaker pulls gain a point more, but by times that no op has: kinds that come together then stand in for each other.
_PULLS = (100.0, 1.0, 0.5)
_TIMM_TRAINING = re.compile(r"(?P<name>.+)_(?P<precision>b?float\d\d)_(?P<layout>nchw|nhwc)_b(?P<batch>\d+)")


class Example(NamedTuple):
    workload: str
    units: Counter[str]
    host_us: float
    slowness: float  # of the machine at the time, by its launch calls


def _builders(truth: Path, runs: list[Run]) -> dict[str, tuple[str, dict[str, Any]]]:
    found = {}
    for run in runs:
        if named := _TIMM_TRAINING.fullmatch(run.workload):
            arguments = named.groupdict() | {"batch": int(named["batch"]), "size": 224, "train": True}
            found[run.workload] = ("published:timm_model", arguments)
    for case in map(json.loads, (truth / "cases.jsonl").read_text().splitlines()):
        if "build" in case:
            found[case["case"]] = (case["build"], case.get("arguments", {}))
    return found


def _units(build: str, arguments: dict[str, Any]) -> Counter[str]:
    module, name = build.split(":")
    profile = kerbitat.dry_run(partial(getattr(importlib.import_module(module), name), **arguments))
    nodes = graph_as_run(profile).nodes
    costs = cost_of_calls(nodes, [find(LAUNCH_REFERENCE)], profile.settings)
    units, number_of_node = units_by_node(nodes, costs.launches[0])
    total: Counter[str] = Counter()
    for index in number_of_node:
        total.update(units[index])
    return total


def _only_launches(run: Run) -> bool:
    """Whether the time until the step returned was all the host's own work."""
    replay = run.replay
    waits = any(not closing for *_, closing in replay.awaited)
    fills_queue = len(replay.stream) > 1800 and run.return_us < 0.8 * run.step_us and len(set(replay.stream)) == 1
    return not (run.single_op or waits or fills_queue or replay.in_graph.any())


def examples(data: Path, runs: list[Run]) -> list[Example]:
    sys.path.insert(0, str(data / "truth"))
    builders = _builders(data / "truth", runs)
    usable = [run for run in runs if run.workload in builders and _only_launches(run)]
    units = {name: _units(*builders[name]) for name in dict.fromkeys(run.workload for run in usable)}
    # Launch calls that are quicker than usual come from a library's tight loop, as in an RNN, not from a faster host.
    return [
        Example(run.workload, units[run.workload], run.return_us, max(1.0, run.replay.work.slowness)) for run in usable
    ]


def _log_errors(values: Floats, counts: Floats, conditions: Floats, log_us: Floats) -> Floats:
    """`values` are the logs of each unit's own factor and of the common one, then the weights of two conditions."""
    return np.log(counts @ _unit_us(values)) + conditions @ values[-2:] - log_us


def _unit_us(values: Floats) -> Floats:
    return np.array(list(_START.values())) * np.exp(values[:-3] + values[-3])


def _solve(pull: float, *columns: Floats) -> Floats:
    def residuals(values: Floats) -> Floats:
        return np.append(_log_errors(values, *columns), pull * values[:-3])

    return least_squares(residuals, np.zeros(len(_START) + 3)).x


def fit(found: list[Example]) -> tuple[dict[str, float], float]:
    """The time of each unit on a usual host, and the log-scale error of a step's sum."""
    columns = (
        np.array([[example.units[unit] for unit in _START] for example in found]),
        # The timm training runs were recorded together, when the host was slower than its launch calls show.
        np.array([(np.log(one.slowness), bool(_TIMM_TRAINING.fullmatch(one.workload))) for one in found]),
        np.log([example.host_us for example in found]),
    )
    fold = folds([example.workload for example in found])
    errors = {pull: np.zeros(len(found)) for pull in _PULLS}
    for pull in _PULLS:
        for out in (fold == number for number in range(FOLDS)):
            values = _solve(pull, *(column[~out] for column in columns))
            errors[pull][out] = _log_errors(values, *(column[out] for column in columns))
        print(f"Host time from a dry run, pull {pull:g}: {percent(errors[pull])} over {len(found)}, families left out")
    best = min(_PULLS, key=lambda pull: np.abs(errors[pull]).mean())
    return dict(zip(_START, _unit_us(_solve(best, *columns)).tolist(), strict=True)), sigma_of(errors[best])
