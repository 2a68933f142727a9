"""A step's time with its 90% range, from the errors of host time and of device time."""

from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Floats
from kerbitat.simulate.engine import simulate
from kerbitat.simulate.pricing.priced import PricedStep

_Z = 1.645
_DIRECTIONS = np.linspace(0, np.pi / 2, 9)[:, None]
_CELLS = 4_000_000  # items times cases simulated at once, which bounds the memory


class Timing(NamedTuple):
    """[G], and the items' ends as [N, G]."""

    step_us: Floats
    low_us: Floats
    high_us: Floats
    return_us: Floats  # when the host has launched all of it
    host_weight: Floats  # 0: only a faster GPU shortens the step; 1: only a faster host does
    end_us: Floats


def time_step(priced: PricedStep) -> Timing:
    width = max(1, _CELLS // (3 * len(priced.schedule)))
    parts = [_time(priced, slice(first, first + width)) for first in range(0, len(priced.gpus), width)]
    return Timing(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))


def _time(priced: PricedStep, columns: slice) -> Timing:
    """Scaling host and device time alike scales the step, so a slower and a faster host cover both errors."""
    host, device = _Z * priced.host_sigma[columns], _Z * priced.device_sigma[columns]
    reach = np.maximum(np.maximum(host, device), 0.1)
    scales = np.exp([0 * reach, -reach, reach])
    outcome = simulate(priced.schedule, np.tile(priced.occupied_us(columns), 3), scales.ravel())
    middle, fast, slow = np.maximum(outcome.step_us, 1e-3).reshape(3, -1) * priced.correction

    def step_at(log_host: Floats, log_device: Floats) -> Floats:
        moved = np.exp(log_host - log_device) - 1
        slope = np.where(moved > 0, (slow - middle) / (scales[2] - 1), (middle - fast) / (1 - scales[1]))
        return np.exp(log_device) * (middle + slope * moved)

    along = host * np.cos(_DIRECTIONS), device * np.sin(_DIRECTIONS)
    low, high = step_at(-along[0], -along[1]).min(axis=0), step_at(*along).max(axis=0)
    weight = (slow - fast) / (scales[2] - scales[1]) / middle
    return_us = np.minimum(outcome.return_us[: len(middle)] * priced.correction, middle)
    return Timing(middle, low, high, return_us, weight, outcome.end_us[:, : len(middle)].copy())
