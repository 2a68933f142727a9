"""The stages of a refit, in their order. `folder` gets the model of each fold."""

import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fit import accuracy, cases, cluster, folds, host, ranges, training
from fit.cases import Answer, Case
from fit.folds import Fold
from fit.observations import Observation
from fit.parallel import in_parallel
from fit.parameters import Arrays, starting_point
from fit.recordings import Recording
from fit.sources import operators, recorded, timm
from kerbitat.cost.model.fitted import SHIPPED
from kerbitat.files import write_atomically

Models = dict[Fold, Arrays]


class Measurements(NamedTuple):
    observations: list[Observation]
    recordings: list[Recording]


def refit(data: Path, folder: Path) -> None:
    measurements = _read_measurements(data)
    models = _fit_models_and_host(measurements, data, folder)
    _save(models, folder)

    # The ranges come from the errors on left-out cases, and every model gets the same ones.
    known = cases.read(data)
    validations = [_answers(known, folds.BY_FAMILY, folder), _answers(known, folds.BY_GPU, folder)]
    fitted_ranges = {"ranges.variances": ranges.variances(known, validations)}
    _save({fold: parameters | fitted_ranges for fold, parameters in models.items()}, folder)
    write_atomically(SHIPPED, _model_path(folds.SHIPPED, folder).read_bytes())

    # The cases are predicted again, now with their ranges.
    tables = accuracy.publish(
        by_family=_results(known, folds.BY_FAMILY, folder),
        by_gpu=_results(known, folds.BY_GPU, folder),
        unfitted=_results(known, [folds.UNFITTED], folder),
        log_errors_by_dataset=_left_out_errors(measurements.observations, models),
    )
    print(tables)
    in_parallel("Fitted clusters", [partial(cluster.main, data)])


def fit_without(gpu_pattern: str, data: Path, folder: Path) -> None:
    """Fits only an op model, which lacks the GPUs whose names match. It changes nothing that is shipped."""
    fold = Fold("without", folds.GPU_FOLD_STEPS, gpus=gpu_pattern)
    measurements = _read_measurements(data)
    parameters = folds.fitted(fold, measurements.observations, measurements.recordings)
    folds.save(_model_path(fold, folder), parameters)


def _read_measurements(data: Path) -> Measurements:
    traces = recorded.read_traces(data)
    return Measurements(
        observations=recorded.observations(data, traces) + operators.observations(data) + timm.observations(data),
        recordings=[*traces.values(), *recorded.read_sweeps()],
    )


def _fit_models_and_host(measurements: Measurements, data: Path, folder: Path) -> Models:
    def fit(fold: Fold) -> Arrays:
        parameters = folds.fitted(fold, measurements.observations, measurements.recordings)
        if fold is folds.SHIPPED:  # the host's fit needs this model, and need not wait for the others
            path = _model_path(fold, folder)
            folds.save(path, parameters)
            os.environ["KERBITAT_MODEL"] = str(path)
            host.main(data)
        return parameters

    every_fold = [folds.SHIPPED, *folds.BY_FAMILY, *folds.BY_GPU]
    fitted = in_parallel("Fitted", [partial(fit, fold) for fold in every_fold])
    models = dict(zip(every_fold, fitted, strict=True))
    models[folds.UNFITTED] = starting_point(measurements.observations)
    return models


def _model_path(fold: Fold, folder: Path) -> Path:
    return folder / f"{fold.name}.npz"


def _save(models: Models, folder: Path) -> None:
    for fold, parameters in models.items():
        folds.save(_model_path(fold, folder), parameters)


def _answers(known: list[Case], chosen_folds: list[Fold], folder: Path) -> list[Answer]:
    """Each fold's saved model predicts the cases that were left out of it."""

    def predict(fold: Fold) -> list[Answer]:
        return list(cases.answers(known, lambda case: fold.lacks(case.family, case.gpu), _model_path(fold, folder)))

    answers_by_fold = in_parallel("Predicted", [partial(predict, fold) for fold in chosen_folds])
    return [answer for answers in answers_by_fold for answer in answers]


def _results(known: list[Case], chosen_folds: list[Fold], folder: Path) -> list[accuracy.Result]:
    return [accuracy.Result(known[answer.case], answer) for answer in _answers(known, chosen_folds, folder)]


def _left_out_errors(observations: list[Observation], models: Models) -> dict[str, list[float]]:
    """By dataset, the log error of each observation under the model that lacks its family."""
    errors_by_dataset: dict[str, list[float]] = {}
    for fold in folds.BY_FAMILY:
        left_out = [observation for observation in observations if fold.hides(observation)]
        log_errors = training.errors_of(left_out, models[fold])
        for observation, log_error in zip(left_out, log_errors, strict=True):
            errors_by_dataset.setdefault(observation.dataset, []).append(log_error)
    return errors_by_dataset
