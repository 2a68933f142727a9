"""What the profiler adds to a step, from steps that were timed both with it and without."""

from collections import defaultdict
from itertools import compress

import numpy as np
from scipy.optimize import least_squares

from fit.host.runs import FOLDS, USUAL_LAUNCH_US, Run, folds, percent, sigma_of
from kerbitat.cost.costs import Floats
from kerbitat.simulate.constants import Constants, Overhead
from kerbitat.simulate.engine import simulate

# Overhead's fields, then the overhead of a graph's kernel and of a block: the order of magnitude of each.
_START = np.array([0.3, 0.2, 0.3, 0.5, 0.5, 1.0, 100.0, 0.2, 0.2, 0.003])
_PULL = 1.0  # towards those, which decides only what the data leaves open
_HOST_NOISE, _DEVICE_NOISE = 0.05, 0.01


def _constants(values: Floats, gap_us: float, traced_sigma: float = 0.0, machine_sigma: float = 0.0) -> Constants:
    *overhead, graph_us, block_us = values.tolist()
    return Constants(
        launch_call_us=USUAL_LAUNCH_US,
        overhead=Overhead(**dict(zip(Overhead.__struct_fields__, overhead, strict=True))),
        gap_us=gap_us,
        graph_overhead_us=graph_us,
        block_overhead_us=block_us,
        op_host_us={},
        traced_sigma=traced_sigma,
        machine_sigma=machine_sigma,
        dry_sigma=0.0,
    )


def _errors(runs: list[Run], constants: Constants) -> Floats:
    """[runs, 2] log errors of the step and of its return."""
    found = []
    for run in runs:
        schedule, share = run.replay.schedule(constants), run.replay.unprofiled_share(constants, run.sms)
        outcome = simulate(schedule, (run.replay.step.duration_us * share + schedule.gap_us)[:, None], np.ones(1))
        found.append((outcome.step_us[0] / run.step_us, outcome.return_us[0] / run.return_us))
    return np.log(found)


def _host_bound(runs: list[Run]) -> np.ndarray:
    return np.array([run.return_us > 0.8 * run.step_us for run in runs])


def _solve(runs: list[Run], gap_us: float) -> Floats:
    """Where the host limits the step, its return says the same again. That of a graph's launch is lost in the noise."""
    bound, brief = _host_bound(runs), np.array([run.return_us < 500 for run in runs])
    weights = np.column_stack([1 / np.where(bound, _HOST_NOISE, _DEVICE_NOISE), ~(bound | brief) * 0.5 / _HOST_NOISE])

    def residuals(scaled: Floats) -> Floats:
        errors = _errors(runs, _constants(scaled * _START, gap_us))
        return np.append(errors * weights, _PULL * (scaled - 1))

    start = np.ones(len(_START))
    return _START * least_squares(residuals, start, bounds=(0, np.inf), loss="soft_l1", diff_step=1e-3, ftol=1e-3).x


def _machine_sigma(runs: list[Run]) -> float:
    """From the host's time for one workload on two machines."""
    returns = defaultdict(list)
    for run in runs:
        returns[run.workload].append(run.return_us)
    return float(np.sqrt(np.mean([np.log(pair[0] / pair[1]) ** 2 for pair in returns.values() if len(pair) == 2])))


def fit(every_run: list[Run]) -> Constants:
    """Fitted on whole models. Single ops are only a check."""
    runs, single_ops = ([run for run in every_run if run.single_op == single] for single in (False, True))
    gaps = np.concatenate([run.replay.recorded_gap_us[~run.replay.in_graph] for run in runs])
    gap_us = float(np.nanmean(np.maximum(gaps, 0.0)))
    fold, errors = folds([run.workload for run in runs]), np.zeros(len(runs))
    for number in range(FOLDS):
        values = _solve(list(compress(runs, fold != number)), gap_us)
        errors[fold == number] = _errors(list(compress(runs, fold == number)), _constants(values, gap_us))[:, 0]
    bound = _host_bound(runs)
    constants = _constants(_solve(runs, gap_us), gap_us, sigma_of(errors[bound]), _machine_sigma(runs))
    unseen = {
        "host-bound": errors[bound],
        "GPU-bound": errors[~bound],
        "single ops": _errors(single_ops, constants)[:, 0],
    }
    for title, found in unseen.items():
        print(f"Unprofiled step from its trace, {title}: {percent(found)} over {len(found)}, families left out")
    return constants
