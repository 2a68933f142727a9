"""From a profile to the time of its step on other GPUs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kerbitat.cost.costs import BASES
from kerbitat.display import Results
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu, current, find
from kerbitat.notices import texts
from kerbitat.prediction.breakdown import timeline_of
from kerbitat.prediction.explain import explain_run, explanation
from kerbitat.prediction.loading import Loaders, Pace, explain_loading, is_starved
from kerbitat.prediction.results import Bound, Breakdown, Prediction, Timeline
from kerbitat.prediction.step_times import DEVICE_BOUNDS, StepTimes
from kerbitat.prediction.whole_run import WholeRun
from kerbitat.record import Profile
from kerbitat.simulate.scenario import Scenario, scenario_of

# Power drawn, as a share of the GPU's limit. These are rules of thumb: nothing here was fitted to a power meter.
_POWER: dict[Bound, float] = {
    "compute": 0.85,
    "memory": 0.7,
    "host": 0.2,
    "transfer": 0.2,
    "communication": 0.3,
    "data": 0.2,
}
_DATA_BOUND = 0.25  # of the step. A shorter wait for the loaders is said, but is not what bounds it.


def predict(profile: Profile, gpu: str | Gpu, **options: Any) -> Prediction:
    """The profile's step on one GPU.

    Options: `step` (a number from 0, or "all") and `device` choose a part of the recording. `batch` (with
    `recorded_batch`), `precision` ("fp32", "tf32", "fp16", "bf16"), `cuda_graphs` and `host_speed` ask what if.
    `gpus`, `parallel` ("ddp", "fsdp"), `gpus_per_node` and `network_gb_s_per_node` spread the step over several GPUs.
    """
    return predict_all(profile, [gpu], **options)[0]


def predict_all(profile: Profile, targets: Iterable[str | Gpu] | None = None, **options: Any) -> list[Prediction]:
    """`predict` for many GPUs at once: the targets in their order, or else all current GPUs, the fastest first."""
    scenario = scenario_of(options)
    gpus = (
        current()
        if targets is None
        else [find(gpu) for gpu in ([targets] if isinstance(targets, str | Gpu) else targets)]
    )
    if not gpus:
        raise InputError("No target GPU was given. Name one, or leave the targets out for all current GPUs.")
    predictions = _predictions(WholeRun(checked(profile), gpus, scenario), scenario)
    return Results(sorted(predictions, key=lambda p: p.step_ms) if targets is None else predictions)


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
    mean_step, script_us = run.mean_times("step"), run.script_us()
    assert mean_step is not None
    loaders = Loaders(run.profile, run.usual.batch_ratio / scenario.host_speed)
    predictions = []
    for index in range(len(run.gpus)):
        times = StepTimes(*(figure[index] for figure in mean_step))
        prediction = _prediction(run, index, times, loaders, scenario)
        if script_us is not None and run.profile.watched:
            waits_ms = run.profile.watched.steps * (prediction.loading.wait_ms if prediction.loading else 0.0)
            prediction.script_ms = float(script_us[index]) / 1e3 + waits_ms
        prediction.explanation = _explanation(run, prediction, times, scenario)
        prediction.__dict__["details"] = _Details(run, index)
        predictions.append(prediction)
    return predictions


def _prediction(run: WholeRun, index: int, times: StepTimes, loaders: Loaders, scenario: Scenario) -> Prediction:
    """`times` are those of this one GPU."""
    profile, gpu, priced = run.profile, run.gpus[index], run.usual.priced
    batch = scenario.batch or scenario.recorded_batch or profile.batch
    gpus = scenario.gpus if scenario.gpus > 1 else profile.world_size
    fed = Pace(*(float(us) / 1e3 for us in (times.step_us, times.low_us, times.high_us)))
    pace, loading = loaders.paced(fed, float(times.return_us) / 1e3)
    bound, ms_by_bound = _bounds(times, pace.step_ms - fed.step_ms)
    source_ms = priced.source_us / 1e3 + profile.loader_wait_ms if priced.source_us else None
    memories = run.memories(gpu)
    peak_in, fullest = max(memories, key=lambda pair: pair[1].peak_bytes, default=("step", None))
    notes = [
        note for piece in run.steps for note in texts([*piece.priced.graph.notices, *piece.priced.costs.notices[index]])
    ]
    return Prediction(
        gpu=gpu.name,
        step_ms=pace.step_ms,
        low_ms=pace.low_ms,
        high_ms=pace.high_ms,
        gpu_busy_ms=min(fed.step_ms, float(times.busy_us) / 1e3),
        host_ms=min(fed.step_ms, float(times.host_us) / 1e3),
        bound=bound,
        ms_by_bound={str(name): ms for name, ms in ms_by_bound.items()},
        source_gpu=priced.source.name if priced.source else None,
        source_ms=source_ms,
        speedup=source_ms / pace.step_ms if source_ms else None,
        gpus=gpus,
        batch=batch * gpus if batch else None,
        tokens=round(profile.tokens * run.usual.batch_ratio) * gpus if profile.tokens else None,
        peak_memory_bytes=fullest.peak_bytes if fullest else None,
        peak_in=peak_in,
        memory_bytes_by_kind=fullest.bytes_by_kind if fullest else {},
        capacity_bytes=gpu.memory_bytes,
        fits=all(memory.spare_bytes >= 0 for _, memory in memories) if memories else None,
        energy_j=gpus * gpu.tdp_w * sum(_POWER[name] * ms for name, ms in ms_by_bound.items()) / 1e3,
        flops=float(times.flops),
        moved_bytes=float(times.moved_bytes),
        share_by_basis=dict(zip(BASES, (times.us_by_basis / max(times.us_by_basis.sum(), 1e-9)).tolist(), strict=True)),
        stretches=run.stretch_times(index),
        loading=loading,
        warnings=list(dict.fromkeys([*profile.warnings, *notes])),
    )


def _host_weight(times: StepTimes) -> float:
    return float(times.host_bound_us / times.step_us)


def _bounds(times: StepTimes, loader_wait_ms: float) -> tuple[Bound, dict[Bound, float]]:
    """What holds the step back most, and the step split by all that does."""
    fed_ms, device_ms = float(times.step_us) / 1e3, times.us_by_bound / 1e3
    squeeze = min(1.0, fed_ms / max(device_ms.sum(), 1e-9))  # Steps that overlap can be shorter than their work.
    ms: dict[Bound, float] = dict(zip(DEVICE_BOUNDS, (device_ms * squeeze).tolist(), strict=True))
    bound: Bound = "host" if _host_weight(times) > 0.5 else max(ms, key=ms.__getitem__)
    ms["host"] = max(0.0, fed_ms - sum(ms.values()))
    if loader_wait_ms:
        ms["data"] = loader_wait_ms
    return "data" if loader_wait_ms > _DATA_BOUND * (fed_ms + loader_wait_ms) else bound, ms


def _explanation(run: WholeRun, prediction: Prediction, times: StepTimes, scenario: Scenario) -> list[str]:
    lines = []
    if prediction.loading and is_starved(prediction.loading):
        lines.append(explain_loading(prediction.loading, prediction.gpu))
    if prediction.bound != "data":
        launches, idle_ms = round(float(times.launches)), float(times.idle_us) / 1e3
        lines += explanation(prediction, launches, idle_ms, _host_weight(times), scenario.cuda_graphs)
    return [*lines, *explain_run(prediction, run.profile.watched, len(run.steps)), *run.usual.graph.explanation]
