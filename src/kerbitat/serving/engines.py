"""What sets the engines apart, but for the fitted constants: their defaults, and the age of each release."""

import re
from typing import Literal, NamedTuple

import numpy as np

from kerbitat.gpus import Gpu

EngineName = Literal["vllm", "sglang", "trtllm"]

_LARGE_GPU_BYTES = 70 * 2**30  # from which vLLM and SGLang take larger batches
_TODAY = 2026.4  # the date of the newest releases that were measured


class Limits(NamedTuple):
    batched_tokens: int  # in a step
    batch: int  # requests at work
    graphed_batch: int  # the largest that is replayed from a CUDA graph


class Engine(NamedTuple):
    title: str
    small_gpu: Limits
    large_gpu: Limits
    memory_share: float
    is_share_of_free: bool  # of what the weights leave; otherwise the weights are part of it
    mixes: bool  # Requests go on decoding in a step that prefills others.
    fills_budget: bool  # A prompt is cut to fill a step, and not only if it is longer than a whole one.
    reserved_output_share: float  # of the tokens that a request may yet make, for which room is kept when it starts
    release_dates: dict[tuple[int, int, int], float]  # a few, in rising order

    def limits(self, gpu: Gpu) -> Limits:
        return self.large_gpu if gpu.memory_bytes >= _LARGE_GPU_BYTES else self.small_gpu

    def age_years(self, version: str) -> float:
        """0 for text with no number in it, such as "latest"."""
        found = re.search(r"(\d{1,3})\.(\d{1,3})(?:\.(\d{1,3}))?", version)
        if not found:
            return 0.0
        known = [_ordinal(*release) for release in self.release_dates]
        date = np.interp(_ordinal(*(int(part or 0) for part in found.groups())), known, [*self.release_dates.values()])
        return max(0.0, _TODAY - float(date))


def _ordinal(major: int, minor: int, patch: int) -> float:
    return 100 * major + minor + patch / 100


ENGINES: dict[str, Engine] = {
    "vllm": Engine(
        title="vLLM",
        small_gpu=Limits(batched_tokens=2048, batch=256, graphed_batch=512),
        large_gpu=Limits(batched_tokens=8192, batch=1024, graphed_batch=512),
        memory_share=0.9,
        is_share_of_free=False,
        mixes=True,
        fills_budget=True,
        reserved_output_share=0.0,
        release_dates={(0, 6, 0): 2024.7, (0, 8, 0): 2025.2, (0, 11, 0): 2025.75, (0, 20, 0): 2026.4},
    ),
    "sglang": Engine(
        title="SGLang",
        small_gpu=Limits(batched_tokens=4096, batch=2048, graphed_batch=32),
        large_gpu=Limits(batched_tokens=8192, batch=4096, graphed_batch=512),
        memory_share=0.9,
        is_share_of_free=False,
        mixes=False,
        fills_budget=True,
        reserved_output_share=0.7,
        release_dates={(0, 4, 0): 2024.9, (0, 4, 10): 2025.55, (0, 5, 0): 2025.6, (0, 5, 12): 2026.4},
    ),
    "trtllm": Engine(
        title="TensorRT-LLM",
        small_gpu=Limits(batched_tokens=8192, batch=2048, graphed_batch=2048),
        large_gpu=Limits(batched_tokens=8192, batch=2048, graphed_batch=2048),
        memory_share=0.9,
        is_share_of_free=True,
        mixes=True,
        fills_budget=False,
        reserved_output_share=1.0,
        release_dates={
            (0, 20, 0): 2025.45,
            (1, 0, 0): 2025.55,
            (1, 1, 0): 2025.7,
            (1, 2, 0): 2025.9,
            (1, 3, 0): 2026.4,
        },
    ),
}
