"""Refit everything that kerbitat ships, and cross-validate it: python -m fit DATA"""

import argparse
import gc
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

for _name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_name] = "1"  # before numpy starts its threads: sums then have one order, and forking is safe

from fit import accuracy, cases, cluster, folds, host, ranges, training  # noqa: E402
from fit.observations import Observation  # noqa: E402
from fit.parameters import starting_point  # noqa: E402
from fit.recordings import Recording  # noqa: E402
from fit.sources import operators, recorded, timm  # noqa: E402
from kerbitat.cost.model.fitted import SHIPPED  # noqa: E402
from kerbitat.files import write_atomically  # noqa: E402

_STARTED = time.monotonic()
_jobs: list[Callable[[], Any]] = []


def _run_job(index: int) -> Any:
    return _jobs[index]()


def _in_parallel(title: str, jobs: Sequence[Callable[[], Any]]) -> list[Any]:
    """Each job gets a new fork, which shares the data that is loaded and reads the shipped constants afresh."""
    _jobs[:] = jobs
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        results = pool.map(_run_job, range(len(jobs)), chunksize=1)
    print(f"{title}: {time.monotonic() - _STARTED:.0f} s", flush=True)
    return results


def _read(data: Path) -> tuple[list[Observation], list[Recording]]:
    traces = recorded.read_traces(data)
    observations = recorded.observations(data, traces) + operators.observations(data) + timm.observations(data)
    return observations, [*traces.values(), *recorded.read_sweeps()]


def _answers(known: list[cases.Case], chosen: list[folds.Fold], folder: Path) -> list[cases.Answer]:
    def job(fold: folds.Fold) -> Callable[[], list[cases.Answer]]:
        return lambda: list(cases.answers(known, lambda c: fold.lacks(c.family, c.gpu), folder / f"{fold.name}.npz"))

    return [answer for answers in _in_parallel("Predicted", [job(fold) for fold in chosen]) for answer in answers]


def refit(data: Path, folder: Path) -> None:
    observations, recordings = _read(data)
    every = [folds.SHIPPED, *folds.BY_FAMILY, *folds.BY_GPU]

    def fit(fold: folds.Fold) -> training.Arrays:
        parameters = folds.fitted(fold, observations, recordings)
        if fold is folds.SHIPPED:  # the host's fit needs this model, and need not wait for the others
            folds.save(folder / "shipped.npz", parameters)
            os.environ["KERBITAT_MODEL"] = str(folder / "shipped.npz")
            host.main(data)
        return parameters

    models = dict(zip(every, _in_parallel("Fitted", [partial(fit, fold) for fold in every]), strict=True))
    unfitted = folds.Fold("unfitted", 0, gpus=".")
    models[unfitted] = starting_point(observations)

    def save(changes: training.Arrays) -> None:
        for fold, parameters in models.items():
            folds.save(folder / f"{fold.name}.npz", parameters | changes)

    save({})
    known, ways = cases.read(data), (folds.BY_FAMILY, folds.BY_GPU)
    save({"ranges.variances": ranges.variances(known, [_answers(known, way, folder) for way in ways])})
    write_atomically(SHIPPED, (folder / "shipped.npz").read_bytes())
    rows = [[(known[a.case], a) for a in _answers(known, way, folder)] for way in (*ways, [unfitted])]
    hidden = {fold: list(filter(fold.hides, observations)) for fold in folds.BY_FAMILY}
    errors = [pair for f, own in hidden.items() for pair in zip(own, training.errors_of(own, models[f]), strict=True)]
    print(accuracy.publish(rows[0], rows[1], rows[2], errors))
    _in_parallel("Fitted clusters", [lambda: cluster.main(data)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m fit", description="Refit and cross-validate kerbitat's models.")
    parser.add_argument("data", type=Path, help="the folder of measurements")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the folds' models, for KERBITAT_MODEL")
    parser.add_argument(
        "--without", metavar="GPU", help="only fit a model that lacks this GPU, as without.npz in --keep"
    )
    options = parser.parse_args()
    gc.disable()  # millions of small objects, none in a cycle, would be searched again and again
    if options.without and not options.keep:
        parser.error("--without needs --keep")
    with tempfile.TemporaryDirectory() as scratch:
        (kept := options.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        if options.without:
            folds.save(
                kept / "without.npz",
                folds.fitted(folds.Fold("without", 1200, gpus=options.without), *_read(options.data)),
            )
        else:
            refit(options.data.resolve(), kept)
