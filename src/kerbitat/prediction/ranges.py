"""A step's time with its 90% range, from the errors of host time and of device time.

Let T(x) be the simulated step with all of the host's work taking x times as long. Scaling host and device time alike
scales the step, so with a log-scale error h of host time and d of device time:

    step(h, d) = e^d × T(e^(h - d))

T is simulated at three points: with the host as predicted, a faster and a slower one. Elsewhere it is read off the
straight line through the first point and one of the others. The two errors are independent, so the ends of the range
are the shortest and the longest step on the ellipse

    (h, d) = ± Z_90 × (host sigma × cos(angle), device sigma × sin(angle)),   0 ≤ angle ≤ 90°
"""

from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Floats
from kerbitat.cost.uncertainty import Z_90
from kerbitat.simulate.engine import SHORTEST_STEP_US, simulate
from kerbitat.simulate.pricing.priced import PricedStep

_HOSTS = 3  # as predicted, faster and slower

# All chosen
_ANGLES = np.linspace(0, np.pi / 2, 9)[:, None]  # at which the ellipse is tried
_LEAST_LOG_SCALE = 0.1  # The three hosts differ by at least this much, so that T has a slope even with no error.
_MOST_CELLS = 2_000_000  # items times cases simulated at once, which bounds the memory


class Timing(NamedTuple):
    """Arrays are [G], but for the items' ends."""

    step_us: Floats
    low_us: Floats
    high_us: Floats
    return_us: Floats  # when the host has launched all of it
    host_weight: Floats  # 0: only a faster GPU shortens the step; 1: only a faster host does
    end_us: Floats  # [N, G]


class _HostCurve(NamedTuple):
    """The three points of T, each [G]. The host as predicted has the scale 1."""

    step_us: Floats
    fast_scale: Floats
    fast_us: Floats
    slow_scale: Floats
    slow_us: Floats

    def step_with(self, host_error: Floats, device_error: Floats) -> Floats:
        """step(h, d)"""
        scale_change = np.exp(host_error - device_error) - 1
        slope_if_slower = (self.slow_us - self.step_us) / (self.slow_scale - 1)
        slope_if_faster = (self.step_us - self.fast_us) / (1 - self.fast_scale)
        slope = np.where(scale_change > 0, slope_if_slower, slope_if_faster)
        return np.exp(device_error) * (self.step_us + slope * scale_change)

    def host_weight(self) -> Floats:
        """T'(1) / T(1)"""
        slope = (self.slow_us - self.fast_us) / (self.slow_scale - self.fast_scale)
        return slope / self.step_us


def time_step(priced: PricedStep) -> Timing:
    gpus_at_once = max(1, _MOST_CELLS // (_HOSTS * len(priced.schedule)))
    firsts = range(0, len(priced.gpus), gpus_at_once)
    timings = [_time_on(priced, slice(first, first + gpus_at_once)) for first in firsts]
    arrays_by_field = zip(*timings, strict=True)
    return Timing(*(np.concatenate(arrays, axis=-1) for arrays in arrays_by_field))


def _time_on(priced: PricedStep, chosen_gpus: slice) -> Timing:
    host_radius = Z_90 * priced.host_sigma[chosen_gpus]
    device_radius = Z_90 * priced.device_sigma[chosen_gpus]
    log_scale = np.maximum(np.maximum(host_radius, device_radius), _LEAST_LOG_SCALE)
    fast_scale = np.exp(-log_scale)
    slow_scale = np.exp(log_scale)

    # One case for each host and GPU
    host_scales = np.concatenate([np.ones_like(log_scale), fast_scale, slow_scale])
    occupied_us = np.tile(priced.occupied_us(chosen_gpus), _HOSTS)
    outcome = simulate(priced.schedule, occupied_us, host_scales)
    corrected_us = np.maximum(outcome.step_us, SHORTEST_STEP_US) * priced.correction
    step_us, fast_us, slow_us = corrected_us.reshape(_HOSTS, -1)
    curve = _HostCurve(step_us, fast_scale, fast_us, slow_scale, slow_us)

    host_errors = host_radius * np.cos(_ANGLES)
    device_errors = device_radius * np.sin(_ANGLES)
    as_predicted = slice(len(step_us))
    return Timing(
        step_us=step_us,
        low_us=curve.step_with(-host_errors, -device_errors).min(axis=0),
        high_us=curve.step_with(host_errors, device_errors).max(axis=0),
        return_us=np.minimum(outcome.return_us[as_predicted] * priced.correction, step_us),
        host_weight=curve.host_weight(),
        end_us=outcome.end_us[:, as_predicted].copy(),  # A view would keep the other hosts' cases in memory.
    )
