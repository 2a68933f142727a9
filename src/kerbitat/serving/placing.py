"""Puts a job on the cluster and in the layout that it gives."""

from collections.abc import Mapping
from typing import Any

from kerbitat.cluster.job.hardware import read_cluster
from kerbitat.common.integers import divisors
from kerbitat.errors import InputError, LayoutError
from kerbitat.serving.deployment import Deployment, layout_problem
from kerbitat.serving.formats import formats_of
from kerbitat.serving.job import Job, Layout


def deploy(job: Job, cluster_table: Mapping[str, Any], layout: Layout) -> Deployment:
    if problem := layout_problem(job.model, layout):
        raise LayoutError(problem)
    cluster = read_cluster({**cluster_table, "gpus": layout.gpus})
    return Deployment(job, cluster, formats_of(job, cluster.gpu), layout)


def deploy_as_given(job: Job) -> Deployment:
    """With no `tp` or `replicas`, it takes the fewest GPUs for a replica on which a request fits."""
    if "gpu" not in job.cluster:
        raise InputError("cluster lacks gpu. Add it, or let `kerbitat serving` search for one.")
    given = Layout(**job.layout)
    gpus = read_cluster({"gpus": given.gpus} | job.cluster).gpus
    rest = gpus // given.gpus if gpus % given.gpus == 0 else 0
    free = [key for key in ("tp", "replicas") if key not in job.layout]
    if not rest or (rest > 1 and not free):
        degrees = " × ".join(f"{key}={getattr(given, key)}" for key in ("replicas", "tp", "dp_attention", "pp"))
        raise LayoutError(f"{degrees} makes {given.gpus} GPUs, but the cluster has {gpus}. Try gpus={given.gpus}.")

    choices = [{key: rest} for key in free] if len(free) == 1 else [{}]
    if len(free) == 2:
        choices = [{"tp": tp, "replicas": rest // tp} for tp in divisors(rest)]
    layouts = [Layout(**job.layout | choice) for choice in choices]
    valid = [layout for layout in layouts if not layout_problem(job.model, layout)] or layouts[-1:]
    deployments = [deploy(job, job.cluster, layout) for layout in valid]
    return next((one for one in deployments if one.fits), deployments[-1])
