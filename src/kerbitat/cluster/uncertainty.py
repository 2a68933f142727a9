"""How far an estimate may be off.

Errors are taken to be normal on a log scale, and those of different sources to be independent:

    sigma² = fitted sigma² + (links' sigma × their share of the step)² + host's sigma² + unchecked sigma²
"""

from math import exp, hypot

import numpy as np

from kerbitat.cluster.job.layout import Layout
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.step.timing import CAUSES, timing_of
from kerbitat.cluster.step.workload import Workload
from kerbitat.cost.costs import Floats
from kerbitat.cost.training_runs import Constants, fitted

NINE_IN_TEN = 1.645  # standard deviations, either way, that hold 90% of a normal law
_HOST_SIGMA = 0.35  # chosen: hosts and frameworks differ by this much in the time to launch a kernel
_UNCHECKED_SIGMA = 0.12  # chosen, for what no published run checks
_CHECKED_GENERATIONS = ((8, 0), (9, 0), (10, 0))  # the compute capabilities in the published runs
_CAUSES_ON_LINKS = ("tensor_parallel", "context_parallel", "expert_parallel", "pipeline_sends", "data_parallel")


def range_factor(job: Job, layout: Layout, workload: Workload) -> float:
    """The factor, either way, within which the true time lies nine times in ten."""
    own_sigma = links_and_host_sigma(workload, job.cluster.fabric.sigma, fitted()).item()
    unchecked_sigma = _UNCHECKED_SIGMA if unchecked_features(job, layout) else 0
    return exp(NINE_IN_TEN * hypot(fitted()["sigma"], own_sigma, unchecked_sigma))


def links_and_host_sigma(workload: Workload, link_sigma: float, constants: Constants) -> Floats:
    """[N]: the spread that each step owes to its links, by their share of it, and to its host, by what a slow one
    would add."""
    usual = timing_of(workload, constants)
    on_links = [CAUSES.index(cause) for cause in _CAUSES_ON_LINKS]
    from_links = link_sigma * usual.causes_us[:, on_links].sum(-1) / usual.step_us

    slow_host_speed = workload.host_speed / exp(NINE_IN_TEN * _HOST_SIGMA)
    with_slow_host = timing_of(workload._replace(host_speed=slow_host_speed), constants)
    from_host = np.log(with_slow_host.step_us / usual.step_us) / NINE_IN_TEN
    return np.hypot(from_links, from_host)


def unchecked_features(job: Job, layout: Layout) -> list[str]:
    """What this job has that no published run checks, in words."""
    gpu = job.cluster.gpu
    features = {
        "a mixture of experts, whose routing is taken as even": job.model.experts,
        "a vision transformer": job.model.image_size,
        "2D tensor parallelism": layout.tp_rows > 1,
        "layers of your own": job.model.block,
        f"GPUs like the {gpu.name}": gpu.compute_capability not in _CHECKED_GENERATIONS,
    }
    return [feature for feature, present in features.items() if present]
