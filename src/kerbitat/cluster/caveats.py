"""How far an estimate may be off, and what its reader should know."""

from dataclasses import replace
from math import exp, hypot

import numpy as np
from msgspec import structs

from kerbitat.cluster.job.layout import Layout, given_keys
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.step.candidates import Batch
from kerbitat.cluster.step.timing import CAUSES, Constants, fitted, timing_of
from kerbitat.cluster.step.workload import Loads, loads_of
from kerbitat.cost.costs import Floats

_ON_LINKS = [CAUSES.index(cause) for cause in CAUSES if cause.endswith(("_parallel", "_sends"))]
NINE_IN_TEN = 1.645  # standard deviations
_HOST_SIGMA = 0.35  # a guess: hosts and frameworks differ by this much in the time to launch a kernel
_UNCHECKED_SIGMA = 0.12  # a guess, for what no published run checks
_CHECKED_GENERATIONS = ((8, 0), (9, 0), (10, 0))
_BEST_MFU = 0.62  # of the published runs that the constants are fitted on
_NEARLY_FULL = 0.93
_MOST_TOKENS_A_STEP = 2**28
_TOO_FAST_NIC_GB_S = 200  # for each GPU: 1,600 Gb/s


def own_sigma(loads: Loads, link_sigma: float, c: Constants) -> Floats:
    """The log-scale spread that each step owes to its links, by their share of it, and to its host, by what a slow
    one would add."""
    usual = timing_of(loads, c)
    slow = timing_of(loads._replace(host_speed=loads.host_speed / exp(NINE_IN_TEN * _HOST_SIGMA)), c)
    links = link_sigma * usual.causes_us[:, _ON_LINKS].sum(-1) / usual.step_us
    return np.hypot(links, np.log(slow.step_us / usual.step_us) / NINE_IN_TEN)


def _unchecked(job: Job, x: Layout) -> list[str]:
    gpu = job.cluster.gpu
    found = {
        "a mixture of experts, whose routing is taken as even": job.model.experts,
        "a vision transformer": job.model.image_size,
        "2D tensor parallelism": x.tp_rows > 1,
        "layers of your own": job.model.block,
        f"GPUs like the {gpu.name}": gpu.compute_capability not in _CHECKED_GENERATIONS,
    }
    return [what for what, present in found.items() if present]


def stretch(job: Job, x: Layout, loads: Loads) -> float:
    """The factor, either way, within which the true time lies nine times in ten."""
    own = own_sigma(loads, job.cluster.fabric.sigma, fitted())[0]
    return exp(NINE_IN_TEN * hypot(fitted()["sigma"], own, _UNCHECKED_SIGMA if _unchecked(job, x) else 0))


def _slips(job: Job) -> list[str]:
    """Figures that are valid, but more likely to be in the wrong unit."""
    training, fabric, found = job.training, job.cluster.fabric, []
    if (tokens := training.global_batch * training.sequence) > _MOST_TOKENS_A_STEP:
        found.append(f"A step has {tokens:,} tokens. training.global_batch counts samples, not tokens.")
    if (rate := fabric.network_gb_s_per_node / fabric.gpus_per_node) >= _TOO_FAST_NIC_GB_S:
        found.append(f"The network gives each GPU {rate:g} gigabytes a second. If you meant gigabits, divide by 8.")
    return found


def warnings_of(batch: Batch, x: Layout, peak_bytes: int, step_us: float) -> list[str]:
    """`batch` holds the one layout `x`."""
    job, cluster = batch.job, batch.job.cluster
    inside, capacity = batch.layouts.in_domain(cluster.per_domain), cluster.capacity_bytes
    found = _slips(job) + [
        f"No published run checks the time of {what}: the range is wider, and a guess." for what in _unchecked(job, x)
    ]
    if peak_bytes > capacity:
        found.append(
            f"This layout does not fit: it needs {peak_bytes / 2**30:,.1f} GiB, and each GPU has "
            f"{capacity / 2**30:,.1f} GiB to give. A search lists those that do."
        )
    elif peak_bytes > _NEARLY_FULL * capacity:
        found.append(f"Memory is {peak_bytes / capacity:.0%} full: fragmentation could still make the job run out.")
    if inside["tp"][0] < x.tp:
        found.append(f"Only {inside['tp'][0]} of tp={x.tp} GPUs share a domain, so each layer waits on the network.")
    if x.tp_overlap and x.tp > 1 and not x.sequence_parallel and x.tp_rows == 1:
        found.append("tp_overlap does nothing for tensor parallelism without sequence_parallel.")
    if x.zero >= 2 and x.pp > 1:
        found.append(f"In a pipeline, zero={x.zero} saves no more than zero=1: weights and gradients stay whole.")
    if job.model.layers % x.pp and x.first_stage_layers is None and x.last_stage_layers is None:
        found.append(f"pp={x.pp} does not divide {job.model.layers} layers: the stages at the ends get one fewer.")
    if cluster.fabric.link == "pcie" and cluster.per_domain > 1:
        found.append("Collectives over PCIe vary tenfold between servers. Give nccl_logs from yours.")
    if cluster.fabric.measured and np.isclose(step_us, _without_logs_us(batch), rtol=1e-12):
        timed = ", ".join(f"{c.op} on {c.gpus} GPUs, {c.per_domain} to a domain" for c in cluster.fabric.measured)
        found.append(f"No group of this layout is like those in nccl_logs ({timed}), so the logs were not used.")
    return found


def beyond_evidence(mfu: float) -> list[str]:
    said = f"An MFU of {mfu:.0%} is above any run that kerbitat was fitted on: plan on the slow end of the range."
    return [said] if mfu > _BEST_MFU else []


def _without_logs_us(batch: Batch) -> float:
    cluster = structs.replace(batch.job.cluster, fabric=replace(batch.job.cluster.fabric, measured=()))
    plain = replace(batch, job=structs.replace(batch.job, cluster=cluster))
    return float(timing_of(loads_of(plain), fitted()).step_us[0])


def assumptions_of(job: Job, x: Layout, eager: bool) -> list[str]:
    cluster, fabric, found = job.cluster, job.cluster.fabric, []
    if not given_keys(job) and x == Layout(dp=cluster.gpus, dp_overlap=True) and cluster.gpus > 1:
        found.append("The job has no layout, so it is taken as plain data parallelism. A search finds the best one.")
    if job.training.kernels is None and eager:
        found.append(
            "ZeRO 2 and 3 are taken to run as eager PyTorch with FlashAttention, as fast as in runs of 2023 and 2024. "
            'With torch.compile or Transformer Engine, set training.kernels = "fused".'
        )
    if eager and job.training.fused_loss and job.model.vocab:
        found.append(
            "The loss is taken to work in place. PyTorch's own cross-entropy needs 8 more bytes for each logit: "
            "for that, set training.fused_loss = false."
        )
    if cluster.network_assumed and cluster.gpus > cluster.per_domain:
        found.append(
            f"The network is taken as {fabric.network_gb_s_per_node:g} GB/s for each node of {fabric.gpus_per_node} "
            "GPUs. Set cluster.network_gb_s_per_node to yours."
        )
    return found
