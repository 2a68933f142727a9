"""The host's time for each kind of op and for Python, from the dry runs of steps whose return was timed on a GPU."""

from collections import Counter
from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from fit.families import family_of
from fit.folds import BY_FAMILY
from fit.host.runs import Run
from kerbitat.cost.costs import Floats
from kerbitat.gpus import find
from kerbitat.record.events import AUTOGRAD_FUNCTION, CPU_OP, PYTHON_CALL, STREAM_CALL, SUBCLASS_OP
from kerbitat.simulate.expert_loops import with_expert_loops
from kerbitat.simulate.host import AUTOGRAD_THREAD, LAUNCH_REFERENCE, units_between_ops, units_by_node
from kerbitat.simulate.pricing.calls import cost_of_calls
from kerbitat.simulate.what_if.passes import graph_as_run
from measurements import data

_LAUNCHING = {
    "view": 2.5, "launch": 9.0, "cast": 9.0, "gemm": 22.0, "norm": 18.0, "batch_norm": 32.0, "convolution": 32.0,
    "attention": 45.0, "from_python": 70.0,
}  # fmt: skip
# In microseconds, to the order of magnitude that a trace shows. The fit scales them together, and then moves each.
_START = {
    **_LAUNCHING, **{f"{kind}_backward": us for kind, us in _LAUNCHING.items()},
    "tracked": 2.0, "list": 20.0, "listed_tensor": 0.5, "further_launch": 5.0, "compiled_launch": 15.0,
    "compiled_backward": 15.0, "rnn_launch": 5.0, PYTHON_CALL: 0.4,
    AUTOGRAD_FUNCTION: 20.0, STREAM_CALL: 5.0, SUBCLASS_OP: 25.0, CPU_OP: 3.0, "collective": 80.0,
    AUTOGRAD_THREAD: 1000.0,
}  # fmt: skip

# These are chosen.
_PULL = 0.5  # Weaker ones gain a point more, but by times that no op has: kinds that come together stand in for others.
_MACHINE_PULL = 0.7  # towards the usual host, on one whose speed was not measured
_USUAL_ERROR = 0.2  # Larger ones count less: a step may have waited for its GPU unseen.
_LONGEST_QUEUE = 1800  # launches, beyond which the host may have waited for room
_MOST_BUSY_SHARE = 0.8  # of a step in which the GPU has kept up with the host
_MOST_BUSY_SHARE_WITH_WAITS = 0.6


class Example(NamedTuple):
    step: data.Step
    units: Counter[str]
    forward_ops: int
    slowness: float  # of the machine at the time, by the launch calls in its trace

    @property
    def machine(self) -> tuple[str, str]:
        """Each module's workloads were recorded together."""
        return self.step.campaign, data.builds()[self.step.workload].module


class Launching(NamedTuple):
    usual_launch_us: float
    usual_python_calls: float
    op_host_us: dict[str, float]
    op_host_us_by_fold: dict[str, dict[str, float]]
    left_out_log_errors: Floats


def _example(step: data.Step, slowness: float) -> Example | None:
    """None unless the time until the step returned was all the host's own work."""
    profile = data.read_dry_run(step.workload)
    graph = graph_as_run(profile)
    nodes = graph.nodes
    costs = cost_of_calls(nodes, [find(LAUNCH_REFERENCE), find(step.gpu)], profile.settings)
    busy_share = (step.kernel_sum_ms or costs.time_us[1].sum() / 1e3) / step.step_ms
    if any(node.waits for node in with_expert_loops(graph, find(step.gpu)).nodes):
        is_unhindered = busy_share < _MOST_BUSY_SHARE_WITH_WAITS
    else:
        is_unhindered = busy_share < _MOST_BUSY_SHARE or costs.launches[0].sum() <= _LONGEST_QUEUE
    if not is_unhindered or any(node.in_cuda_graph for node in nodes):
        return None

    units, number_of_node = units_by_node(nodes, costs.launches[0])
    total: Counter[str] = Counter()
    for unit, amounts in units_between_ops(nodes, usual_calls=0).items():
        total[unit] = amounts.sum()
    for number in number_of_node:
        total.update(units[number])
    return Example(step, total, sum(node.phase == "forward" for node in nodes), slowness)


def examples(runs: list[Run]) -> list[Example]:
    # Launch calls that are quicker than usual come from a library's tight loop, as in an RNN, not from a faster host.
    slowness = {(run.campaign, run.workload): max(1.0, run.replay.work.slowness) for run in runs}
    steps = [step for step in data.steps_to_fit() if step.workload in data.builds()]
    found = (_example(step, slowness.get((step.campaign, step.workload), 1.0)) for step in steps)
    return [example for example in found if example]


class _Problem:
    """The unknowns are the logs of each unit's own factor and of the common one, then the weights of conditions."""

    def __init__(self, found: list[Example], usual_launch_us: float) -> None:
        is_measured = np.array([bool(one.step.launch_us) for one in found])
        machines = sorted({one.machine for one in found if not one.step.launch_us})
        of_machines = [[one.machine == machine for machine in machines] for one in found]
        log_slowness = np.log([one.slowness for one in found])
        self._conditions = np.column_stack([log_slowness, of_machines]) * ~is_measured[:, None]
        self._counts = np.array([[one.units[unit] for unit in _START] for one in found])

        host_scales = [(data.launch_us_of(one.step.campaign) or usual_launch_us) / usual_launch_us for one in found]
        self._log_us = np.log([1e3 * one.step.host_return_ms for one in found]) - np.log(host_scales)
        self._pulls = np.array([*[_PULL] * len(_START), 0.0, 0.0, *[_MACHINE_PULL] * len(machines)])

    def solve(self, is_seen: np.ndarray) -> Floats:
        def residuals(values: Floats) -> Floats:
            return np.append(self.log_errors(values)[is_seen], self._pulls * values)

        return least_squares(residuals, np.zeros(len(self._pulls)), loss="soft_l1", f_scale=_USUAL_ERROR).x

    def log_errors(self, values: Floats) -> Floats:
        unit_us = list(_op_host_us(values).values())
        return np.log(self._counts @ unit_us) + self._conditions @ values[len(_START) + 1 :] - self._log_us


def _op_host_us(values: Floats) -> dict[str, float]:
    factors = np.exp(values[: len(_START)] + values[len(_START)])
    return {unit: us * factor for (unit, us), factor in zip(_START.items(), factors.tolist(), strict=True)}


def fit(found: list[Example]) -> Launching:
    steady = {step.campaign for step in data.steps_to_fit() if step.launch_us and data.had_steady_host(step.campaign)}
    usual_launch_us = median(map(data.launch_us_of, steady))
    problem = _Problem(found, usual_launch_us)
    log_errors = np.zeros(len(found))
    by_fold = {}
    for fold in BY_FAMILY:
        is_left_out = np.array([fold.lacks(family_of(one.step.workload), find(one.step.gpu)) for one in found])
        values = problem.solve(~is_left_out)
        log_errors[is_left_out] = problem.log_errors(values)[is_left_out]
        by_fold[fold.name] = _op_host_us(values)
    return Launching(
        usual_launch_us=usual_launch_us,
        usual_python_calls=float(median(one.units[PYTHON_CALL] / one.forward_ops for one in found)),
        op_host_us=_op_host_us(problem.solve(np.ones(len(found), bool))),
        op_host_us_by_fold=by_fold,
        left_out_log_errors=log_errors,
    )
