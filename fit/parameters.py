"""The model's parameters before fitting: plain physics, with every network's correction at zero."""

from math import log

import numpy as np

from kerbitat.cost.model.groups import GROUPS, KERNEL_GROUPS
from kerbitat.cost.model.hardware import FACTORS
from kerbitat.cost.model.network import CORRECTIONS, NETWORKS, SHIFTED, SUMMARY_SIZE
from kerbitat.cost.model.smooth import Array
from kerbitat.cost.uncertainty import Causes

WIDTHS = {
    "gemm": 64,
    "convolution": 96,
    "attention": 32,
    "rnn": 16,
    "layout": 48,
    "pointwise": 48,
    "rows": 64,
    "kernel": 64,
}
# The least share of its FLOPs and of its bytes that a part can take.
FLOORS = {"convolution": (0.3, 0.8), "layout": (0.0, 0.0), "kernel": (0.0, 0.0), "rnn": (0.9, 0.0)}
USUAL_FLOORS = (0.9, 0.8)
START = {"dram": 1 / 0.9, "vector_power": 1 / 0.3, "tensor_power": 1 / 0.95, "sm_power": 1.0}


def network_parameters(network: str, inputs: list[str], features: Array, rng: np.random.Generator) -> dict[str, Array]:
    """Sizes are standardised; tags stay 0 or 1, so that a rare one does not become a large input."""
    width, outputs = WIDTHS[network], CORRECTIONS + SUMMARY_SIZE
    is_flag = (features.min(0) >= 0) & (features.max(0) <= 1)
    last = rng.normal(0, width**-0.5, (width, outputs))
    last[:, :CORRECTIONS] = 0
    arrays = {
        "inputs": np.array(inputs, dtype=str),
        "low": features.min(0),
        "high": features.max(0),
        "mean": features.mean(0),
        "scale": np.where(is_flag, 0.7, np.maximum(features.std(0), 0.7)),
        "w1": rng.normal(0, 0.2, (len(inputs), width)) * np.sqrt(np.minimum(1, 20 * (features != 0).mean(0)))[:, None],
        "b1": np.zeros(width),
        "w2": rng.normal(0, width**-0.5, (width, width)),
        "b2": np.zeros(width),
        "w3": last,
        "b3": np.zeros(outputs),
    }
    return {f"{network}.{name}": array for name, array in arrays.items()}


def shared_parameters() -> dict[str, Array]:
    return {
        "shifts": np.zeros((len(KERNEL_GROUPS), len(NETWORKS), 1 + SUMMARY_SIZE, SHIFTED)),
        "limits": np.array([(*FLOORS.get(network, USUAL_FLOORS), log(2.0)) for network in NETWORKS]),
        "factors.all": np.array([log(START.get(name, 1.0)) for name in FACTORS]),
        "factors.groups": np.zeros((len(GROUPS), len(FACTORS))),
        "power.exponent": np.zeros(3),
        "power.process": np.array([1.0, 0.5, 0.5]),
        "l2.usable": np.array(log(0.7)),
        "anchor.doubt": np.tile([0.15, 0.6, 0.08, 0.4, 0.05], (len(NETWORKS), 1)),
        "anchor.carried": np.full((len(NETWORKS), 5), 0.8),
        "ranges.variances": np.zeros(len(Causes._fields)),
    }
