"""The full answer for one layout."""

from kerbitat.cluster import caveats as doubts
from kerbitat.cluster.frameworks.flags import flags_of
from kerbitat.cluster.job.layout import Layout, read_layout
from kerbitat.cluster.job.stages import layers_by_stage
from kerbitat.cluster.job.tables import Job, JobLike, read_job
from kerbitat.cluster.results import Estimate, LayerCost, PassCost, Stage
from kerbitat.cluster.step import memory, passes
from kerbitat.cluster.step.candidates import FIRST, LAST, MIDDLE, Batch, batch_of, layouts_of
from kerbitat.cluster.step.timing import CAUSES, Timing, busy_us, fitted, timing_of
from kerbitat.cluster.step.workload import BACKWARD, FORWARD, Loads, loads_of
from kerbitat.cluster.transformer.kernels import ARITHMETIC
from kerbitat.cluster.transformer.layer import HALF_BYTES
from kerbitat.cluster.transformer.whole_model import BLOCK, SECTIONS, totals
from kerbitat.cost.costs import Floats
from kerbitat.gpus import Gpu, Price


def estimate(job: JobLike) -> Estimate:
    """The time, memory and cost of a training job: the mapping that its TOML file parses to, or that file's path."""
    checked = read_job(job)
    return estimate_of(checked, read_layout(checked))


def estimate_of(job: Job, layout: Layout) -> Estimate:
    cluster, training, gpu = job.cluster, job.training, job.cluster.gpu
    parameters, flops_each = totals(job)
    batch = batch_of(job, layouts_of(job, [layout]))
    loads = loads_of(batch)
    timing = timing_of(loads, fitted())
    step_s = float(timing.step_us[0]) / 1e6
    stretch = doubts.stretch(job, layout, loads)
    held = dict(zip(memory.KINDS, map(int, memory.memory_of(batch)[0]), strict=True))
    peak_bytes, eager = sum(held.values()), batch.networks.shards[0].eager
    tokens_per_s = training.global_batch * training.sequence / step_s
    peak_tflops = getattr(gpu, f"{training.precision}_tflops") or gpu.fp32_tflops
    mfu = flops_each * training.global_batch / (step_s * cluster.gpus * peak_tflops * 1e12)
    warnings = doubts.warnings_of(batch, layout, peak_bytes, 1e6 * step_s) + doubts.beyond_evidence(mfu)
    usd_per_token = cluster.price.usd_per_hour * cluster.gpus / 3600 / tokens_per_s if cluster.price else None
    return Estimate(
        gpu=gpu.name,
        gpus=cluster.gpus,
        layout=layout.as_table(),
        step_ms=1e3 * step_s,
        low_ms=1e3 * step_s / stretch,
        high_ms=1e3 * step_s * stretch,
        ms_by_cause=dict(zip(CAUSES, (timing.causes_us[0] / 1e3).tolist(), strict=True)),
        tokens_per_s=tokens_per_s,
        samples_per_s=training.global_batch / step_s,
        mfu=mfu,
        model_flops=flops_each * training.global_batch,
        parameters=parameters,
        micro_batches=int(batch.micro_batches[0]),
        kernels="eager" if eager else "fused",
        peak_memory_bytes=peak_bytes,
        memory_bytes_by_kind=held,
        capacity_bytes=cluster.capacity_bytes,
        fits=peak_bytes <= cluster.capacity_bytes,
        sent_bytes_by_group=_sent(loads, int(timing.slowest[0])),
        tokens=training.tokens,
        days=training.tokens and training.tokens / tokens_per_s / 86400,
        cost_usd=None if usd_per_token is None else training.tokens and training.tokens * usd_per_token,
        usd_per_billion_tokens=None if usd_per_token is None else 1e9 * usd_per_token,
        usd_per_gpu_hour=cluster.price.usd_per_hour if cluster.price else None,
        price_source=_source(cluster.price) if cluster.price else None,
        layers=_layers(batch, passes.passes_of(batch)[0]),
        stages=_stages(layers_by_stage(job.model.layers, layout), loads, timing),
        flags=flags_of(job, layout),
        assumptions=doubts.assumptions_of(job, layout, eager),
        warnings=[*warnings, *batch.prices.notes],
    )


def _source(price: Price) -> str:
    return ", ".join(filter(None, (price.source, price.date, "indicative" * price.indicative)))


def _sent(loads: Loads, stage: int) -> dict[str, float]:
    m, pp, chunks = (int(values[0]) for values in (loads.micro_batches, loads.pp, loads.interleave))
    inside = m * loads.holds[0, stage] @ loads.work[loads.cut[0], ..., passes.SENT].sum(1)
    sends = 2 * chunks - (stage != MIDDLE or pp == 2)  # nothing leaves the two ends of the model
    outside = {"pp": float(m * sends * loads.pp_bytes[0]), "dp": float(loads.dp_bytes[0, stage])}
    return dict(zip(passes.LINKS, inside.tolist(), strict=True)) | outside


def _pass_cost(values: Floats, gpu: Gpu) -> PassCost:
    compute_us, memory_us, links_us = busy_us(values, passes.strain_of(gpu), fitted())
    flops, moved = float(values[passes.FLOPS]), float(values[passes.MOVED])
    return PassCost(
        flops=flops,
        moved_bytes=moved,
        intensity=flops / moved if moved else 0.0,
        tensor_cores=gpu.fp16_tflops > 0 and bool(values[: len(ARITHMETIC)].any()),
        compute_ms=abs(round(float(compute_us), 6)) / 1e3,  # a difference, which can miss 0 by a rounding error
        memory_ms=float(memory_us) / 1e3,
        sent_bytes=float(values[passes.SENT].sum()),
        communication_ms=float(links_us.sum()) / 1e3,
    )


def _layers(batch: Batch, values: Floats) -> list[LayerCost]:
    networks, gpu = batch.networks, batch.job.cluster.gpu
    again = networks.again[0, :, batch.layouts.recompute[0]].tolist()
    slots = zip([networks.layers[i] for i in networks.layer[0]], networks.section[0], again, values, strict=True)
    return [
        LayerCost(
            name=layer.name,
            section=SECTIONS[section],
            count=batch.job.model.layers if section == BLOCK else 1,
            parameters=layer.parameters,
            weight_bytes=layer.parameters * HALF_BYTES,
            gradient_bytes=layer.parameters * memory.GRADIENT_BYTES,
            stored_bytes=round(layer.stored_bytes) if layer.stores and not recomputed else 0,
            recomputed=recomputed,
            forward=_pass_cost(own[FORWARD], gpu),
            backward=_pass_cost(own[BACKWARD], gpu),
        )
        for layer, section, recomputed, own in slots
    ]


def _stages(counts: list[int], loads: Loads, timing: Timing) -> list[Stage]:
    kinds = [FIRST, *[MIDDLE] * (len(counts) - 2), LAST][: len(counts)]
    holds = loads.holds[0, kinds]
    holds[:, BLOCK] = counts
    times_ms = (holds @ timing.sections_us[0] + timing.waits_us[0, kinds]) / 1e3
    return [Stage(layers=n, forward_ms=f, backward_ms=b) for n, (f, b) in zip(counts, times_ms.tolist(), strict=True)]
