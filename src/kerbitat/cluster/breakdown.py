"""The details of an estimate, by cause, group, layer and stage, read from the arrays of a single layout."""

from collections import Counter

from kerbitat.cluster.job.layout import Layout
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.layers.kernels import HALF_BYTES
from kerbitat.cluster.layers.whole_model import BLOCKS, section_counts_of
from kerbitat.cluster.results import LayerCost, PassCost, Stage
from kerbitat.cluster.step.candidates import FIRST, LAST, MIDDLE, Candidates, section_counts_by_stage
from kerbitat.cluster.step.memory import MEMORY_KINDS, gradient_bytes, memory_of
from kerbitat.cluster.step.passes import (
    ARITHMETIC_US,
    BACKWARD,
    FLOPS,
    FORWARD,
    LINKS,
    MOVED_BYTES,
    SENT_BYTES,
    passes_of,
)
from kerbitat.cluster.step.timing import CAUSES, Timing, busy_of
from kerbitat.cluster.step.workload import Workload, long_run_traits
from kerbitat.cost.costs import Floats
from kerbitat.cost.training_runs import fitted
from kerbitat.precision import FP16

_ONLY = 0  # the row of the one layout, and of its shard


def ms_by_cause(timing: Timing) -> dict[str, float]:
    causes_ms = timing.causes_us[_ONLY] / 1e3
    return dict(zip(CAUSES, causes_ms.tolist(), strict=True))


def memory_bytes_by_kind(candidate: Candidates) -> dict[str, int]:
    held_bytes = memory_of(candidate)[_ONLY]
    return {kind: int(nbytes) for kind, nbytes in zip(MEMORY_KINDS, held_bytes, strict=True)}


def sent_bytes_by_group(layout: Layout, workload: Workload, timing: Timing) -> dict[str, float]:
    """By one GPU of the slowest stage in a step."""
    stage_kind = timing.slowest.item()
    micro_batches = workload.micro_batches.item()
    section_passes = workload.section_passes[workload.variant.item()]
    section_bytes = section_passes[..., SENT_BYTES].sum(axis=1)  # [sections, LINKS]
    section_runs = micro_batches * workload.section_counts[_ONLY, stage_kind]
    sent = dict(zip(LINKS, (section_runs @ section_bytes).tolist(), strict=True))

    sends = 2 * layout.interleave  # for a micro-batch: each chunk sends in both directions
    if stage_kind != MIDDLE or layout.pp == 2:
        sends -= 1  # nothing leaves the two ends of the model
    sent["pp"] = micro_batches * sends * workload.send_bytes.item()
    sent["dp"] = float(workload.dp_sent_bytes[_ONLY, stage_kind])
    return sent


def layer_costs(candidate: Candidates) -> list[LayerCost]:
    """A layer that several kinds of block have is listed once."""
    table = candidate.table
    way = candidate.layouts.recompute.item()
    counts = section_counts_of(candidate.job.model)
    section_names = ["embedding", *["block"] * len(counts[BLOCKS]), "head"]
    costs: dict[tuple[str, int, int], LayerCost] = {}
    seen_in_section: Counter[tuple[int, int]] = Counter()
    for slot, passes in enumerate(passes_of(candidate)[_ONLY]):
        index = table.layer_index[_ONLY, slot]
        layer = table.layers[index]
        section = table.section[_ONLY, slot]
        seen_in_section[section, index] += 1
        key = section_names[section], index, seen_in_section[section, index]
        if key in costs:
            costs[key].count += counts[section]
            continue
        recomputed = bool(table.recomputed[_ONLY, slot, way])
        costs[key] = LayerCost(
            name=layer.name,
            section=section_names[section],
            count=counts[section],
            parameters=layer.parameters,
            weight_bytes=layer.parameters * HALF_BYTES,
            gradient_bytes=layer.parameters * gradient_bytes(candidate).item(),
            stored_bytes=round(layer.stored_bytes) if layer.stores and not recomputed else 0,
            recomputed=recomputed,
            forward=_pass_cost(passes[FORWARD], candidate),
            backward=_pass_cost(passes[BACKWARD], candidate),
        )
    return list(costs.values())


def _pass_cost(quantities: Floats, candidate: Candidates) -> PassCost:
    gpu = candidate.job.cluster.gpu
    busy = busy_of(quantities, long_run_traits(gpu), candidate.layouts.dispatcher[_ONLY], fitted())
    flops = float(quantities[FLOPS])
    moved_bytes = float(quantities[MOVED_BYTES])
    compute_us = abs(round(float(busy.compute_us), 6))  # a difference, which can miss 0 by a rounding error
    return PassCost(
        flops=flops,
        moved_bytes=moved_bytes,
        intensity=flops / moved_bytes if moved_bytes else 0.0,
        tensor_cores=gpu.peak_tflops(FP16) > 0 and bool(quantities[ARITHMETIC_US].any()),
        compute_ms=compute_us / 1e3,
        memory_ms=float(busy.memory_us) / 1e3,
        sent_bytes=float(quantities[SENT_BYTES].sum()),
        communication_ms=float(busy.links_us.sum()) / 1e3,
    )


def stages(job: Job, layout: Layout, timing: Timing) -> list[Stage]:
    section_counts = section_counts_by_stage(job, layout)
    blocks = section_counts[:, BLOCKS].sum(-1).astype(int).tolist()
    kinds = [MIDDLE] * layout.pp
    kinds[-1] = LAST
    kinds[0] = FIRST
    times_us = section_counts @ timing.sections_us[_ONLY] + timing.delays_us[_ONLY, kinds]
    times_ms = (times_us / 1e3).tolist()
    return [
        Stage(layers=count, forward_ms=stage_ms[FORWARD], backward_ms=stage_ms[BACKWARD])
        for count, stage_ms in zip(blocks, times_ms, strict=True)
    ]
