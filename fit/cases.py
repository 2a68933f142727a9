"""Whole steps with known times, predicted through the public API with the model of one fold."""

import importlib
import json
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

import kerbitat
from fit.families import family_of
from fit.sources.recorded import read_cases
from kerbitat.cost import price_kernels
from kerbitat.cost.costs import Floats
from kerbitat.cost.uncertainty import causes
from kerbitat.gpus import Gpu, find
from kerbitat.record import Profile
from kerbitat.simulate.pricing.calls import cost_of_calls
from kerbitat.simulate.what_if.passes import graph_as_run

TRACED = ("hopper", "fp32-llm", "timm", "operators")
DRY = ("dry-hopper", "dry-fp32-llm", "dry-timm")


class Case(NamedTuple):
    suite: str
    source: str  # "trace", "trace without shapes" or "dry run"
    name: str
    family: str
    profile: Profile
    gpu: Gpu
    truth_ms: float
    rivals: dict[str, float]


class Answer(NamedTuple):
    case: int
    step_ms: float
    low_ms: float
    high_ms: float
    host_bound: bool
    causes: Floats


def _dry_run(data: Path, build: str, arguments: str) -> Profile:
    """The data folder's workloads are Python modules, and set PyTorch's switches: each needs a process of its own."""
    sys.path.insert(0, str(data / "truth"))
    module, name = build.split(":")
    return kerbitat.dry_run(partial(getattr(importlib.import_module(module), name), **json.loads(arguments)))


def _without_shapes(profile: Profile) -> Profile:
    """As a CUDA graph, or a profiler's default settings, would have left it."""
    return structs.replace(profile, calls=[structs.replace(call, tensors=(), values=()) for call in profile.calls])


def read(data: Path) -> list[Case]:
    for library in ("torchvision", "timm", "transformers.modeling_utils"):
        importlib.import_module(library)  # once, rather than in each process
    listed = [case for case in read_cases(data) if case["suite"] in TRACED + DRY]

    def key(case: dict[str, Any]) -> Any:
        return case.get("trace") or (data, case["build"], json.dumps(case.get("arguments", {})))

    builds = list(dict.fromkeys(key(case) for case in listed if "build" in case))
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        profiles: dict[Any, Profile] = dict(zip(builds, pool.starmap(_dry_run, builds, chunksize=1), strict=True))
    traces = dict.fromkeys(case["trace"] for case in listed if "trace" in case)
    profiles |= {trace: kerbitat.load(data / "truth" / trace) for trace in traces}
    bare, found = {trace: _without_shapes(profiles[trace]) for trace in traces}, []
    for case in listed:
        rivals = {name: case[name] for name in ("formula", "peer") if name in case}
        rest = find(case["gpu"]), case["truth"], rivals
        named, suite = (case["case"], family_of(case["case"])), case["suite"].removeprefix("dry-")
        found.append(Case(suite, "trace" if "trace" in case else "dry run", *named, profiles[key(case)], *rest))
        if "trace" in case:
            found.append(Case(suite, "trace without shapes", *named, bare[case["trace"]], *rest))
    return found


def answers(cases: list[Case], chosen: Callable[[Case], bool], model: Path) -> Iterator[Answer]:
    os.environ["KERBITAT_MODEL"] = str(model)
    by_profile: dict[int, list[int]] = {}
    for index, case in enumerate(cases):
        if chosen(case):
            by_profile.setdefault(id(case.profile), []).append(index)
    for indices in by_profile.values():
        profile, gpus = cases[indices[0]].profile, [cases[index].gpu for index in indices]
        source = find(profile.gpu) if profile.gpu else None
        if source:
            costs = price_kernels(profile, range(len(profile.kernels)), source, gpus)
        else:
            costs = cost_of_calls(graph_as_run(profile).nodes, gpus, profile.settings)
        predictions = {p.gpu: p for p in kerbitat.predict_all(profile, [gpu.name for gpu in gpus])}
        for row, (index, gpu) in enumerate(zip(indices, gpus, strict=True)):
            p = predictions[gpu.name]
            yield Answer(
                index, p.step_ms, p.low_ms, p.high_ms, p.bound == "host", np.array(causes(source, gpu, costs, row))
            )
    del os.environ["KERBITAT_MODEL"]
