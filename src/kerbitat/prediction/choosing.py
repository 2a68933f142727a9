"""Which GPU to take for a job: the fastest, the cheapest, and the cheapest within a deadline."""

from collections.abc import Callable, Iterable, Mapping

from kerbitat.errors import InputError
from kerbitat.gpus import Price, price_table
from kerbitat.prediction.results import Choice, Offer, Pick, Prediction
from kerbitat.simulate.scenario import positive

_MS_PER_HOUR = 3.6e6
_J_PER_KWH = 3.6e6
_NAMED_TIES = 3

Range = tuple[float, float, float]  # the likeliest value, the lowest and the highest


def choose(
    predictions: Iterable[Prediction],
    *,
    steps: float | None = None,
    samples: float | None = None,
    tokens: float | None = None,
    deadline_hours: float | None = None,
    prices: Mapping[str, float | Price] | None = None,
) -> Choice:
    """Hours, cost and energy on each GPU for a job of so many `steps`, `samples` or `tokens`, and which to take.

    `prices` maps a GPU's name to dollars an hour for one GPU, and overrides the indicative prices that ship.
    """
    predictions = [predictions] if isinstance(predictions, Prediction) else list(predictions)
    if not predictions or not all(isinstance(p, Prediction) for p in predictions):
        raise InputError("There are no predictions to choose among. Pass the result of kerbitat.predict_all.")
    sizes = {"steps": steps, "samples": samples, "tokens": tokens}
    given = [(unit, positive(unit, amount)) for unit, amount in sizes.items() if amount is not None]
    if len(given) != 1:
        raise InputError("Give the size of the job in exactly one way: as steps, samples or tokens.")
    deadline = None if deadline_hours is None else positive("deadline_hours", deadline_hours)
    table = price_table(prices)
    offers = [_offer(p, _steps(p, *given[0]), table.get(p.gpu), deadline) for p in predictions]
    offers.sort(key=lambda offer: offer.hours)

    fitting = [offer for offer in offers if offer.fits is not False]
    priced = [offer for offer in fitting if offer.cost_usd is not None]
    choice = Choice(
        steps=_steps(predictions[0], *given[0]),
        deadline_hours=deadline,
        offers=offers,
        fastest=_pick(fitting, _hours),
        cheapest=_pick(priced, _cost),
        cheapest_in_deadline=_pick([offer for offer in priced if offer.meets_deadline], _cost),
        explanation=[],
        warnings=_warnings(offers, table),
    )
    choice.explanation = _explanation(choice, fitting)
    return choice


def _steps(prediction: Prediction, unit: str, amount: float) -> float:
    per_step = {"steps": 1, "samples": prediction.batch, "tokens": prediction.tokens}[unit]
    if not per_step:
        remedy = ", or state the batch with --recorded-batch" if unit == "samples" else ""
        raise InputError(f"The recording does not show how many {unit} a step takes. Give the job in steps{remedy}.")
    return amount / per_step


def _offer(p: Prediction, steps: float, price: Price | None, deadline: float | None) -> Offer:
    hours = [steps * ms / _MS_PER_HOUR for ms in (p.step_ms, p.low_ms, p.high_ms)]
    cost = [price.usd_per_hour * p.gpus * time if price else None for time in hours]
    return Offer(
        gpu=p.gpu,
        gpus=p.gpus,
        step_ms=p.step_ms,
        hours=hours[0],
        low_hours=hours[1],
        high_hours=hours[2],
        energy_kwh=steps * p.energy_j / _J_PER_KWH,
        fits=p.fits,
        meets_deadline=None if deadline is None else hours[0] <= deadline,
        usd_per_hour=price.usd_per_hour if price else None,
        price_source=_source(price) if price else None,
        cost_usd=cost[0],
        low_cost_usd=cost[1],
        high_cost_usd=cost[2],
    )


def _source(price: Price) -> str:
    return ", ".join(filter(None, (price.source, price.date, "indicative" if price.indicative else "")))


def _hours(offer: Offer) -> Range:
    return offer.hours, offer.low_hours, offer.high_hours


def _cost(offer: Offer) -> Range:
    return offer.cost_usd or 0.0, offer.low_cost_usd or 0.0, offer.high_cost_usd or 0.0


def _pick(offers: list[Offer], measure: Callable[[Offer], Range]) -> Pick | None:
    if not offers:
        return None
    best, *others = sorted(offers, key=measure)
    return Pick(gpu=best.gpu, tied_with=[other.gpu for other in others if measure(other)[1] <= measure(best)[2]])


def _explanation(choice: Choice, fitting: list[Offer]) -> list[str]:
    if choice.fastest is None:
        return ["The step fits on none of these GPUs. It needs less memory on each, or FSDP over several."]
    lines = []
    picks = {"fastest": choice.fastest, "cheapest": choice.cheapest}
    if choice.cheapest_in_deadline != choice.cheapest:
        picks["cheapest within the deadline"] = choice.cheapest_in_deadline
    for title, pick in picks.items():
        if pick and pick.tied_with:
            more = len(pick.tied_with) - _NAMED_TIES
            names = ", ".join(pick.tied_with[:_NAMED_TIES]) + (f" and {more} more" if more > 0 else "")
            lines.append(f"The {title} is a tie: the range of {pick.gpu} overlaps that of {names}.")
    if choice.cheapest is None:
        lines.append("No GPU that fits has a known price. Give yours with --price GPU=DOLLARS.")
    if choice.deadline_hours is not None:
        in_time = choice.cheapest_in_deadline
        taken = next((offer for offer in fitting if in_time and offer.gpu == in_time.gpu), None)
        if not fitting[0].meets_deadline:
            lines.append(
                f"No GPU meets the deadline of {choice.deadline_hours:g} hours: the fastest needs "
                f"{_rounded(fitting[0].hours)}. Try more GPUs."
            )
        elif taken is None:
            lines.append("No GPU that meets the deadline has a known price.")
        elif taken.high_hours > choice.deadline_hours:
            lines.append(f"{taken.gpu} may miss the deadline: its range reaches {_rounded(taken.high_hours)} hours.")
    return lines


def _rounded(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"


def _warnings(offers: list[Offer], table: dict[str, Price]) -> list[str]:
    warnings = []
    if any(offer.fits is None for offer in offers):
        warnings.append("The recording does not show the step's memory, so every GPU is assumed to hold it.")
    if any(table[offer.gpu].indicative for offer in offers if offer.gpu in table):
        warnings.append("The prices that ship with kerbitat are indicative. Give yours with --price.")
    return warnings
