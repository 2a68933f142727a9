"""The datasets, and how much say each has in the fit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fit.observations import Observation

# The harness of whatever was timed in a PyTorch step. That is what kerbitat predicts, so it gets no correction.
PYTORCH_STEP = ""

# The weights are chosen. Each is the sum over a dataset, however many observations that has.
STEP_WEIGHTS = {
    "traces": 3.5,
    "op pairs": 1.5,
    "fewer SMs": 1.0,
    "hopper": 0.6,
    "hopper from shapes": 0.3,
    "modern": 0.3,
    "modern from shapes": 0.1,
    "dry runs": 1.4,
    "published": 1.2,
    "timm infer": 4.0,
    "timm train": 1.0,
    "timm compiled": 0.5,
    "timm": 0.5,
    "timm from shapes": 0.1,
    "fp32-llm": 0.25,
    "fp32-llm from shapes": 0.05,
    "operators": 1.5,
    "operators from shapes": 0.3,
    "kernels": 3.0,
    "kernel pairs": 1.0,
    "kept answers": 8.0,
}
# Each of these was timed by a harness of its own.
BENCHMARK_WEIGHTS = {
    "published on older software": 0.8,
    "sweep": 3.0,
    "neusight": 2.5,
    "aiconfigurator": 1.0,
    "aiconfigurator attention": 0.3,
    "pipeweave": 0.1,
    "vidur": 0.3,
    "llmservingsim": 0.5,
    "cudnn-frontend": 0.1,
    "deepbench": 0.3,
    "deepbench convolution": 0.3,
}
# Whole steps on kernels that have since been rewritten. They tell how GPUs differ, but not what an op takes today.
ON_OLD_KERNELS = {"published on older software", "timm train"}
_WEIGHTS = STEP_WEIGHTS | BENCHMARK_WEIGHTS


def harness_of(dataset: str) -> str:
    return PYTORCH_STEP if dataset in STEP_WEIGHTS else dataset


def weighted(observations: Sequence[Observation]) -> list[Observation]:
    """Copies, scaled so that the weights within each dataset add up to the dataset's."""
    totals: dict[str, float] = defaultdict(float)
    for observation in observations:
        totals[observation.dataset] += observation.weight
    return [replace(one, weight=one.weight * _WEIGHTS[one.dataset] / totals[one.dataset]) for one in observations]
