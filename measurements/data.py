"""Reads the measurements in this folder. README.md says what each file holds."""

import importlib
import statistics
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from kerbitat.capture.live.cuda import usual_launch_us
from kerbitat.record import Profile
from measurements.packing import read_packed

FOLDER = Path(__file__).parent
STEPS = FOLDER / "steps.jsonl"
SWEEPS = FOLDER / "sweeps"
HELD_OUT = "held_out"  # the module of the workloads that no fit sees

# Chosen: a step is host-bound if its kernels fill less than this share of it,
_LEAST_BUSY_SHARE = 0.8
_MOST_RETURN_SHARE = 0.9  # or, where it was not traced, if it takes more than this share to return.
_MOST_RETURN_SHARE_AHEAD = 0.8  # chosen
_MOST_STEADY_SPREAD = 0.1  # chosen: relative, of a campaign's times for one tiny op
_START_MS = 0.25  # for which the GPU waits until its queue has filled: the median in the timelines of dry runs

GAP_US = 1.6  # measured: between the kernels of a GPU-bound step

Row = TypeVar("Row")


class Build(Struct):
    workload: str
    build: str  # MODULE:FUNCTION, in `workloads/`
    arguments: dict[str, Any] = {}
    gpus: int = 0  # of a distributed job
    rank: int = 0  # the one of them that is measured

    @property
    def module(self) -> str:
        return self.build.partition(":")[0]

    def builder(self) -> Callable[[], Callable[[], object]]:
        module, function = self.build.split(":")
        return partial(getattr(importlib.import_module(f"measurements.workloads.{module}"), function), **self.arguments)


class Step(Struct, kw_only=True, omit_defaults=True):
    """One that we have timed, with no profiler attached. Zero stands for what was not measured."""

    campaign: str = ""  # the steps that were recorded together, on one machine
    workload: str
    gpu: str
    torch: str = ""
    step_ms: float
    step_iqr_ms: float
    host_return_ms: float  # until the step returned, before waiting for the GPU
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    launch_us: float = 0.0  # the host's time for one tiny op
    kernels: int = 0  # in the traced step
    kernel_sum_ms: float = 0.0

    @property
    def is_host_bound(self) -> bool:
        if self.kernel_sum_ms:
            return self.kernel_sum_ms < _LEAST_BUSY_SHARE * self.step_ms
        return self.host_return_ms > _MOST_RETURN_SHARE * self.step_ms

    @property
    def sustained_kernel_ms(self) -> float:
        """Its kernels' time in a long run. One traced step is quicker, since the power limit has not yet set in.

        That is known only if the host ran ahead, so that the GPU never waited for it. 0 if it was not traced.
        """
        if not self.kernels or self.host_return_ms > _MOST_RETURN_SHARE_AHEAD * self.step_ms:
            return self.kernel_sum_ms
        idle_ms = _START_MS + GAP_US * self.kernels / 1e3
        return max(self.kernel_sum_ms, self.step_ms - idle_ms)

    @property
    def trace_path(self) -> Path:
        """Not every step has left a trace."""
        return trace_path(self.campaign, self.workload)


class ListedCase(Struct):
    suite: str
    workload: str
    gpu: str
    truth: float  # in milliseconds, or in bytes in a suite of memory
    trace: str = ""  # the campaign whose trace is the input; "": a dry run is
    formula: float = 0.0  # two rivals' answers
    peer: float = 0.0
    torch: str = ""  # the publisher's release of PyTorch, where it is known
    source: str = ""


def read_rows(path: Path, kind: type[Row]) -> list[Row]:
    return msgspec.json.Decoder(kind).decode_lines(path.read_bytes())


@cache
def builds() -> dict[str, Build]:
    return {build.workload: build for build in read_rows(FOLDER / "builds.jsonl", Build)}


def is_held_out(workload: str) -> bool:
    return workload in builds() and builds()[workload].module == HELD_OUT


def every_step() -> list[Step]:
    """With those that are held out, which only a score may see."""
    return read_rows(STEPS, Step)


def steps_to_fit() -> list[Step]:
    return [step for step in every_step() if not is_held_out(step.workload)]


@cache
def _launches_us(campaign: str) -> list[float]:
    return [step.launch_us for step in steps_to_fit() if step.campaign == campaign and step.launch_us]


def launch_us_of(campaign: str) -> float:
    """The speed of its machine's host, as a calibration would find it. 0: not measured."""
    measured = _launches_us(campaign)
    return usual_launch_us(measured) if measured else 0.0


def had_steady_host(campaign: str) -> bool:
    measured = _launches_us(campaign)
    return not measured or statistics.stdev(measured) < _MOST_STEADY_SPREAD * statistics.fmean(measured)


def listed_cases() -> list[ListedCase]:
    return read_rows(FOLDER / "cases.jsonl", ListedCase)


def trace_path(campaign: str, workload: str) -> Path:
    return FOLDER / "traces" / campaign / f"{workload}.json.xz"


def dry_path(workload: str) -> Path:
    return FOLDER / "dry" / f"{workload}.json.xz"


def read_trace(campaign: str, workload: str) -> Profile:
    return read_packed(trace_path(campaign, workload))


def read_dry_run(workload: str) -> Profile:
    return read_packed(dry_path(workload))
