"""The constants that `python -m fit.cluster` fits to published training runs.

matmul, fp8_matmul, grouped_matmul, fp8_grouped_matmul, attention, flash_attention, streaming, accumulation
                the time of that kind of kernel in a long run, over its time alone
throttling      the first five are also multiplied by the GPU's TFLOP/s for each watt, raised to this power
blackwell       and by this on a B200 or its relatives
rack            and by this in a liquid-cooled rack
gap_us          that the GPU idles between two kernels
collective      the time of an exposed collective in a run, over its time alone
barrier_us      that one inside a layer waits for its slowest GPU, for each doubling of its group
all-to-all, deepep, hybridep
                the time of that dispatcher's traffic, over that of other collectives
hidden_share    the share of a hidden collective's time that the kernels beside it lose
launch_us       that the host takes for a kernel
call_us         that it takes for a collective
expert_us       for each further expert that a kernel works on
routing_us      for each pass through a mixture of experts
overlap_us      and again, to schedule that beside another micro-batch
sync_us         that the GPU idles in each such pass, while the host learns what each expert gets
sharpness       how closely a pass follows the slower of the host and the GPU
gpu_spread      the standard deviation of the GPUs' speeds, over their mean
sigma           the log-scale spread of the error, beyond what links and the host explain
experts_sigma   the same, for a mixture of experts
imbalance       the `training.imbalance` of runs whose routing was not forced to be even
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from kerbitat.cost.costs import Floats

CONSTANTS_FILE = Path(__file__).with_suffix(".json")

Constants = Mapping[str, float]


@cache
def fitted() -> Constants:
    constants: Constants = json.loads(CONSTANTS_FILE.read_text(encoding="utf-8"))
    return constants


def straggler_share(gpus: ArrayLike, constants: Constants) -> Floats:
    """How much longer the slowest of them takes than the usual one. The largest of n normal draws is near √(2 ln n)."""
    return np.asarray(constants["gpu_spread"] * np.sqrt(2 * np.log(gpus)))
