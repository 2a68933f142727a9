"""A recorded step as it runs on its own GPU with no profiler attached."""

from dataclasses import dataclass, replace

import numpy as np

from kerbitat.cost.costs import Floats
from kerbitat.errors import UnknownGpuError
from kerbitat.gpus import Gpu, find
from kerbitat.record import Profile
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.engine import Schedule, simulate
from kerbitat.simulate.from_trace.replay import Replay, replay_of
from kerbitat.simulate.from_trace.steps import select_step

_HOST_RATIOS = np.linspace(-2.4, 2.4, 33)  # logs of the host's scale over the GPU's
_DEVICE_SIGMA = 0.012  # how far kernel times differ between one traced step and a timed loop
_RETURN_SIGMA = 0.05


@dataclass(frozen=True)
class Baseline:
    replay: Replay
    schedule: Schedule
    factor: Floats  # on each kernel's recorded or rescaled time
    step_us: float
    correction: float  # the last sliver between the simulated step and a measured one


def source_gpu(profile: Profile) -> Gpu:
    if not profile.gpu:
        said = (
            f" (it says {profile.device.name!r}, which is not in the catalogue)"
            if profile.device and profile.device.name
            else ""
        )
        raise UnknownGpuError(
            f"The recording does not tell which GPU made it{said}. Name it with --gpu NAME, or kerbitat.load(path, "
            "gpu=NAME). `kerbitat gpus` lists the names, and `kerbitat gpus add` adds one."
        )
    return find(profile.gpu)


def baseline_of(profile: Profile, step: int | str | None, device: int | None) -> Baseline:
    """Kept with the profile, which never changes, so that each further prediction only prices and simulates."""
    known = profile.__dict__.setdefault("baselines", {})
    if (step, device) not in known:
        known[step, device] = _baseline(profile, step, device)
    return known[step, device]


def _baseline(profile: Profile, step: int | str | None, device: int | None) -> Baseline:
    constants = fitted()
    replay = replay_of(profile, select_step(profile, step, device), constants.launch_call_us)
    schedule, factor = replay.schedule(constants), replay.unprofiled_share(constants, source_gpu(profile).sms)
    recorded_us = replay.step.duration_us
    steps = max(1, len(profile.steps)) if step == "all" else 1
    measured_us = (profile.step_ms - profile.loader_wait_ms) * 1e3 * steps if profile.step_ms else None
    if measured_us:
        returned_us = profile.host_ms * 1e3 if profile.host_ms and steps == 1 else None
        host, kernels = _scales(schedule, recorded_us * factor + schedule.gap_us, measured_us, returned_us)
        schedule = replace(schedule.with_host_scaled(host), gap_us=schedule.gap_us * kernels)
        factor = factor * kernels
    occupied_us = (recorded_us * factor + schedule.gap_us)[:, None]
    step_us = max(float(simulate(schedule, occupied_us, np.ones(1)).step_us[0]), 1e-3)
    return Baseline(replay, schedule, factor, measured_us or step_us, (measured_us or step_us) / step_us)


def _scales(schedule: Schedule, occupied_us: Floats, step_us: float, returned_us: float | None) -> tuple[float, float]:
    """The likeliest factors on host time and device time that give the measured step.

    Scaling both scales the step, so only their ratio has to be searched. Kernel times are known far better than the
    host's: they take up a difference only where the host cannot.
    """
    columns = np.broadcast_to(occupied_us[:, None], (len(occupied_us), len(_HOST_RATIOS)))
    outcome = simulate(schedule, columns, np.exp(_HOST_RATIOS))
    ratio = np.linspace(_HOST_RATIOS[0], _HOST_RATIOS[-1], 961)

    def log_time(simulated_us: Floats) -> Floats:
        return np.log(np.maximum(np.interp(np.exp(ratio), np.exp(_HOST_RATIOS), simulated_us), 1e-3))

    device = np.log(step_us) - log_time(outcome.step_us)
    surprises = [device / _DEVICE_SIGMA, (device + ratio) / (2 * fitted().traced_sigma)]
    if returned_us:
        surprises.append((device + log_time(outcome.return_us) - np.log(returned_us)) / _RETURN_SIGMA)
    best = np.log1p(np.square(surprises) / 4).sum(axis=0).argmin()  # heavy tails: any one of them may be far off
    return float(np.exp(device[best] + ratio[best])), float(np.exp(device[best]))
