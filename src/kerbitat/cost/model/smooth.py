"""Smooth functions for the model's equations.

Fitting runs the same equations on torch tensors, which is why each function takes its array library as `xp`.
"""

from collections.abc import Mapping
from typing import Any

Array = Any
Parameters = Mapping[str, Array]

TINY = 1e-9  # keeps the logarithm of zero finite


def sigmoid(x: Array, xp: Any) -> Array:
    return 0.5 + 0.5 * xp.tanh(0.5 * x)


def soft_max(log_a: Array, log_b: Array, sharpness: Array, xp: Any) -> Array:
    """log (a^p + b^p)^(1/p). A sharpness p of 1 adds the two, and a high one takes the larger."""
    return xp.logaddexp(sharpness * log_a, sharpness * log_b) / sharpness


def soft_min(log_a: Array, log_b: Array, sharpness: Array, xp: Any) -> Array:
    return soft_max(log_a, log_b, -sharpness, xp)


def soft_clip(x: Array, limit: float, xp: Any) -> Array:
    return limit * xp.tanh(x / limit)
