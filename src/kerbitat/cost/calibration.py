"""Fitting one GPU's factors to the times that its calibration sweep measured."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kerbitat.cost.costs import BASES, FAMILIES, Floats
from kerbitat.cost.hardware import FACTORS
from kerbitat.cost.model import model, model_id
from kerbitat.cost.modelled import price_calls
from kerbitat.gpus.spec import CALIBRATION_TERMS, Gpu
from kerbitat.gpus.user import store
from kerbitat.record.sweep import Trial, decode_sweep

Factors = tuple[tuple[str, float], ...]

# All of these are natural logarithms of ratios.
_NOISE = 0.08  # by how much the model misses a typical op on a GPU that it knows
_PRIOR = 0.05  # by how much a typical factor differs from 1
_PROBE = 0.02
_LONGEST_STEP, _FARTHEST, _SETTLED = 0.7, 4.0, 0.003
_MOST_ROUNDS = 20


class Points:
    """The measured ops that the model has a rule for, and their predicted times under any factors."""

    def __init__(self, gpu: Gpu, trials: Sequence[Trial]) -> None:
        self._gpu = replace(gpu, calibration=(), calibrated_for="")
        self._start = dict(zip(FACTORS, model().own_factors([self._gpu])[0].tolist(), strict=True))
        listed = [(number, trial.settings, point) for number, trial in enumerate(trials) for point in trial.points]
        self._calls = {key: [p.call for _, settings, p in listed if settings == key] for _, key, _ in listed}
        listed = [entry for key in self._calls for entry in listed if entry[1] == key]
        costs = [price_calls(calls, [self._gpu], settings) for settings, calls in self._calls.items()]
        priced = [(c.basis == BASES.index("modelled")) & (c.time_us[0] > 0) for c in costs]
        self._kept = np.concatenate(priced or [np.zeros(0, dtype=bool)])
        self.trial = np.array([number for number, _, _ in listed], dtype=int)[self._kept]
        self.time_us = np.array([point.time_us for _, _, point in listed])[self._kept]
        self.family = np.array([FAMILIES[i] for c in costs for i in c.family], dtype=str)[self._kept]

    def factors(self, shifts: Floats) -> Factors:
        """`shifts` moves each of CALIBRATION_TERMS from what the model holds for this GPU."""
        moved = dict(zip(CALIBRATION_TERMS, shifts.tolist(), strict=True))
        logs = {name: start + moved.get(name, 0.0) for name, start in self._start.items() if start or name in moved}
        return tuple((name, float(f"{np.exp(value):.4g}")) for name, value in logs.items())

    def predicted_us(self, shifts: Floats) -> Floats:
        """[rows of `shifts`, points]"""
        gpus = [replace(self._gpu, calibration=self.factors(row)) for row in shifts]
        times = [price_calls(calls, gpus, settings).time_us for settings, calls in self._calls.items()]
        return np.concatenate(times, axis=1)[:, self._kept]

    def fit(self, used: NDArray[np.bool_]) -> Floats:
        """Shifts [fits, terms] for each row of `used` [fits, points], by reweighted Gauss-Newton steps.

        Both the errors and the prior have heavy tails: the library picks a poor kernel for the odd op, and a peak
        that was guessed from relatives can be out by a factor of two or more.
        """
        terms = len(CALIBRATION_TERMS)
        shifts, probes = np.zeros((len(used), terms)), np.vstack([np.zeros(terms), _PROBE * np.eye(terms)])
        # Long ops make up a step, so they count for more; each workload counts the same in all.
        weight = np.sqrt(self.time_us)
        weight *= (np.bincount(self.trial) / np.maximum(np.bincount(self.trial, weight), 1e-12))[self.trial]
        for _ in range(_MOST_ROUNDS):
            times = self.predicted_us((shifts[:, None] + probes).reshape(-1, terms))
            errors = np.log(times / self.time_us).reshape(len(used), len(probes), -1)
            steps = np.array(list(map(_step, errors, shifts, weight * used)))
            shifts = np.clip(shifts + steps, -_FARTHEST, _FARTHEST)
            if np.abs(steps).max() < _SETTLED:
                break
        return shifts


def _step(errors: Floats, shifts: Floats, weight: Floats) -> Floats:
    """`errors` has a row at `shifts`, then one for each probe."""
    slopes, step = (errors[1:] - errors[0]) / _PROBE, np.zeros(len(shifts))
    for _ in range(10):
        trust = weight / (_NOISE * np.hypot(_NOISE, errors[0] + step @ slopes))
        pull = 1 / (_PRIOR * np.hypot(_PRIOR, shifts + step))
        step = -np.linalg.solve(
            (slopes * trust) @ slopes.T + np.diag(pull), slopes @ (trust * errors[0]) + pull * shifts
        )
    return step * _LONGEST_STEP / max(np.abs(step).max(), _LONGEST_STEP)


def calibrated(gpu: Gpu, trials: Sequence[Trial]) -> Gpu:
    """The GPU with factors fitted to all of the trials, for the model in use."""
    points = Points(gpu, trials)
    if not len(points.time_us):
        return replace(gpu, calibration=(), calibrated_for="")
    shifts = points.fit(np.ones((1, len(points.time_us)), dtype=bool))
    return replace(gpu, calibration=points.factors(shifts[0]), calibrated_for=model_id())


def current_factors(gpu: Gpu) -> Factors:
    """The GPU's factors for the model in use: fitted again from its stored points if they were made for another."""
    return gpu.calibration if gpu.calibrated_for in ("", model_id()) else _refitted(gpu, model_id())


@lru_cache(maxsize=64)
def _refitted(gpu: Gpu, _model: str) -> Factors:
    path = store.path_of(gpu.name)
    file = store.read(path) if path.exists() else None
    if file is None or not file.has_sweep:
        return gpu.calibration
    return calibrated(gpu, decode_sweep(file.sweep, path).trials).calibration
