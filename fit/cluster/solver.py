"""Robust least squares on positive constants, each tied to a first guess.

With x = ln(constant / guess) / spread for each constant, and e = log error / TYPICAL_ERROR for each measurement, it
minimises

    Σ weight × 2 (√(1 + e²) - 1) + Σ x²

The first term is e² for small errors and linear for large ones, so that one odd system cannot bend the fit.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

# All chosen.
TYPICAL_ERROR = 0.05
_COST_TOLERANCE = 1e-4
_MOST_EVALUATIONS = 30
_SIGNIFICANT_DIGITS = 4


class Prior(NamedTuple):
    guess: float
    spread: float  # on a log scale
    floor: float = 0.0  # which it stays above; the spread is that of the rest


def solve(
    log_errors: Callable[[dict[str, float]], np.ndarray], weights: np.ndarray, priors: Mapping[str, Prior]
) -> dict[str, float]:
    """The constants that make the weighted errors smallest. `weights` sum to the evidence, in independent runs."""
    guesses = np.array([prior.guess for prior in priors.values()])
    spreads = np.array([prior.spread for prior in priors.values()])
    floors = np.array([prior.floor for prior in priors.values()])

    def constants_at(x: np.ndarray) -> dict[str, float]:
        values = floors + (guesses - floors) * np.exp(x * spreads)
        return dict(zip(priors, values.tolist(), strict=True))

    def residuals(x: np.ndarray) -> np.ndarray:
        """Their squares are the terms of the sum above."""
        errors = log_errors(constants_at(x)) / TYPICAL_ERROR
        softened = errors * np.sqrt(2 / (1 + np.sqrt(1 + errors**2)))
        return np.concatenate([softened * np.sqrt(weights), x])

    at_the_guesses = np.zeros(len(priors))
    solution = least_squares(residuals, at_the_guesses, ftol=_COST_TOLERANCE, max_nfev=_MOST_EVALUATIONS)
    return {name: float(f"{value:.{_SIGNIFICANT_DIGITS}g}") for name, value in constants_at(solution.x).items()}
