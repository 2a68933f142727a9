"""Runs the fit's long jobs on all cores."""

import multiprocessing
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Result = TypeVar("Result")

_STARTED = time.monotonic()
_jobs: list[Callable[[], Any]] = []  # A fork inherits these, so that they and their data need no pickling.


def in_parallel(title: str, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Each job gets a new fork, which shares the data that is loaded and reads the shipped constants afresh."""
    _jobs[:] = jobs
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        results = pool.map(_run_job, range(len(jobs)), chunksize=1)
    print(f"{title}: {time.monotonic() - _STARTED:.0f} s", flush=True)
    return results


def _run_job(index: int) -> Any:
    return _jobs[index]()
