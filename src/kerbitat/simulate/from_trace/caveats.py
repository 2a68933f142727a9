"""Warnings about what a trace says of its step."""

from collections.abc import Iterator

import numpy as np

from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.record.events import MODULE_LOADS
from kerbitat.simulate.arrays import floats
from kerbitat.simulate.engine import COMPUTE
from kerbitat.simulate.from_trace.baseline import Baseline
from kerbitat.simulate.spans import Spans

# All chosen.
_NOTABLY_SHAPELESS = 0.1  # of the kernels' time
_NOTABLE_LOADING = 0.001  # of the step
_STALL_US = 250_000.0
_STEPS_THAT_SHOW_SETUP = 3  # Of this many, the typical one is not the first.
_SLOW_HOST = 1.5  # against the usual length of a launch call
_MOSTLY_LAUNCHING = 0.8  # of the step

_SHAPELESS = NoticeKind(
    "shapeless_kernels",
    Weight.MINOR,
    "{share:.0%} of the kernel time has no op shapes, as under CUDA graphs or without record_shapes=True, and is "
    "scaled by the kernels' names and launches alone.",
)
_STALLED = NoticeKind(
    "stalled_host",
    Weight.MAJOR,
    "For {seconds:,.1f} s of the step the host launches nothing, in long pauses. If that is one-time setup, such as "
    "starting CUDA or compiling, later steps are far shorter: record one of those.",
)
_COLD_START = NoticeKind(
    "cold_start",
    Weight.MAJOR,
    "Left out {ms:,.1f} ms of module loading, which CUDA does once in a process. The step was recorded without "
    "warm-up, and may hold other one-time work: record a later one.",
)
_SLOW_LAUNCHES = NoticeKind(
    "slow_launches",
    Weight.MAJOR,
    "Launches took {slowness:.1f} times as long as usual. If the host was busy with other work while the trace was "
    "made, the step is really shorter than this. `kerbitat profile` times it without a profiler.",
)
_NO_LAUNCHES = NoticeKind(
    "no_launches",
    Weight.MINOR,
    "No launches were recorded, so the GPU's idle time is kept as it was, and the host is assumed to keep up with a "
    "faster GPU. Record the API calls too, to see whether it would.",
)


def caveats_of(baseline: Baseline) -> Iterator[Notice]:
    profile, schedule, host_work = baseline.profile, baseline.schedule, baseline.replay.work
    is_timed = bool(profile.step_ms)

    shapeless_share = _shapeless_share(baseline)
    if shapeless_share > _NOTABLY_SHAPELESS:
        yield _SHAPELESS(share=shapeless_share)

    loading_us = _module_loading_us(baseline)
    if loading_us > _NOTABLE_LOADING * baseline.step_us and not is_timed:
        yield _COLD_START(ms=loading_us / 1e3)

    stalled_us = schedule.stalled_us(_STALL_US)
    if stalled_us > baseline.step_us / 2 and not is_timed and len(profile.steps) < _STEPS_THAT_SHOW_SETUP:
        yield _STALLED(seconds=stalled_us / 1e6)

    launching_us = schedule.host_us - host_work.idle_us
    if host_work.slowness > _SLOW_HOST and launching_us > _MOSTLY_LAUNCHING * baseline.step_us and not is_timed:
        yield _SLOW_LAUNCHES(slowness=host_work.slowness)

    if (baseline.replay.step.launch < 0).all():
        yield _NO_LAUNCHES()


def _module_loading_us(baseline: Baseline) -> float:
    step = baseline.replay.step
    loads = [call for call in step.calls if call.kind == "stall" and call.name in MODULE_LOADS]
    start_us = floats(loads, "start_us")
    loading = Spans(start_us, start_us + floats(loads, "duration_us"))  # A function's load may lie within its module's.
    return float(loading.covered_before(np.array([step.end_us]))[0])


def _shapeless_share(baseline: Baseline) -> float:
    profile, step = baseline.profile, baseline.replay.step
    call_has_shapes = [any(call.tensors) for call in profile.calls]
    has_shapes = np.array([kernel.op >= 0 and call_has_shapes[profile.ops[kernel.op].call] for kernel in step.kernels])
    computes = step.lane == COMPUTE
    computing_us = step.duration_us[computes].sum()
    return float(step.duration_us[computes & ~has_shapes].sum() / computing_us) if computing_us else 0.0
