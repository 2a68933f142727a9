"""Gathers the predictions and the choice that `kerbitat predict` reports."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from kerbitat.errors import InputError
from kerbitat.gpus import Gpu, Price
from kerbitat.prediction import Prediction, choose, predict_all
from kerbitat.record import Profile
from kerbitat.report.forecast import DEFAULT_STEPS, Forecast, merged_warnings

_WHAT_IF = {
    "parallel": "by {}",
    "precision": "in {}",
    "cuda_graphs": "as a CUDA graph",
    "host_speed": "with a host {:g}× as fast",
}


def job_of(**given: float | None) -> dict[str, Any]:
    """The keywords for `choose`."""
    job = {name: value for name, value in given.items() if value is not None}
    sizes = [f"--{name}" for name in job if name != "deadline_hours"]
    if len(sizes) > 1:
        raise InputError(f"{' and '.join(sizes)} each give the size of the job. Keep one.")
    if job and not sizes:
        raise InputError("A deadline needs the size of the job. Add --steps, --samples or --tokens.")
    return job or {"steps": DEFAULT_STEPS}


def forecast(
    profile: Profile,
    decode_profile: Profile | None,
    targets: list[Gpu] | None,
    options: Mapping[str, Any],
    job: Mapping[str, Any],
    prices: Mapping[str, Price],
    max_batch: bool,
) -> Forecast:
    predictions = repeated = predict_all(profile, targets, **options)
    decode = None
    if decode_profile:
        if "samples" in job:
            raise InputError("A job of generation is counted in new tokens. Give its size with --tokens.")
        decode = predict_all(decode_profile, [p.gpu for p in predictions], **options)
        repeated = [structs.replace(d, fits=d.fits and p.fits) for p, d in zip(predictions, decode, strict=True)]
    everything = [*predictions, *(decode or ())]
    choice = choose(repeated, prices=prices, **job)
    name = profile.name.replace(" prefill,", " generation,") if decode else profile.name
    size = {unit: amount for unit, amount in job.items() if unit != "deadline_hours"}
    result = Forecast(source=name or "The step", predictions=predictions, decode=decode, job=size, choice=choice)
    result.what_if = [phrase.format(options[name]) for name, phrase in _WHAT_IF.items() if options.get(name)]
    result.warnings = [*merged_warnings(everything), *choice.warnings]
    if decode:
        result.warnings.append("Totals and costs count decoding only. Each batch of prompts adds one prefill.")
    if max_batch:
        result.largest_batch = _largest_batches(everything)
        if all(batch is None for batch in result.largest_batch.values()):
            result.warnings.append(
                "The largest batch is unknown, because the recording does not show its batch or how its memory grows. "
                "State --recorded-batch, or use `kerbitat profile` or a dry run."
            )
    return result


def _largest_batches(predictions: Sequence[Prediction]) -> dict[str, int | None]:
    """For each GPU, the largest that all its steps fit with."""
    largest: dict[str, int | None] = {}
    for prediction in predictions:
        known = [batch for batch in (prediction.largest_batch(), largest.get(prediction.gpu)) if batch is not None]
        largest[prediction.gpu] = min(known, default=None)
    return largest


def focus_of(result: Forecast, targets: list[Gpu] | None) -> Prediction:
    """The prediction to explain: the first that was asked for, or else the fastest that fits."""
    rows = result.rows()
    if targets:
        return next(row for row in rows if row.prediction.gpu == targets[0].name).repeated
    return rows[0].repeated
