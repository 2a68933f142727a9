"""A guess for a profile that holds a step's time and nothing of its work."""

from dataclasses import replace

import numpy as np

from kerbitat.cost.costs import FALLBACK, costs_of_times
from kerbitat.gpus import Gpu
from kerbitat.notices import NoticeKind, Weight
from kerbitat.record import Kernel, Profile
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.from_trace.baseline import source_gpu
from kerbitat.simulate.graph import Node, WorkGraph
from kerbitat.simulate.pricing.priced import PricedStep
from kerbitat.simulate.pricing.schedule import schedule_of

_MEMORY_SHARE = 0.5  # chosen: the step is taken to follow bandwidth and arithmetic alike
# Chosen, and wide enough to hold no change at all, which is the truth if the host is what limits the step.
_LEAST_SIGMA = 0.35
_SIGMA_PER_LOG_RATIO = 0.65

_ONLY_A_TIMING = NoticeKind(
    "only_a_timing",
    Weight.MAJOR,
    "The profile holds a timing but no kernels, so this is only a guess: that time scaled by the GPUs' peak arithmetic "
    "and bandwidth. Allow profiling and record it again, or use a dry run.",
)


def price_timing(profile: Profile, graph: WorkGraph, gpus: list[Gpu]) -> PricedStep:
    assert profile.step_ms
    step_us = (profile.step_ms - profile.loader_wait_ms) * 1e3
    source = source_gpu(profile)
    bandwidth_ratio = np.array([source.bandwidth_gb_s / gpu.bandwidth_gb_s for gpu in gpus])
    arithmetic_ratio = np.array([source.fp32_tflops / gpu.fp32_tflops for gpu in gpus])
    ratio = bandwidth_ratio**_MEMORY_SHARE * arithmetic_ratio ** (1 - _MEMORY_SHARE)
    costs = costs_of_times(step_us * ratio[:, None], "other", FALLBACK, _MEMORY_SHARE)

    whole_step = Node(id=0, kernel=Kernel("unrecorded kernels", 0.0, step_us), host_us=0.0, gap_us=0.0)
    graph = replace(graph, nodes=[whole_step]).warned(_ONLY_A_TIMING())
    is_source = [gpu.name == source.name for gpu in gpus]
    guess_sigma = np.hypot(_LEAST_SIGMA, _SIGMA_PER_LOG_RATIO * np.log(ratio))
    return PricedStep(
        graph=graph,
        gpus=gpus,
        schedule=schedule_of(graph, costs, launches=np.ones(1), reference_us=np.zeros(1)),
        costs=costs,
        device_sigma=np.where(is_source, fitted().traced_sigma, guess_sigma),
        host_sigma=np.zeros(len(gpus)),
        source=source,
        source_us=step_us,
        recorded_us=np.array([step_us]),
    )
