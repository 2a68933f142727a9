"""A forecast in a sentence, and the GPUs that it picks."""

from kerbitat.notices import listed
from kerbitat.prediction.forecast import Forecast
from kerbitat.prediction.results import Choice, Offer, Prediction
from kerbitat.report import units

_LIMITS = {"host": "the host", "data": "the data loader"}  # the bounds that no GPU lifts


def subject(forecast: Forecast) -> str:
    first = forecast.predictions[0]
    words = []
    if first.batch is not None:
        words.append(f"batch {first.batch:,}")
    if first.gpus > 1:
        words.append(f"on {first.gpus:,} GPUs")
    return ", ".join([forecast.source, *words, *forecast.what_if])


def origin(forecast: Forecast) -> str:
    first = forecast.predictions[0]
    if first.source_gpu is None:
        return "From a dry run"
    return f"Recorded on the {first.source_gpu}" + (f" at {units.ms(first.source_ms)}" if first.source_ms else "")


def job_of(forecast: Forecast) -> str:
    """What the totals and costs are for."""
    ((unit, amount),) = forecast.job.items()
    noun = {"steps": "decode steps", "tokens": "new tokens"}[unit] if forecast.decode else unit
    return amount_of(amount, noun)


def amount_of(amount: float, plural: str) -> str:
    said = units.trimmed(units.large(amount)) if amount >= 1e6 else units.count(amount)
    return f"{said} {plural[:-1] if said == '1' else plural}"


def explanation(prediction: Prediction) -> list[str]:
    """Why the step does not fit, if so, and then why it takes its time."""
    if prediction.fits is not False or not prediction.peak_memory_bytes:
        return prediction.explanation
    need, capacity = units.size(prediction.peak_memory_bytes), units.size(prediction.capacity_bytes)
    needy = "step" if prediction.peak_in == "step" else "script"
    said = f"It does not fit: the {needy} needs {need} and some headroom, and the GPU has {capacity}."
    by_kind = prediction.memory_bytes_by_kind
    state = sum(by_kind.get(kind, 0) for kind in ("weights", "gradients", "optimizer"))
    trains = bool(by_kind.get("gradients") or by_kind.get("optimizer"))
    if state > prediction.capacity_bytes:
        what = "Weights, gradients and optimizer state" if trains else "The weights"
        sharding = "over more GPUs" if prediction.gpus > 1 else "(--gpus 8 --parallel fsdp)"
        remedy = f"train fewer weights (LoRA), or shard them {sharding}" if trains else "or split them"
        said += (
            f" {what} alone take {units.size(state)}, so a smaller batch won't help: "
            f"keep them in a narrower type, {remedy}."
        )
    return [said, *prediction.explanation]


def answer(forecast: Forecast) -> str:
    rows, choice = forecast.rows(), forecast.choice
    fitting = [row for row in rows if row.fits is not False]
    if not fitting:
        need = units.size(min(row.fullest.peak_memory_bytes or 0 for row in rows))
        where = f"does not fit the {rows[0].prediction.gpu}" if len(rows) == 1 else "fits none of these GPUs"
        return f"This step needs {need}, and {where}."
    best = fitting[0].repeated
    pace = f"{units.ms(best.step_ms)} a {'token' if forecast.decode else 'step'}"
    if len(fitting) == 1:
        said = f"The {best.gpu} takes {pace}." if len(rows) == 1 else f"Only the {best.gpu} fits. It takes {pace}."
        limit = _LIMITS.get(best.bound)
        return said + (f" {limit.capitalize()} holds it back, so a faster GPU won't help." if limit else "")
    pick = choice.cheapest_in_deadline or choice.cheapest
    if best.bound in _LIMITS:
        fastest = f"A faster GPU won't help: {_LIMITS[best.bound]} allows no better than {pace}."
    else:
        tied = choice.fastest and choice.fastest.tied_with
        fastest = f"The {best.gpu} is {'among the ' if tied else ''}fastest, at {pace}."
    if choice.deadline_hours and not any(row.offer.meets_deadline for row in fitting):
        return f"{fastest} No GPU meets the deadline."
    if pick is None:
        return fastest
    if pick.gpu == best.gpu and best.bound not in _LIMITS:
        cheapest = "It is also among the cheapest" if pick.tied_with else "It also costs least"
    else:
        cheapest = f"The {pick.gpu} {'is among the cheapest' if pick.tied_with else 'costs least'}"
    return f"{fastest} {cheapest}{' within the deadline' if choice.cheapest_in_deadline else ''}."


def picks(choice: Choice) -> list[tuple[str, Offer, str]]:
    """For each way to choose: its title, the offer, and the GPUs that tie with it."""
    offers = {offer.gpu: offer for offer in choice.offers}
    deadline = units.trimmed(units.hours(choice.deadline_hours or 0))
    deadline = "1 day" if deadline == "1 days" else deadline
    titled = {
        "Fastest": choice.fastest,
        "Cheapest": choice.cheapest,
        f"Cheapest in {deadline}": choice.cheapest_in_deadline,
    }
    return [(title, offers[pick.gpu], listed(pick.tied_with, 4)) for title, pick in titled.items() if pick]


def total(offer: Offer) -> str:
    return units.hours(offer.hours) + ("" if offer.cost_usd is None else f" and {units.usd(offer.cost_usd)}")
