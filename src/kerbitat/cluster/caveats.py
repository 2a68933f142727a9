"""What the reader of an estimate should know: its warnings, and the defaults that it took."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from msgspec import structs

from kerbitat.cluster.frameworks.rules import refusals
from kerbitat.cluster.job.hardware import Cluster
from kerbitat.cluster.job.layout import SHARD_GRADIENTS, Layout, given_keys
from kerbitat.cluster.job.tables import Job, has_fused_attention
from kerbitat.cluster.step.candidates import Candidates
from kerbitat.cluster.step.memory import HEADROOM
from kerbitat.cluster.step.timing import timing_of
from kerbitat.cluster.step.workload import workload_of
from kerbitat.cluster.uncertainty import assumes_even_routing, bad_scaling, unchecked_features
from kerbitat.common.wording import GIB
from kerbitat.cost.training_runs import fitted
from kerbitat.notices import Notice, NoticeKind, Weight

_BEST_MFU = 0.62  # of the published runs that the constants are fitted on
_MOST_TOKENS_A_STEP = 2**28  # chosen
_TOO_FAST_NIC_GB_S = 200  # chosen: 1,600 Gb/s for each GPU

BATCH_IN_TOKENS = NoticeKind(
    "cluster_batch_in_tokens",
    Weight.MAJOR,
    "A step has {tokens:,} tokens. training.global_batch counts samples, not tokens.",
)
NETWORK_IN_GIGABITS = NoticeKind(
    "cluster_network_in_gigabits",
    Weight.MAJOR,
    "The network gives each GPU {gb_s_per_gpu:g} gigabytes a second. If you meant gigabits, divide by 8.",
)
UNCHECKED = NoticeKind(
    "cluster_unchecked",
    Weight.MAJOR,
    "No published run checks the time of {feature}: the range is wider, and a guess.",
)
DOES_NOT_FIT = NoticeKind(
    "cluster_does_not_fit",
    Weight.CRITICAL,
    "This layout does not fit: it needs {peak_gib:,.1f} GiB, and each GPU has {capacity_gib:,.1f} GiB to give. "
    "A search lists those that do.",
)
NO_LAUNCH = NoticeKind("cluster_does_not_launch", Weight.CRITICAL, "This layout does not launch as it is. {reason}")
NEARLY_FULL = NoticeKind(
    "cluster_nearly_full",
    Weight.MAJOR,
    "Memory is {share:.0%} full: fragmentation could still make the job run out.",
)
TP_CROSSES_DOMAINS = NoticeKind(
    "cluster_tp_crosses_domains",
    Weight.MINOR,
    "Only {in_domain} of tp={tp} GPUs share a domain, so each layer waits on the network.",
)
IDLE_TP_OVERLAP = NoticeKind(
    "cluster_idle_tp_overlap",
    Weight.REMARK,
    "tp_overlap does nothing for tensor parallelism without sequence_parallel.",
)
IDLE_EP_OVERLAP = NoticeKind(
    "cluster_idle_ep_overlap",
    Weight.REMARK,
    "ep_overlap does nothing without ep, several micro-batches and, in a pipeline, interleave.",
)
ZERO_IN_PIPELINE = NoticeKind(
    "cluster_zero_in_pipeline",
    Weight.REMARK,
    "In a pipeline, zero={zero} saves no more than zero=1: weights and gradients stay whole.",
)
UNEVEN_STAGES = NoticeKind(
    "cluster_uneven_stages",
    Weight.REMARK,
    "pp={pp} does not divide {layers} layers: the stages at the ends get fewer.",
)
PCIE_VARIES = NoticeKind(
    "cluster_pcie_varies",
    Weight.MAJOR,
    "Collectives over PCIe vary tenfold between servers. Give nccl_logs from yours.",
)
UNUSED_LOGS = NoticeKind(
    "cluster_unused_logs",
    Weight.MINOR,
    "No group of this layout is like those in nccl_logs ({logged}), so the logs were not used.",
)
BAD_SCALING = NoticeKind(
    "cluster_bad_scaling",
    Weight.MAJOR,
    "On hundreds of GPUs, {layout} has taken up to 1.8 times its estimate. The slow end of the range allows for that.",
)
NO_FUSED_ATTENTION = NoticeKind(
    "cluster_no_fused_attention",
    Weight.MINOR,
    "Training frameworks have no fused attention for the {model}, so time and memory are those of the unfused kind.",
)
HIGH_MFU = NoticeKind(
    "cluster_high_mfu",
    Weight.MINOR,
    "An MFU of {mfu:.0%} is above any run that kerbitat was fitted on: plan on the slow end of the range.",
)


def notices_of(candidate: Candidates, layout: Layout, *, peak_bytes: int, step_us: float, mfu: float) -> list[Notice]:
    """`candidate` holds just `layout`."""
    job = candidate.job
    notices = [*job.cluster.notices, *_about_units(job)]
    notices += [UNCHECKED(feature=feature) for feature in unchecked_features(job, layout)]
    if kind := bad_scaling(job, layout):
        notices.append(BAD_SCALING(layout=kind))
    if not has_fused_attention(job.cluster.gpu):
        notices.append(NO_FUSED_ATTENTION(model=job.cluster.gpu.name))
    notices += _about_memory(job.cluster, peak_bytes)
    notices += [NO_LAUNCH(reason=refusal.reason) for refusal in refusals(job, candidate.layouts)]
    notices += _about_layout(candidate, layout)
    notices += _about_links(candidate, step_us)
    if mfu > _BEST_MFU:
        notices.append(HIGH_MFU(mfu=mfu))
    return notices + candidate.known.op_times.notices


def _about_units(job: Job) -> Iterator[Notice]:
    """Figures that are valid, but more likely to be in the wrong unit."""
    tokens = job.training.global_batch * job.training.sequence
    if tokens > _MOST_TOKENS_A_STEP:
        yield BATCH_IN_TOKENS(tokens=tokens)
    fabric = job.cluster.fabric
    gb_s_per_gpu = fabric.network_gb_s_per_node / fabric.gpus_per_node
    if gb_s_per_gpu >= _TOO_FAST_NIC_GB_S:
        yield NETWORK_IN_GIGABITS(gb_s_per_gpu=gb_s_per_gpu)


def _about_memory(cluster: Cluster, peak_bytes: int) -> Iterator[Notice]:
    capacity_bytes = cluster.capacity_bytes
    if peak_bytes > capacity_bytes:
        yield DOES_NOT_FIT(peak_gib=peak_bytes / GIB, capacity_gib=capacity_bytes / GIB)
    elif peak_bytes > (1 - HEADROOM) * capacity_bytes:
        yield NEARLY_FULL(share=peak_bytes / capacity_bytes)


def _about_layout(candidate: Candidates, layout: Layout) -> Iterator[Notice]:
    job = candidate.job
    tp_in_domain = candidate.layouts.in_domain(job.cluster.per_domain).tp.item()
    if tp_in_domain < layout.tp:
        yield TP_CROSSES_DOMAINS(in_domain=tp_in_domain, tp=layout.tp)
    if layout.tp_overlap and layout.tp > 1 and not candidate.layouts.tp_can_overlap.item():
        yield IDLE_TP_OVERLAP()
    if layout.zero >= SHARD_GRADIENTS and layout.pp > 1:
        yield ZERO_IN_PIPELINE(zero=layout.zero)
    if layout.ep_overlap and not candidate.overlaps_experts.item():
        yield IDLE_EP_OVERLAP()
    if job.model.layers % layout.pp and not layout.given_end_stages:
        yield UNEVEN_STAGES(pp=layout.pp, layers=job.model.layers)


def _about_links(candidate: Candidates, step_us: float) -> Iterator[Notice]:
    cluster = candidate.job.cluster
    if cluster.fabric.link == "pcie" and cluster.per_domain > 1:
        yield PCIE_VARIES()
    curves = cluster.fabric.measured
    if curves and np.isclose(step_us, _step_without_logs_us(candidate), rtol=1e-12):  # equal, but for rounding
        logged = [f"{curve.op} on {curve.gpus} GPUs, {curve.per_domain} to a domain" for curve in curves]
        yield UNUSED_LOGS(logged=", ".join(logged))


def _step_without_logs_us(candidate: Candidates) -> float:
    fabric = replace(candidate.job.cluster.fabric, measured=())
    cluster = structs.replace(candidate.job.cluster, fabric=fabric)
    job = structs.replace(candidate.job, cluster=cluster)
    workload = workload_of(replace(candidate, job=job))
    return timing_of(workload, fitted()).step_us.item()


def assumptions_of(job: Job, layout: Layout, eager: bool) -> list[str]:
    """Defaults that move the answer, where the job left them to be taken."""
    cluster = job.cluster
    assumptions = list(job.model.notes)
    plain_data_parallel = layout == Layout(dp=cluster.gpus, dp_overlap=True)
    if plain_data_parallel and cluster.gpus > 1 and not given_keys(job):
        assumptions.append(
            "The job has no layout, so it is taken as plain data parallelism. A search finds the best one."
        )
    if eager and job.training.kernels is None:
        assumptions.append(
            "ZeRO 2 and 3 are taken to run as eager PyTorch with FlashAttention, as fast as in runs of 2023 and 2024. "
            'With torch.compile or Transformer Engine, set training.kernels = "fused".'
        )
    if eager and job.training.fused_loss and job.model.vocab:
        assumptions.append(
            "The loss is taken to work in place. PyTorch's own cross-entropy needs 8 more bytes for each logit: "
            "for that, set training.fused_loss = false."
        )
    if assumes_even_routing(job, layout):
        assumptions.append(
            "Tokens are taken to spread evenly over the experts, as benchmarks force them to. The slow end of the "
            "range allows for a real router. To price one, and its memory, set training.imbalance = "
            f"{fitted()['imbalance']:g}."
        )
    if layout.dispatcher != "all-to-all" and "dispatcher" not in given_keys(job):
        assumptions.append(
            f'Tokens are taken to be sent by {layout.dispatcher}. For NCCL, set layout.dispatcher = "all-to-all".'
        )
    if cluster.network_assumed and cluster.gpus > cluster.per_domain:
        fabric = cluster.fabric
        assumptions.append(
            f"The network is taken as {fabric.network_gb_s_per_node:g} GB/s for each node of {fabric.gpus_per_node} "
            "GPUs. Set cluster.network_gb_s_per_node to yours."
        )
    return assumptions
