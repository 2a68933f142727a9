"""Ties the roofline to an op's measured time, so that another GPU's time is that measurement rescaled.

The residual, log(measured / modelled time), is shared out among the four terms as in a Kalman update:

    log factor of term i = residual × wᵢ σᵢ² / (Σⱼ wⱼ² σⱼ² + σ_noise²)

wᵢ is the term's share of the op's time, and σᵢ how far that term is usually off, which is fitted for each network.
A slow kernel is thus mostly put down to its SMs, and not to DRAM traffic that its shapes don't call for.
"""

from typing import Any, NamedTuple

from kerbitat.cost.model.roofline import OpRooflines, Terms
from kerbitat.cost.model.smooth import Array, soft_clip

REST = len(Terms._fields)  # In the parameters "anchor.*", the column after those of the four terms.
_ROUNDS = 2  # chosen: the weights move with the factors, and are worked out again once
_LARGEST_LOG_FACTOR = 3.0  # chosen


class Anchor(NamedTuple):
    """The factors that make the roofline give each op's measured time."""

    log_term_factors: list[Array]
    log_rest_factor: Array  # on the whole op: what the terms have not taken up


def anchor_to(source: OpRooflines, log_measured_us: Array, sigmas: Array, xp: Any) -> Anchor:
    """`sigmas` is [ops, 5], for the four terms and for noise."""
    log_factors = [0.0 * log_measured_us] * REST
    for _ in range(_ROUNDS):
        times_us = source.times_us(xp, log_factors)
        total_us = sum(times_us)
        weights = [time_us / total_us for time_us in times_us]
        taken_up = sum(weight * log_factor for weight, log_factor in zip(weights, log_factors, strict=True))
        residual = log_measured_us - xp.log(total_us) + taken_up

        variances = [(weight * sigmas[:, term]) ** 2 for term, weight in enumerate(weights)]
        variance = sum(variances) + sigmas[:, REST] ** 2
        gains = [weight * sigmas[:, term] ** 2 / variance for term, weight in enumerate(weights)]
        log_factors = [soft_clip(residual * gain, _LARGEST_LOG_FACTOR, xp) for gain in gains]
    log_modelled_us = xp.log(sum(source.times_us(xp, log_factors)))
    return Anchor(log_factors, log_measured_us - log_modelled_us)


def anchored_times_us(target: OpRooflines, anchor: Anchor, carried: Array, xp: Any) -> Terms:
    """Each op's times on the target.

    `carried` is [ops, 5]: how much of each factor holds there. That is all of it within an architecture, and less
    where the library picks other kernels.
    """
    log_factors = [log_factor * carried[:, term] for term, log_factor in enumerate(anchor.log_term_factors)]
    rest_factor = xp.exp(anchor.log_rest_factor * carried[:, REST])
    return Terms(*(time_us * rest_factor for time_us in target.times_us(xp, log_factors)))
