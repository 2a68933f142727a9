"""A recorded step as it runs on its own GPU with no profiler attached."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Floats
from kerbitat.errors import UnknownGpuError
from kerbitat.gpus import Gpu, find
from kerbitat.record import Profile
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.engine import SHORTEST_STEP_US, Schedule, simulate
from kerbitat.simulate.from_trace.replay import Replay, replay_of
from kerbitat.simulate.from_trace.steps import select_step

# Logs of the host's scale over the GPU's. The step is simulated at a few, and interpolated at the rest.
_WIDEST_LOG_RATIO = 2.4
_SIMULATED_LOG_RATIOS = np.linspace(-_WIDEST_LOG_RATIO, _WIDEST_LOG_RATIO, 33)
_SEARCHED_LOG_RATIOS = np.linspace(-_WIDEST_LOG_RATIO, _WIDEST_LOG_RATIO, 961)

# All chosen.
_DEVICE_SIGMA = 0.012  # how far kernel times differ between one traced step and a timed loop
_RETURN_SIGMA = 0.05  # and the time at which the step returns
_DEGREES_OF_FREEDOM = 4  # of Student's t: any one of the timings may be far off


@dataclass(frozen=True)
class Baseline:
    profile: Profile
    replay: Replay
    schedule: Schedule
    factor: Floats  # on each kernel's recorded or rescaled time
    step_us: float
    correction: float  # the last sliver between the simulated step and a measured one


class _Scales(NamedTuple):
    host: float
    device: float


def source_gpu(profile: Profile) -> Gpu:
    if profile.gpu:
        return find(profile.gpu)
    name = profile.device.name if profile.device else ""
    said = f" (it says {name!r}, which is not in the catalogue)" if name else ""
    raise UnknownGpuError(
        f"The recording does not tell which GPU made it{said}. Name it with --gpu NAME, or kerbitat.load(path, "
        "gpu=NAME). `kerbitat gpus` lists the names, and `kerbitat gpus add` adds one."
    )


def baseline_of(profile: Profile, step: int | str | None, device: int | None) -> Baseline:
    constants = fitted()
    source = source_gpu(profile)
    replay = replay_of(profile, select_step(profile, step, device), constants.launch_call_us)
    schedule = replay.schedule(constants)
    factor = replay.unprofiled_share(constants, source.sms)
    recorded_us = replay.step.duration_us

    steps = max(1, len(profile.steps)) if step == "all" else 1
    measured_us = (profile.step_ms - profile.loader_wait_ms) * 1e3 * steps if profile.step_ms else None
    if measured_us:
        returned_us = profile.host_ms * 1e3 if profile.host_ms and steps == 1 else None
        scales = _likeliest_scales(schedule, recorded_us * factor + schedule.gap_us, measured_us, returned_us)
        schedule = replace(schedule.with_host_scaled(scales.host), gap_us=schedule.gap_us * scales.device)
        factor = factor * scales.device

    occupied_us = recorded_us * factor + schedule.gap_us
    outcome = simulate(schedule, occupied_us[:, None], host_scale=np.ones(1))
    simulated_us = max(float(outcome.step_us[0]), SHORTEST_STEP_US)
    step_us = measured_us or simulated_us
    return Baseline(profile, replay, schedule, factor, step_us, correction=step_us / simulated_us)


def _likeliest_scales(schedule: Schedule, occupied_us: Floats, step_us: float, returned_us: float | None) -> _Scales:
    """The factors on host time and device time that give the measured step.

    Scaling both scales the step, so only their ratio has to be searched. Kernel times are known far better than the
    host's: they take up a difference only where the host cannot.
    """
    simulated_ratios = np.exp(_SIMULATED_LOG_RATIOS)
    columns = np.broadcast_to(occupied_us[:, None], (len(occupied_us), len(simulated_ratios)))
    outcome = simulate(schedule, columns, simulated_ratios)

    def log_at_each_ratio(simulated_us: Floats) -> Floats:
        interpolated_us = np.interp(np.exp(_SEARCHED_LOG_RATIOS), simulated_ratios, simulated_us)
        return np.log(np.maximum(interpolated_us, SHORTEST_STEP_US))

    log_device = np.log(step_us) - log_at_each_ratio(outcome.step_us)
    log_host = log_device + _SEARCHED_LOG_RATIOS
    surprises = [log_device / _DEVICE_SIGMA, log_host / (2 * fitted().traced_sigma)]
    if returned_us:
        log_return_error = log_device + log_at_each_ratio(outcome.return_us) - np.log(returned_us)
        surprises.append(log_return_error / _RETURN_SIGMA)
    unlikeliness = np.log1p(np.square(surprises) / _DEGREES_OF_FREEDOM).sum(axis=0)
    best = unlikeliness.argmin()
    return _Scales(host=float(np.exp(log_host[best])), device=float(np.exp(log_device[best])))
