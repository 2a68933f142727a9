"""From a profile to the time of its step on other GPUs."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from kerbitat.cost.collectives import notices_on_logs
from kerbitat.cost.costs import BASES
from kerbitat.cost.limitations import lacking_precision
from kerbitat.display import Results
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu, current, find
from kerbitat.notices import Notice, NoticeKind, Weight, distinct, texts
from kerbitat.prediction.explain import explain_run, explain_step, explain_syncs
from kerbitat.prediction.loading import Loaders, Pace, explain_loading, is_starved
from kerbitat.prediction.results import Bound, Breakdown, Prediction, Timeline
from kerbitat.prediction.step_times import DEVICE_BOUNDS, NEARLY_ZERO, StepTimes
from kerbitat.prediction.timeline import timeline_of
from kerbitat.prediction.traffic import GroupedTraffic, explain_traffic
from kerbitat.prediction.whole_run import WholeRun
from kerbitat.readers.nccl_tests import read_nccl_tests
from kerbitat.record import Profile
from kerbitat.record.links import LinkTest
from kerbitat.simulate.expert_loops import split_by_grouped_kernels
from kerbitat.simulate.scenario import Scenario, scenario_of

# Chosen: the power drawn, as a share of the GPU's limit. Nothing here was fitted to a power meter.
_POWER_SHARE: dict[Bound, float] = {
    "compute": 0.85,
    "memory": 0.7,
    "host": 0.2,
    "transfer": 0.2,
    "communication": 0.3,
    "data": 0.2,
}
_DATA_BOUND_SHARE = 0.25  # chosen: a shorter wait for the loaders is said, but is not what bounds the step
_FRAGMENTS = NoticeKind(
    "needs_expandable_segments",
    Weight.CRITICAL,
    "On the {gpu} the tensors fit, but PyTorch's allocator may run out of memory between them. "
    "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.",
)
_HOST_BOUND_WEIGHT = 0.5  # above which the step follows the host's speed more than the GPU's


def predict(profile: Profile, gpu: str | Gpu, **options: Any) -> Prediction:
    """The profile's step on one GPU.

    Options: `step` (a number from 0, or "all") and `device` choose a part of the recording. `batch` (with
    `recorded_batch`), `precision` ("fp32", "tf32", "fp16", "bf16"), `cuda_graphs` and `host_speed` ask what if.
    `gpus`, `parallel` ("ddp", "fsdp"), `gpus_per_node` and `network_gb_s_per_node` spread the step over several GPUs.
    `nccl_logs` are the paths of nccl-tests' output on the target, whose times then replace the modelled ones.
    """
    return predict_all(profile, [gpu], **options)[0]


def predict_all(profile: Profile, targets: Iterable[str | Gpu] | None = None, **options: Any) -> list[Prediction]:
    """`predict` for many GPUs at once: the targets in their order, or else all current GPUs, the fastest first."""
    gpus = current() if targets is None else _found(targets)
    scenario = scenario_of(options | {"nccl_logs": link_tests(options.get("nccl_logs"), gpus)})
    if not gpus:
        raise InputError("No target GPU was given. Name one, or leave the targets out for all current GPUs.")
    by_position: dict[int, Prediction] = {}
    for positions in split_by_grouped_kernels(checked(profile), gpus):
        run = WholeRun(profile, [gpus[position] for position in positions], scenario)
        by_position.update(zip(positions, _predictions(run, scenario), strict=True))
    predictions = [by_position[position] for position in range(len(gpus))]
    if targets is None:
        predictions.sort(key=lambda prediction: prediction.step_ms)
    return Results(predictions)


def link_tests(paths: Any, gpus: list[Gpu]) -> tuple[LinkTest, ...]:
    if not paths:
        return ()
    listed = paths if isinstance(paths, list | tuple) else [paths]
    if not all(isinstance(path, str | os.PathLike) for path in listed):
        raise InputError(f"nccl_logs must be a path or a list of paths, not {paths!r}.")
    if len(gpus) > 1:
        raise InputError("A log of nccl-tests tells of one cluster. Name that cluster's GPU as the only target.")
    return tuple(test for path in listed for test in read_nccl_tests(path))


def _found(targets: Iterable[str | Gpu]) -> list[Gpu]:
    if isinstance(targets, str | Gpu):
        return [find(targets)]
    return [find(target) for target in targets]


def checked(profile: Profile) -> Profile:
    if not isinstance(profile, Profile):
        raise InputError(f"Expected a Profile, not {type(profile).__name__}. Read a file with kerbitat.load(path).")
    return profile


@dataclass(frozen=True)
class _Details:
    run: WholeRun
    index: int

    def breakdown(self) -> Breakdown:
        return self.run.breakdown(self.index)

    def timeline(self) -> Timeline:
        return timeline_of(self.run.usual.priced, self.index)

    def largest_batch(self) -> int | None:
        return self.run.largest_batch(self.run.gpus[self.index])


def _predictions(run: WholeRun, scenario: Scenario) -> list[Prediction]:
    mean_step = run.mean_times("step")
    assert mean_step is not None
    script_us = run.script_us()
    loaders = Loaders(run.profile, scale=run.usual.batch_ratio / scenario.host_speed)
    traffic = GroupedTraffic(run.usual.priced)
    predictions = []
    for index in range(len(run.gpus)):
        times = mean_step.on_gpu(index)
        prediction = _prediction(run, index, times, loaders, scenario)
        prediction.traffic = traffic.on(index, prediction.ms_by_bound["communication"])
        if script_us is not None and run.profile.watched:
            loader_wait_ms = prediction.loading.wait_ms if prediction.loading else 0.0
            prediction.script_ms = float(script_us[index]) / 1e3 + run.profile.watched.steps * loader_wait_ms
        prediction.explanation = _explanation(run, prediction, times, scenario)
        prediction.__dict__["details"] = _Details(run, index)  # not a field, so that it stays out of the JSON
        predictions.append(prediction)
    return predictions


def _prediction(run: WholeRun, index: int, times: StepTimes, loaders: Loaders, scenario: Scenario) -> Prediction:
    """`times` are those of this one GPU."""
    profile = run.profile
    gpu = run.gpus[index]
    priced = run.usual.priced
    gpu_count = scenario.gpus if scenario.gpus > 1 else profile.world_size
    replicas = profile.replicas_among(gpu_count)
    batch_on_each = scenario.batch or scenario.recorded_batch or profile.batch

    fed = Pace(float(times.step_us) / 1e3, float(times.low_us) / 1e3, float(times.high_us) / 1e3)
    pace, loading = loaders.paced(fed, return_ms=float(times.return_us) / 1e3)
    bounds = _bounds(times, loader_wait_ms=pace.step_ms - fed.step_ms)
    source_ms = priced.source_us / 1e3 + profile.loader_wait_ms if priced.source_us else None
    memory = _memory(run, gpu)
    notices = _notices(run, index) + notices_on_logs(scenario.nccl_logs, gpu)
    if memory.needs_expandable_segments:
        notices.append(_FRAGMENTS(gpu=gpu.name))
    lacks = lacking_precision(notices)
    return Prediction(
        gpu=gpu.name,
        step_ms=pace.step_ms,
        low_ms=pace.low_ms,
        high_ms=pace.high_ms,
        gpu_busy_ms=min(fed.step_ms, float(times.busy_us) / 1e3),
        host_ms=min(fed.step_ms, float(times.host_us) / 1e3),
        bound=bounds.main,
        ms_by_bound={str(bound): ms for bound, ms in bounds.ms.items()},
        source_gpu=priced.source.name if priced.source else None,
        source_ms=source_ms,
        speedup=source_ms / pace.step_ms if source_ms else None,
        gpus=gpu_count,
        batch=batch_on_each * replicas if batch_on_each else None,
        tokens=round(profile.tokens * run.usual.batch_ratio) * replicas if profile.tokens else None,
        peak_memory_bytes=memory.peak_bytes,
        peak_in=memory.peak_in,
        peak_rank=memory.rank,
        memory_bytes_by_kind=memory.bytes_by_kind,
        capacity_bytes=gpu.memory_bytes,
        fits=False if lacks else memory.fits,
        lacks=lacks,
        energy_j=_energy_j(gpu_count * gpu.tdp_w, bounds),
        flops=float(times.flops),
        moved_bytes=float(times.moved_bytes),
        share_by_basis=_share_by_basis(times),
        stretches=run.stretch_times(index),
        loading=loading,
        warnings=texts(notices),
        notices=notices,
    )


class _Bounds(NamedTuple):
    main: Bound  # what holds the step back most
    ms: dict[Bound, float]  # the step, split by all that does


def _bounds(times: StepTimes, loader_wait_ms: float) -> _Bounds:
    fed_ms = float(times.step_us) / 1e3
    device_ms = times.us_by_bound / 1e3
    # Steps that overlap can be shorter than their work, which is then scaled down to fit.
    scale = min(1.0, fed_ms / max(device_ms.sum(), NEARLY_ZERO))
    ms: dict[Bound, float] = dict(zip(DEVICE_BOUNDS, (device_ms * scale).tolist(), strict=True))
    ms["host"] = max(0.0, fed_ms - sum(ms.values()))
    if loader_wait_ms:
        ms["data"] = loader_wait_ms

    if loader_wait_ms > _DATA_BOUND_SHARE * (fed_ms + loader_wait_ms):
        return _Bounds("data", ms)
    if times.host_weight > _HOST_BOUND_WEIGHT:
        return _Bounds("host", ms)
    return _Bounds(max(DEVICE_BOUNDS, key=ms.__getitem__), ms)


def _energy_j(power_limit_w: float, bounds: _Bounds) -> float:
    """energy = power limit × Σ over bounds of (the share of it drawn under that bound) × (time under that bound)"""
    full_power_ms = sum(_POWER_SHARE[bound] * ms for bound, ms in bounds.ms.items())
    return power_limit_w * full_power_ms / 1e3


def _share_by_basis(times: StepTimes) -> dict[str, float]:
    shares = times.us_by_basis / max(times.us_by_basis.sum(), NEARLY_ZERO)
    return dict(zip(BASES, shares.tolist(), strict=True))


class _Memory(NamedTuple):
    """Over all of the run. None where the recording does not tell."""

    peak_bytes: int | None
    peak_in: str
    bytes_by_kind: dict[str, int]
    fits: bool | None
    needs_expandable_segments: bool = False
    rank: int | None = None


def _memory(run: WholeRun, gpu: Gpu) -> _Memory:
    if not run.peers:
        return _memory_of_rank(run, gpu)
    stages = [_memory_of_rank(stage, gpu)._replace(rank=stage.profile.rank) for stage in (run, *run.peers)]
    return max(stages, key=lambda stage: (not stage.fits, stage.peak_bytes or 0))


def _memory_of_rank(run: WholeRun, gpu: Gpu) -> _Memory:
    use_by_stretch = run.memories(gpu)
    if not use_by_stretch:
        return _Memory(peak_bytes=None, peak_in="step", bytes_by_kind={}, fits=None)
    peak_in, fullest = max(use_by_stretch, key=lambda stretch_and_use: stretch_and_use[1].peak_bytes)
    fits = all(use.fits for _, use in use_by_stretch)
    fragments = any(use.needs_expandable_segments for _, use in use_by_stretch)
    return _Memory(fullest.peak_bytes, peak_in, fullest.bytes_by_kind, fits, fits and fragments)


def _notices(run: WholeRun, index: int) -> list[Notice]:
    """Those of the recording, and then those of each kind of step's what-ifs and costs."""
    notices = run.profile.all_notices()
    for piece in run.steps:
        notices += piece.priced.graph.notices
        notices += piece.priced.costs.notices[index]
    return distinct(notices)


def _explanation(run: WholeRun, prediction: Prediction, times: StepTimes, scenario: Scenario) -> list[str]:
    lines = []
    if prediction.loading and is_starved(prediction.loading):
        lines.append(explain_loading(prediction.loading, prediction.gpu))
    if prediction.bound != "data":
        lines += explain_step(prediction, times, scenario.cuda_graphs)
        lines += explain_syncs(prediction, run.usual.priced.schedule.syncs)
        lines += explain_traffic(prediction)
    lines += explain_run(prediction, run.profile.watched, kinds_of_step=len(run.steps))
    lines += run.usual.priced.graph.explanation
    return lines
