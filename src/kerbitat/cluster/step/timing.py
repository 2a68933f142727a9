"""From a workload to the time of a step. The fitted constants are named as in `cost/training_runs.py`.

A pass. The host runs ahead of the GPU, so the slower of the two rules; when they are close, each waits now and then.

    busy = kernels + collective × exposed traffic + barrier_us × barriers + hidden_share × hidden traffic
    host = (launch_us × kernels launched + call_us × collectives + the experts' own work) / host_speed
    pass = (busy^q + host^q)^(1/q) + sync_us × dispatches,  with q = 1 + sharpness

The host does nothing for what a CUDA graph holds.

Overlap. Traffic outside the layers may have a window of computing to run beside. What is hidden there still takes SMs
and bandwidth.

    hidden = min(collective × traffic, window)
    delay  = (collective × traffic - hidden) + hidden × hidden_share / collective

The pipeline, on the 1F1B schedule. Stage i takes t_i for both passes of a micro-batch, with its delays by sends and
FSDP. The slowest stage runs all m micro-batches. Filling and draining cost one on each other stage, and a stage that
is cut into v interleaved chunks passes work on v times as soon.

    pipeline = m × max(t_i) + bubble,  with bubble = (Σ t_i - max(t_i)) / v

The step. It lasts as long as the slowest of its n GPUs, and the largest of n normal draws is near √(2 ln n).

    step = (pipeline + delay by summing gradients + optimizer) × (1 + gpu_spread × √(2 ln n))
"""

from typing import NamedTuple

import numpy as np

from kerbitat.cluster.job.layout import DISPATCHERS, RECOMPUTE
from kerbitat.cluster.layers.kernels import KINDS
from kerbitat.cluster.layers.whole_model import EMBEDDING, FIRST_BLOCK, section_counts_of
from kerbitat.cluster.step.candidates import FIRST, LAST, MIDDLE, Candidates, sum_by_stage
from kerbitat.cluster.step.passes import (
    BACKWARD,
    BARRIERS,
    COLLECTIVE_CALLS,
    DISPATCHES,
    EXPERT_LINK,
    EXPERT_MATRICES,
    EXPOSED_US,
    FORWARD,
    HIDDEN_US,
    HOST_LAUNCHES,
    KERNEL_US,
    LAUNCHES,
    MEMORY_US,
    OVERLAPPED_DISPATCHES,
    TINY_US,
    passes_without_traffic,
)
from kerbitat.cluster.step.workload import REPEATED_FORWARD, Workload, long_run_traits
from kerbitat.cost.costs import Floats, Ints
from kerbitat.cost.training_runs import Constants, straggler_share

_LAYER_CAUSES = ("compute", "memory", "recompute", "host", "tensor_parallel", "context_parallel", "expert_parallel")
CAUSES = (*_LAYER_CAUSES, "pipeline_sends", "pipeline_bubble", "data_parallel", "optimizer", "stragglers")

# Ops are timed in bursts. In a long run a GPU is held to its power limit, the more so the higher its peak.
# FlashAttention stays too far below the newer GPUs' peaks to reach that limit, as do the kinds after it.
_THROTTLED = slice(0, KINDS.index("flash_attention"))
_UNTHROTTLED = slice(_THROTTLED.stop, len(KINDS))
_HOST_WORK = {
    "launch_us": HOST_LAUNCHES,
    "call_us": COLLECTIVE_CALLS,
    "expert_us": EXPERT_MATRICES,
    "routing_us": DISPATCHES,
    "overlap_us": OVERLAPPED_DISPATCHES,
}


class Timing(NamedTuple):
    causes_us: Floats  # [N, CAUSES]
    slowest: Ints  # [N] the kind of stage that sets the pace
    sections_us: Floats  # [N, sections, directions] for one micro-batch
    delays_us: Floats  # [N, stage kinds, directions] by sends and FSDP, in one micro-batch

    @property
    def step_us(self) -> Floats:
        return self.causes_us.sum(-1)


class Busy(NamedTuple):
    """The GPU's time for some passes."""

    compute_us: Floats  # [...]
    memory_us: Floats  # [...] that the arithmetic does not hide
    links_us: Floats  # [..., LINKS]


class _SectionTimes(NamedTuple):
    """For one micro-batch."""

    by_cause_us: Floats  # [N, sections, _LAYER_CAUSES]
    by_direction_us: Floats  # [N, sections, directions]; what is recomputed counts as backward


def timing_of(workload: Workload, constants: Constants) -> Timing:
    sections = _section_times(workload, constants)
    # These three are [N, stage kinds, directions], for one micro-batch.
    layers_us = workload.section_counts @ sections.by_direction_us
    fsdp_us = _fsdp_delay_us(workload, layers_us, constants)
    sends_us = _send_delay_us(workload, layers_us, constants)

    stage_us = (layers_us + fsdp_us + sends_us).sum(-1)
    slowest = stage_us.argmax(-1)
    on_slowest = (np.arange(len(slowest)), slowest)
    micro_batches = workload.micro_batches

    layer_causes_us = np.einsum("ns,nsc->nc", workload.section_counts[on_slowest], sections.by_cause_us)
    section_us = sections.by_direction_us.sum(-1)
    gradient_sync_us = _gradient_sync_delay_us(workload, layers_us[on_slowest], constants)
    causes_us = np.column_stack(
        [
            micro_batches[:, None] * layer_causes_us,
            micro_batches * sends_us[on_slowest].sum(-1),  # pipeline_sends
            _bubble_us(workload, stage_us, section_us),  # pipeline_bubble
            micro_batches * fsdp_us[on_slowest].sum(-1) + gradient_sync_us,  # data_parallel
            constants["streaming"] * workload.optimizer_us,  # optimizer
        ]
    )
    stragglers_us = causes_us.sum(-1) * straggler_share(workload.gpus, constants)
    return Timing(np.column_stack([causes_us, stragglers_us]), slowest, sections.by_direction_us, fsdp_us + sends_us)


def busy_of(passes: Floats, gpu_traits: Floats, dispatcher: Ints, constants: Constants) -> Busy:
    """`passes` is [..., QUANTITIES], `gpu_traits` are from `long_run_traits`, and `dispatcher` is [...]."""
    alone_us = passes[..., KERNEL_US]
    factors = np.array([constants[kind] for kind in KINDS])
    weights = np.array([constants["throttling"], np.log(constants["blackwell"]), np.log(constants["rack"])])
    throttling = np.exp(gpu_traits @ weights)
    kernel_us = throttling * (alone_us[..., _THROTTLED] @ factors[_THROTTLED])
    kernel_us += alone_us[..., _UNTHROTTLED] @ factors[_UNTHROTTLED]
    kernel_us += constants["gap_us"] * passes[..., LAUNCHES]
    memory_us = kernel_us * passes[..., MEMORY_US] / np.maximum(alone_us.sum(-1), TINY_US)
    links_us = constants["collective"] * passes[..., EXPOSED_US] + constants["hidden_share"] * passes[..., HIDDEN_US]
    links_us += constants["barrier_us"] * passes[..., BARRIERS]
    links_us[..., EXPERT_LINK] *= np.array([constants[name] for name in DISPATCHERS])[dispatcher]
    return Busy(kernel_us - memory_us, memory_us, links_us)


def _section_times(workload: Workload, constants: Constants) -> _SectionTimes:
    # Times are [variants, sections, directions and REPEATED_FORWARD] here.
    passes = workload.section_passes
    busy = busy_of(passes, workload.long_run_traits[:, None, None], workload.dispatcher[:, None, None], constants)
    kernel_us = busy.compute_us + busy.memory_us
    busy_us = kernel_us + busy.links_us.sum(-1)
    host_us, sync_us = _host_us(passes, workload.host_speed[:, None, None], constants)
    pass_us = _smooth_maximum(busy_us, host_us, 1 + constants["sharpness"]) + sync_us

    compute = busy.compute_us[..., FORWARD] + busy.compute_us[..., BACKWARD]
    memory = busy.memory_us[..., FORWARD] + busy.memory_us[..., BACKWARD]
    recompute = kernel_us[..., REPEATED_FORWARD]
    host = (pass_us - busy_us).sum(-1)
    by_link = busy.links_us.sum(-2)
    by_cause = np.concatenate([np.stack([compute, memory, recompute, host], axis=-1), by_link], axis=-1)

    forward = pass_us[..., FORWARD]
    backward = pass_us[..., BACKWARD] + pass_us[..., REPEATED_FORWARD]
    by_direction = np.stack([forward, backward], axis=-1)
    return _SectionTimes(by_cause[workload.variant], by_direction[workload.variant])


def _host_us(passes: Floats, host_speed: Floats | float, constants: Constants) -> tuple[Floats, Floats]:
    """What the host does while the GPU may be at work, and what it does while the GPU waits."""
    ahead_us = passes[..., list(_HOST_WORK.values())] @ [constants[name] for name in _HOST_WORK]
    return ahead_us / host_speed, constants["sync_us"] * passes[..., DISPATCHES] / host_speed


def _smooth_maximum(one_us: Floats, other_us: Floats, power: float) -> Floats:
    """(one^power + other^power)^(1/power), in a form that cannot overflow."""
    larger = np.maximum(one_us, other_us)
    ratio = np.minimum(one_us, other_us) / np.maximum(larger, TINY_US)
    return larger * (1 + ratio**power) ** (1 / power)


def _overlapped_delay_us(traffic_us: Floats, window_us: Floats, constants: Constants) -> Floats:
    """What traffic adds to the step when it may run beside `window_us` of computing."""
    in_run_us = constants["collective"] * traffic_us
    hidden_us = np.minimum(in_run_us, window_us)
    saved_share = 1 - constants["hidden_share"] / constants["collective"]
    return in_run_us - hidden_us * saved_share


def _fsdp_delay_us(workload: Workload, layers_us: Floats, constants: Constants) -> Floats:
    """[N, stage kinds, directions] in each micro-batch."""
    with_fsdp = np.flatnonzero(workload.fsdp_scatter_us.any(-1))
    counts = workload.section_counts[with_fsdp]
    # Each section is gathered going forward, and scattered going backward.
    section_us = np.stack([workload.fsdp_gather_us[with_fsdp], workload.fsdp_scatter_us[with_fsdp]], axis=-1)
    traffic_us = counts @ section_us
    traffic_us[..., BACKWARD] += traffic_us[..., FORWARD]  # the backward pass gathers again

    # Nothing can hide the first gathers or the last scatters: those of the embedding and of one block.
    opening = [EMBEDDING, FIRST_BLOCK]
    exposed_us = np.minimum(counts[..., opening], 1) @ section_us[:, opening]
    window_us = layers_us[with_fsdp] * workload.dp_overlap[with_fsdp, None, None]
    rest_us = _overlapped_delay_us(traffic_us - exposed_us, window_us, constants)

    delay_us = np.zeros_like(layers_us)
    delay_us[with_fsdp] = constants["collective"] * exposed_us + rest_us
    return delay_us


def _send_delay_us(workload: Workload, layers_us: Floats, constants: Constants) -> Floats:
    """[N, stage kinds, directions] in each micro-batch. Each chunk sends once in each direction."""
    traffic_us = workload.interleave * workload.send_us
    # Only an interleaved schedule has other work to do meanwhile. With two stages, Megatron-LM has to overlap.
    overlaps = (workload.interleave > 1) & ((workload.dp_overlap > 0) | (workload.pp == 2))
    return _overlapped_delay_us(traffic_us[:, None, None], layers_us * overlaps[:, None, None], constants)


def _gradient_sync_delay_us(workload: Workload, layers_us: Floats, constants: Constants) -> Floats:
    """[N] in each step. `layers_us` is [N, directions] for one micro-batch.

    Weights are gathered beside the first forward pass, and gradients reduced beside the last backward one, but for one
    bucket of each. With interleaving, all chunks but one are done some micro-batches before the end.
    """
    traffic_us = np.stack([workload.regather_us, workload.reduce_us], axis=-1)
    exposed_us = traffic_us / workload.buckets[:, None]
    micro_batches_beside = np.maximum(1, workload.pp * (1 - 1 / workload.interleave))
    window_us = layers_us * (micro_batches_beside * workload.dp_overlap)[:, None]
    rest_us = _overlapped_delay_us(traffic_us - exposed_us, window_us, constants)
    delay_us = constants["collective"] * exposed_us + rest_us
    return delay_us.sum(-1) + constants["collective"] * workload.tied_us


def _bubble_us(workload: Workload, stage_us: Floats, section_us: Floats) -> Floats:
    """[N]. `stage_us` is [N, stage kinds] and `section_us` is [N, sections], both for one micro-batch."""

    def over_all_stages(by_kind: Floats) -> Floats:
        middle_stages = (workload.pp - 2).reshape(-1, *[1] * (by_kind.ndim - 2))
        return by_kind[:, FIRST] + by_kind[:, LAST] + middle_stages * by_kind[:, MIDDLE]

    # That takes every middle stage as the fullest one, which may count other blocks than the model has.
    surplus = over_all_stages(workload.section_counts) - workload.model_counts
    all_stages_us = over_all_stages(stage_us) - (surplus * section_us).sum(-1)
    other_stages_us = all_stages_us - stage_us.max(-1)
    return np.where(workload.pp > 1, other_stages_us / workload.interleave, 0)


def lower_bound_us(candidates: Candidates, constants: Constants) -> Floats:
    """[N]: the pipeline's time with no traffic. This is quick, and holds for every placement."""
    layouts = candidates.layouts
    table = candidates.table
    cluster = candidates.job.cluster
    passes = passes_without_traffic(table.layers, candidates)  # [layers, directions, QUANTITIES]
    busy = busy_of(passes, long_run_traits(cluster.gpu), np.array(0), constants)
    parts_us = np.stack([busy.compute_us + busy.memory_us, *_host_us(passes, cluster.host_speed, constants)], axis=-1)

    def section_us(direction: int, runs: Floats) -> Floats:
        """[shards, sections], where `runs` is [shards, sections, slots]."""
        kernel_us, host_us, sync_us = np.moveaxis(runs @ parts_us[table.layer_index, direction], -1, 0)
        return _smooth_maximum(kernel_us, host_us, 1 + constants["sharpness"]) + sync_us

    in_section = table.in_section.transpose(0, 2, 1)
    once_us = section_us(FORWARD, in_section) + section_us(BACKWARD, in_section)
    repeats = (in_section * table.recomputed[:, None, :, way] for way in range(len(RECOMPUTE)))
    by_way_us = np.stack([once_us + section_us(FORWARD, runs) for runs in repeats])
    own_us = by_way_us[layouts.recompute, candidates.shard]  # [N, sections]

    # The pipeline's formula: m × slowest + (all - slowest) / v.
    slowest_us = sum_by_stage(candidates.section_counts, own_us).max(-1)
    all_us = own_us @ section_counts_of(candidates.job.model)
    pipeline_us = candidates.micro_batches * slowest_us + (all_us - slowest_us) / layouts.interleave
    return pipeline_us * (1 + straggler_share(cluster.gpus, constants))
