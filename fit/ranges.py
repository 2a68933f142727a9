"""The variance of each cause of error, from the errors on left-out cases."""

from collections import Counter

import numpy as np
from scipy.optimize import minimize

from fit.cases import Answer, Case
from kerbitat.cost.costs import Floats
from kerbitat.cost.uncertainty import Causes

_COVERED, _Z = 0.9, 1.645
_REPEAT_SIGMA = 0.006  # between two timings of one step


def variances(cases: list[Case], folds: list[list[Answer]]) -> Floats:
    """Quantile regression, since errors have heavier tails than a normal's. Each list is one way of leaving out."""
    rows = [(way, a, cases[a.case]) for way, answers in enumerate(folds) for a in answers if not a.host_bound]
    groups = Counter((way, case.suite, case.source) for way, _, case in rows)
    weights = np.array([groups[way, case.suite, case.source] ** -0.8 for way, _, case in rows])
    errors = np.log(np.abs([np.log(a.step_ms / case.truth_ms) for _, a, case in rows]) + 1e-4)
    causes = np.array([a.causes for _, a, _ in rows])

    def loss(log_sigmas: Floats) -> float:
        beyond = errors - np.log(_Z * np.sqrt(causes @ np.exp(2 * log_sigmas) + _REPEAT_SIGMA**2))
        shrinking = 1e-3 * ((log_sigmas - np.log(0.05)) ** 2).sum()
        return np.average(np.maximum(_COVERED * beyond, (_COVERED - 1) * beyond), weights=weights) + shrinking

    return np.exp(2 * minimize(loss, np.full(len(Causes._fields), np.log(0.05)), method="Powell").x)
