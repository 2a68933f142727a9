"""Prices a profile's step on the target GPUs, for each of the three things that a profile can hold."""

from collections.abc import Iterator
from dataclasses import replace
from math import hypot

import numpy as np

from kerbitat.cost import price_kernels
from kerbitat.cost.costs import Costs, Floats, Ints
from kerbitat.cost.uncertainty import device_sigma
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu, find
from kerbitat.prediction.explain import duration
from kerbitat.record import Profile
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.engine import COMPUTE, Schedule
from kerbitat.simulate.from_trace.baseline import Baseline, baseline_of, source_gpu
from kerbitat.simulate.from_trace.steps import ints
from kerbitat.simulate.from_trace.streams import Sharing
from kerbitat.simulate.host import LAUNCH_REFERENCE, dry_schedule
from kerbitat.simulate.priced import PricedStep, uniform_costs, without_first_gpu
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.what_if.change import Change
from kerbitat.simulate.what_if.fusion import price_dry

_PYTHON_SIGMA = 0.24  # libraries differ in the Python around their ops: from benchmarks/held_out
_NOTABLY_SHAPELESS = 0.1
_STALL_US = 250_000.0
_REPEAT_SIGMA = 0.006  # device time, between two runs on one GPU
_SLOW_HOST = 1.5  # against the usual length of a launch call


def price_step(profile: Profile, gpus: list[Gpu], scenario: Scenario, change: Change) -> PricedStep:
    if profile.origin == "dry":
        return _dry(change.applied_to(profile), gpus)
    if profile.kernels:
        return _recorded(profile, gpus, scenario, change)
    if profile.step_ms:
        return _timed(profile, (profile.step_ms - profile.loader_wait_ms) * 1e3, gpus, change)
    raise InputError(
        "The profile holds no GPU work, so there is nothing to predict. Record the step with `kerbitat profile`, or "
        "give torch.profiler activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]."
    )


def _device_sigmas(source: Gpu | None, gpus: list[Gpu], costs: Costs) -> Floats:
    return np.array([hypot(device_sigma(source, gpu, costs, index), _REPEAT_SIGMA) for index, gpu in enumerate(gpus)])


def _host_sigmas(profile: Profile, source: Gpu, gpus: list[Gpu]) -> Floats:
    """Another GPU sits in another machine, whose host is assumed to be the same but is not."""
    own = fitted().traced_sigma  # most of which is the host's noise between two runs, which a timing has too
    if not profile.step_ms and (profile.origin != "kineto" or not any(call.tensors for call in profile.calls)):
        own *= 2.5  # the overhead was fitted on torch.profiler's own traces, with shapes
    return np.array([own if gpu.name == source.name else hypot(own, fitted().machine_sigma) for gpu in gpus])


def _recorded(profile: Profile, gpus: list[Gpu], scenario: Scenario, change: Change) -> PricedStep:
    source = source_gpu(profile)
    baseline = baseline_of(profile, scenario.step, scenario.device)
    replay, step = baseline.replay, baseline.replay.step
    costs = price_kernels(profile, step.indices, source, gpus, change.pricing(step.kernels))
    sigmas = _device_sigmas(source, gpus, costs)
    time_us = costs.time_us * baseline.factor
    op = ints(step.kernels, "op")
    sharing = Sharing(step, replay.stream, replay.lane, np.where(costs.flops > 0, op, -1))
    if len(sharing.items):
        time_us[:, sharing.items] *= sharing.stretch(source.sms, np.array([gpu.sms for gpu in gpus], float)).T
    explanation = [step.description] if len(profile.steps) > 1 else []
    if not replay.has_host:
        explanation.append("This is the profiled kernels' time back to back, with no waits for the host or overlap.")
    return PricedStep(
        profile=profile,
        gpus=gpus,
        schedule=baseline.schedule,
        costs=replace(costs, time_us=time_us),
        op=op,
        label=[kernel.name for kernel in step.kernels],
        recorded_us=step.duration_us * baseline.factor,
        device_sigma=sigmas,
        host_sigma=_host_sigmas(profile, source, gpus),
        source=source,
        source_us=baseline.step_us,
        correction=baseline.correction,
        idle_us=min(replay.work.idle_us, baseline.schedule.host_us),
        rewrite=change.rewrite,
        explanation=explanation,
        warnings=[*step.warnings, *(_doubts(profile, baseline, op) if replay.has_host else ())],
    )


def _doubts(profile: Profile, baseline: Baseline, op: Ints) -> Iterator[str]:
    step, computes = baseline.replay.step, baseline.replay.lane == COMPUTE
    shaped_calls = [any(call.tensors) for call in profile.calls]
    shaped = np.array([index >= 0 and shaped_calls[profile.ops[index].call] for index in op.tolist()])
    shapeless = step.duration_us[computes & ~shaped].sum() / max(step.duration_us[computes].sum(), 1e-9)
    if shapeless > _NOTABLY_SHAPELESS:
        yield (
            f"{shapeless:.0%} of the kernel time has no op shapes, as under CUDA graphs or without record_shapes=True, "
            "and is scaled by the kernels' names and launches alone."
        )
    stalled_us = baseline.schedule.stalled_us(_STALL_US)
    if stalled_us > baseline.step_us / 2 and not profile.step_ms and len(profile.steps) < 3:
        yield (
            f"For {duration(stalled_us / 1e3)} of the step the host launches nothing, in long pauses. If that is "
            "one-time setup, such as starting CUDA or compiling, later steps are far shorter: record one of those."
        )
    slowness = baseline.replay.work.slowness
    launching_us = baseline.schedule.host_us - baseline.replay.work.idle_us
    if slowness > _SLOW_HOST and launching_us > 0.8 * baseline.step_us and not profile.step_ms:
        yield (
            f"Launches took {slowness:.1f} times as long as usual. If the host was busy with other work while the "
            "trace was made, the step is really shorter than this. `kerbitat profile` times it without a profiler."
        )
    if (step.launch < 0).all():
        yield (
            "No launches were recorded, so the GPU's idle time is kept as it was, and the host is assumed to keep up "
            "with a faster GPU. Record the API calls too, to see whether it would."
        )


def _dry(profile: Profile, gpus: list[Gpu]) -> PricedStep:
    both = price_dry(profile, [find(LAUNCH_REFERENCE), *gpus]) if profile.ops else None
    if both is None or not both.launches.any():
        raise InputError("The step does no work on a GPU. Move the model and its inputs to 'cuda', and run it again.")
    costs = without_first_gpu(both)
    return PricedStep(
        profile=profile,
        gpus=gpus,
        schedule=dry_schedule(profile, both),
        costs=costs,
        op=np.arange(len(profile.ops)),
        label=[""] * len(profile.ops),
        recorded_us=None,
        device_sigma=_device_sigmas(None, gpus, costs),
        host_sigma=np.full(len(gpus), hypot(fitted().dry_sigma, fitted().machine_sigma, _PYTHON_SIGMA)),
        explanation=[
            "Nothing was measured: each op is priced from its shapes, and the host's time from the ops' kinds."
        ],
    )


def _timed(profile: Profile, step_us: float, gpus: list[Gpu], change: Change) -> PricedStep:
    if change:
        raise InputError(
            "The profile holds a timing but no ops, so its batch and precision cannot be changed. Use a dry run."
        )
    source = source_gpu(profile)
    ratio = np.array(
        [(source.bandwidth_gb_s / gpu.bandwidth_gb_s * source.fp32_tflops / gpu.fp32_tflops) ** 0.5 for gpu in gpus]
    )
    same = np.array([gpu.name == source.name for gpu in gpus])
    zero, zeros = np.zeros(1), np.zeros(1, np.int64)
    return PricedStep(
        profile=profile,
        gpus=gpus,
        schedule=Schedule(zero, 0.0, zero, zeros, zeros + COMPUTE, zero),
        costs=uniform_costs(step_us * ratio[:, None], "other", "fallback", 0.5),
        op=zeros - 1,
        label=["unrecorded kernels"],
        recorded_us=np.array([step_us]),
        # Wide enough to hold no change at all, which is the truth if the host is what limits the step.
        device_sigma=np.where(same, fitted().traced_sigma, np.hypot(0.35, 0.65 * np.log(ratio))),
        host_sigma=np.zeros(len(gpus)),
        source=source,
        source_us=step_us,
        warnings=[
            "The profile holds a timing but no kernels, so this is only a guess: that time scaled by the GPUs' peak "
            "arithmetic and bandwidth. Allow profiling and record it again, or use a dry run."
        ],
    )
