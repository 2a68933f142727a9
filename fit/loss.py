"""What training minimises: the error on a minibatch, and a penalty for leaving the starting point.

All constants here are chosen. Errors, and the sigmas of factors, are on a logarithmic scale.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fit.batches import Batch, Sites, floats
from kerbitat.cost.model.hardware import FACTORS
from kerbitat.cost.model.network import CORRECTIONS

Tensors = Mapping[str, Tensor]

_SMOOTH_BELOW = 0.01  # A smaller error counts as its square, so that the loss has a gradient at zero.
_OUTLIER_ABOVE = 1.0  # A larger error counts as its logarithm.
_LAUNCH_COUNT_WEIGHT = 0.05
_CORRECTION_WEIGHT = 5e-3  # pulls the networks' corrections towards zero
_PRIOR_WEIGHT = 2e-4

# How far each parameter is expected to move from where it starts.
_PRIOR_SIGMAS = {
    "shifts": 0.07,
    "factors.all": 0.5,
    "power.exponent": 1.0,
    "power.process": 0.5,
    "l2.usable": 0.3,
    "anchor.carried": 0.2,
    "harness.recipes": 0.03,
}


class _FactorSigmas(NamedTuple):
    """The same, for a parameter that starts at zero and has a column for each of FACTORS."""

    usual: float
    exceptions: dict[str, float]

    def by_factor(self) -> Tensor:
        return floats([self.exceptions.get(factor, self.usual) for factor in FACTORS])


_POWER_FACTORS = ("vector_power", "tensor_power", "sm_power")
_FACTOR_SIGMAS = {
    "factors.groups": _FactorSigmas(0.05, {"latency": 0.15} | dict.fromkeys(_POWER_FACTORS, 0.1)),
    "measured.factors": _FactorSigmas(0.04, {"latency": 0.08} | dict.fromkeys(_POWER_FACTORS, 0.08)),
    "harness.shared": _FactorSigmas(0.025, {"latency": 0.5, "attention": 0.2} | dict.fromkeys(_POWER_FACTORS, 0.1)),
    "harness.own": _FactorSigmas(0.012, {"latency": 0.1, "attention": 0.05}),
}

# TF32 and 16 bits run on the same tensor cores. Left free, TF32's rate takes up the errors of its few published steps.
_TF32_BESIDE_HALF_SIGMA = 0.01


def batch_loss(batch: Batch, batch_count: int, parameters: Tensors, sites: Sites) -> Tensor:
    """An estimate of the loss on all `batch_count` minibatches, from this one."""
    outcome = batch.predict(parameters, sites)

    absolute_error = (outcome.log_errors**2 + _SMOOTH_BELOW**2).sqrt()
    time_loss = _OUTLIER_ABOVE * torch.log1p(absolute_error / _OUTLIER_ABOVE)

    was_counted = batch.launches > 0
    log_launch_error = (outcome.launches / batch.launches.clamp(min=1)).log()
    launch_loss = was_counted * log_launch_error**2

    weighted_loss = batch.weight * (time_loss + _LAUNCH_COUNT_WEIGHT * launch_loss)
    data_loss = batch_count * weighted_loss.sum()
    corrections = outcome.network_outputs[:, :CORRECTIONS]
    return data_loss + _CORRECTION_WEIGHT * (corrections**2).mean()


def prior_penalty(parameters: Tensors, start: Tensors, likeness_of_measured: Tensor) -> Tensor:
    """The negative log-density of a normal prior around the start. `likeness_of_measured` is [GPUs, GPUs, FACTORS]."""
    squares = torch.zeros(())
    for name, sigma in _PRIOR_SIGMAS.items():
        deviation = (parameters[name] - start[name]) / sigma
        squares = squares + (deviation**2).sum()

    for name, sigmas in _FACTOR_SIGMAS.items():
        deviation = parameters[name] / sigmas.by_factor()
        if name == "measured.factors":
            # These are the weights of a kernel regression over GPUs, so their norm is wᵀ K w.
            smoothed = (likeness_of_measured * deviation).sum(1)
            squares = squares + (deviation * smoothed).sum()
        else:
            squares = squares + (deviation * deviation).sum()

    for name in ("factors.all", "factors.groups"):
        tf32, half = (parameters[name][..., FACTORS.index(factor)] for factor in ("tf32", "half"))
        squares = squares + (((tf32 - half) / _TF32_BESIDE_HALF_SIGMA) ** 2).sum()

    log_sigma_change = (parameters["anchor.doubt"] / start["anchor.doubt"]).log()
    squares = squares + (log_sigma_change**2).sum()
    return _PRIOR_WEIGHT * squares / 2
