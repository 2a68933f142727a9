"""Fitting one GPU's factors to the times that its calibration sweep measured.

A *shift* is the logarithm of a factor over what the model holds for that GPU. There is one for each of
CALIBRATION_TERMS.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from kerbitat.cost.costs import MODELLED, Bools, Floats
from kerbitat.cost.from_shapes import cost_from_shapes
from kerbitat.cost.model.fitted import model, model_id
from kerbitat.cost.model.hardware import FACTORS
from kerbitat.gpus import CALIBRATION_TERMS, Gpu
from kerbitat.gpus.user import store
from kerbitat.ops import FAMILIES
from kerbitat.record import Settings
from kerbitat.record.sweep import Point, Trial, decode_sweep

Factors = tuple[tuple[str, float], ...]

# All are chosen, and all but the last two are natural logarithms of ratios.
_NOISE = 0.08  # by how much the model misses a typical op on a GPU that it knows
_PRIOR = 0.05  # by how much a typical factor differs from 1
_PROBE = 0.02  # the step by which slopes are taken
_LONGEST_STEP = 0.7
_LARGEST_SHIFT = 4.0
_SETTLED_STEP = 0.003
_MOST_ROUNDS = 20
_REWEIGHTINGS = 10


class Points:
    """The measured ops that the model has a rule for, and their predicted times under any factors."""

    def __init__(self, gpu: Gpu, trials: Sequence[Trial]) -> None:
        self._gpu = _uncalibrated(gpu)
        self._log_start_factors = dict(zip(FACTORS, model().own_factors([self._gpu])[0].tolist(), strict=True))
        by_settings: dict[Settings, list[tuple[int, Point]]] = defaultdict(list)
        for number, trial in enumerate(trials):
            for point in trial.points:
                by_settings[trial.settings].append((number, point))
        self._calls = {settings: [point.call for _, point in own] for settings, own in by_settings.items()}
        numbered = [entry for own in by_settings.values() for entry in own]

        costs = [cost_from_shapes(calls, [self._gpu], settings) for settings, calls in self._calls.items()]
        has_rule = [(one.basis == MODELLED) & (one.time_us[0] > 0) for one in costs]
        self._is_kept = np.concatenate(has_rule or [np.zeros(0, dtype=bool)])
        self.trial = np.array([number for number, _ in numbered], dtype=int)[self._is_kept]
        self.time_us = np.array([point.time_us for _, point in numbered])[self._is_kept]
        self.family = np.array([FAMILIES[index] for one in costs for index in one.family], dtype=str)[self._is_kept]

    def factors(self, shifts: Floats) -> Factors:
        shift_by_name = dict(zip(CALIBRATION_TERMS, shifts.tolist(), strict=True))
        return tuple(
            (name, float(f"{np.exp(log_start + shift_by_name.get(name, 0.0)):.4g}"))
            for name, log_start in self._log_start_factors.items()
            if log_start or name in shift_by_name
        )

    def predicted_us(self, shifts: Floats) -> Floats:
        """[rows of `shifts`, points]"""
        gpus = [replace(self._gpu, calibration=self.factors(row)) for row in shifts]
        times_us = [cost_from_shapes(calls, gpus, settings).time_us for settings, calls in self._calls.items()]
        return np.concatenate(times_us, axis=1)[:, self._is_kept]

    def fit(self, is_used: Bools) -> Floats:
        """Shifts [fits, terms] for each row of `is_used` [fits, points], by Gauss-Newton steps."""
        fits = len(is_used)
        terms = len(CALIBRATION_TERMS)
        shifts = np.zeros((fits, terms))
        probes = np.vstack([np.zeros(terms), _PROBE * np.eye(terms)])
        weights = self._weights() * is_used
        for _ in range(_MOST_ROUNDS):
            predicted_us = self.predicted_us((shifts[:, None] + probes).reshape(-1, terms))
            log_errors = np.log(predicted_us / self.time_us).reshape(fits, len(probes), -1)
            steps = np.array(list(map(_step, log_errors, shifts, weights)))
            shifts = np.clip(shifts + steps, -_LARGEST_SHIFT, _LARGEST_SHIFT)
            if np.abs(steps).max() < _SETTLED_STEP:
                break
        return shifts

    def _weights(self) -> Floats:
        """Long ops make up a step, so they count for more. Within each workload the mean weight is 1."""
        weights = np.sqrt(self.time_us)
        mean_by_trial = np.bincount(self.trial, weights) / np.maximum(np.bincount(self.trial), 1)
        return weights / mean_by_trial[self.trial]


def _step(log_errors: Floats, shifts: Floats, weights: Floats) -> Floats:
    """`log_errors` has a row at `shifts`, and then one for each probe.

    Both the errors and the prior have heavy tails, so the least squares are reweighted: the library picks a poor
    kernel for the odd op, and a peak that was guessed from relatives can be out by a factor of two or more.
    """
    errors = log_errors[0]
    slopes = (log_errors[1:] - errors) / _PROBE
    step = np.zeros(len(shifts))
    for _ in range(_REWEIGHTINGS):
        point_weights = weights / (_NOISE * np.hypot(_NOISE, errors + step @ slopes))
        prior_weights = 1 / (_PRIOR * np.hypot(_PRIOR, shifts + step))
        hessian = (slopes * point_weights) @ slopes.T + np.diag(prior_weights)
        gradient = slopes @ (point_weights * errors) + prior_weights * shifts
        step = -np.linalg.solve(hessian, gradient)
    return step * _LONGEST_STEP / max(np.abs(step).max(), _LONGEST_STEP)


def _uncalibrated(gpu: Gpu) -> Gpu:
    return replace(gpu, calibration=(), calibrated_for="")


def calibrated(gpu: Gpu, trials: Sequence[Trial]) -> Gpu:
    """The GPU with factors fitted to all of the trials, for the model in use."""
    points = Points(gpu, trials)
    if not len(points.time_us):
        return _uncalibrated(gpu)
    (shifts,) = points.fit(np.ones((1, len(points.time_us)), dtype=bool))
    return replace(gpu, calibration=points.factors(shifts), calibrated_for=model_id())


def up_to_date(gpu: Gpu) -> Gpu:
    """The GPU, fitted again from its stored points if its factors were made for another model."""
    return gpu if gpu.calibrated_for in ("", model_id()) else _refitted(gpu, model_id())


@lru_cache(maxsize=64)
def _refitted(gpu: Gpu, _model_id: str) -> Gpu:
    path = store.path_of(gpu.name)
    file = store.read(path) if path.exists() else None
    if file is None or not file.has_sweep:
        return gpu
    return calibrated(gpu, decode_sweep(file.sweep, path).trials)
