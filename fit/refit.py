"""The stages of a refit, in their order."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fit import cases, cluster, folds, host, pages, ranges, score, serving, training
from fit.folds import Fold
from fit.observations import Observation
from fit.parallel import in_parallel
from fit.parameters import Arrays, starting_point
from fit.recordings import Recording
from fit.sources import dry_steps, fewer_sms, operators, recorded, timm
from kerbitat.simulate import constants
from measurements.data import steps_to_fit

Models = dict[Fold, Arrays]

_CHECK_TITLES = {
    "timm infer": "timm inference, four GPUs",
    "timm compiled": "the same under `torch.compile`",
    "timm train": "timm mixed-precision training, RTX 3090",
    "fewer SMs": "Single ops on 32 of an H200's 132 SMs, from their time on all",
    "deepbench convolution": "DeepBench's single convolutions, all three passes, V100 and T4",
}


class Measurements(NamedTuple):
    observations: list[Observation]
    recordings: list[Recording]


def refit(data: Path) -> None:
    measurements = read_measurements(data)
    models = _fit_models(measurements)
    _save(models)
    pages.write_table("checks", _checks_table(measurements.observations, models))
    del measurements

    # From here on, each stage reads the files of those before it, and so prices in a new process.
    in_parallel("Fitted the host", [host.main])
    constants.fitted.cache_clear()

    # The ranges come from the errors on left-out cases, and every model gets the same ones.
    known = cases.read(steps_to_fit())
    validations = [cases.left_out(known, folds.BY_FAMILY), cases.left_out(known, folds.BY_GPU)]
    fitted_ranges = {"ranges.variances": ranges.variances(validations)}
    _save({fold: parameters | fitted_ranges for fold, parameters in models.items()})

    in_parallel("Fitted clusters", [partial(cluster.main, data)])
    in_parallel("Fitted serving", [partial(serving.main, data)])
    score.publish()


def fit_without(gpu_pattern: str, data: Path, path: Path) -> None:
    """Fits only an op model, which lacks the GPUs whose names match. It changes nothing that is shipped."""
    fold = Fold("without", folds.GPU_FOLD_STEPS, gpus=gpu_pattern)
    folds.save(path, folds.fitted(fold, *read_measurements(data)))


def read_measurements(data: Path) -> Measurements:
    traces = recorded.read_traces()
    own = recorded.observations(traces) + dry_steps.observations() + fewer_sms.observations()
    return Measurements(
        observations=own + operators.observations(data) + timm.observations(data),
        recordings=[*traces.values(), *recorded.read_sweeps()],
    )


def _fit_models(measurements: Measurements) -> Models:
    every_fold = [folds.SHIPPED, *folds.BY_FAMILY, *folds.BY_GPU]
    fitted = in_parallel("Fitted", [partial(folds.fitted, fold, *measurements) for fold in every_fold])
    return dict(zip(every_fold, fitted, strict=True)) | {folds.UNFITTED: starting_point(measurements.observations)}


def _save(models: Models) -> None:
    for fold, parameters in models.items():
        folds.save(fold.path, parameters)


def _checks_table(observations: list[Observation], models: Models) -> str:
    """Each observation is predicted by the model that lacks its family."""
    log_errors: dict[str, list[float]] = {dataset: [] for dataset in _CHECK_TITLES}
    for fold in folds.BY_FAMILY:
        left_out = [one for one in observations if one.dataset in _CHECK_TITLES and fold.hides(one)]
        for observation, log_error in zip(left_out, training.errors_of(left_out, models[fold]), strict=True):
            log_errors[observation.dataset].append(log_error)
    return pages.log_errors_table({title: np.array(log_errors[dataset]) for dataset, title in _CHECK_TITLES.items()})
