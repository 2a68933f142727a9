"""Whole steps that are known by their dry runs: ours, and those that others have published."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from fit.families import family_of
from fit.observations import CountedStep, Observation, counted_step, runs_of
from kerbitat.gpus import find
from kerbitat.ops import Target
from kerbitat.record import Settings
from kerbitat.simulate.host import LAUNCH_REFERENCE
from kerbitat.simulate.what_if.passes import graph_as_run
from measurements import data

# PyTorch 1.13 to 2.0 takes up to a fifth longer than today's on one GPU. As a harness of its own, that is thrown away.
_DATASET_OF_SUITE = {"dry-published": "published", "dry-published-older": "published on older software"}
_NEWER_WORKLOADS = ("modern", "assorted", "tuning")  # The older ones are observed as the ops of their traces.


def observations() -> list[Observation]:
    found: list[Observation] = []
    for case in data.listed_cases():
        if case.suite in _DATASET_OF_SUITE:
            for one in _observed(_DATASET_OF_SUITE[case.suite], case.workload, case.gpu, step_ms=case.truth):
                found.append(replace(one, recipe=f"{one.dataset}: {one.family} in {_main_precision(one)}"))
    traced = {step.workload for step in data.steps_to_fit() if step.trace_path.exists()}
    for step in data.steps_to_fit():
        build = data.builds().get(step.workload)
        if build and build.module in _NEWER_WORKLOADS and not step.is_host_bound and _is_exact(step.workload):
            # Where each op was timed, a rare one must not take up what the dry run has got wrong.
            recipe = step.workload if step.workload in traced else ""
            for one in _observed("dry runs", step.workload, step.gpu, step.step_ms, step.sustained_kernel_ms):
                found.append(replace(one, recipe=recipe))
    return found


def _main_precision(observation: Observation) -> str:
    """A publisher's code for one precision is not that for another, and old software was not equally slow in each."""
    parts = (part for run in observation.runs for part in run.parts)
    return max(parts, key=lambda part: part.flops).precision.name


def _is_exact(workload: str) -> bool:
    """A dry run that has guessed the sizes of tensors did not run the ops that were timed."""
    return all(
        notice.code not in ("guessed_size", "guessed_outliers") for notice in data.read_dry_run(workload).notices
    )


@cache
def _counted(workload: str) -> tuple[CountedStep | None, Settings]:
    profile = data.read_dry_run(workload)
    calls = Counter(node.call for node in graph_as_run(profile).nodes if node.call)
    return counted_step(list(calls.items()), Target(find(LAUNCH_REFERENCE), profile.settings)), profile.settings


def _observed(
    dataset: str, workload: str, gpu_name: str, step_ms: float, kernel_sum_ms: float = 0.0
) -> Iterator[Observation]:
    """Where the kernels' own time is known, the gaps between them need no estimate."""
    step, settings = _counted(workload)
    if step is None or (not kernel_sum_ms and 1e3 * step_ms < step.least_gpu_bound_us):
        return
    gpu = find(gpu_name)
    yield Observation(
        dataset=dataset,
        gpu=gpu,
        runs=runs_of(step.calls, gpu, settings),
        time_us=1e3 * (kernel_sum_ms or step_ms),
        name=workload,
        family=family_of(workload),
        fixed_us=0.0 if kernel_sum_ms else data.GAP_US * step.launches,
    )
