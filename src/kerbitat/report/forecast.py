"""Everything that `kerbitat predict` says, which is also its JSON."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from kerbitat.notices import listed
from kerbitat.prediction.results import Breakdown, Choice, Offer, Prediction

DEFAULT_STEPS = 100_000  # what costs are for, where the size of the job is not given


class Row(NamedTuple):
    """What is known of one GPU."""

    prediction: Prediction
    offer: Offer
    decode: Prediction | None
    largest_batch: int | None

    @property
    def repeated(self) -> Prediction:
        """The step that a job consists of."""
        return self.decode or self.prediction

    @property
    def fullest(self) -> Prediction:
        """The step that needs most memory."""
        return max(self.prediction, self.repeated, key=lambda step: step.peak_memory_bytes or 0)

    @property
    def fits(self) -> bool | None:
        return self.prediction.fits and self.repeated.fits


class Forecast(Struct, kw_only=True):
    source: str
    predictions: list[Prediction]  # of a language model's inference: the prefill
    decode: list[Prediction] | None = None  # and then one new token for each sequence, on the same GPUs
    job: dict[str, float]  # its size as it was given: in "steps", "samples" or "tokens"
    choice: Choice
    what_if: list[str] = []  # how the step differs from the recorded one
    largest_batch: dict[str, int | None] | None = None  # by GPU
    breakdown: Breakdown | None = None
    warnings: list[str] = []  # of all the above, each said once

    def rows(self) -> list[Row]:
        """The fastest first, and last those that the step does not fit."""
        offers = {offer.gpu: offer for offer in self.choice.offers}
        decodes = {prediction.gpu: prediction for prediction in self.decode or ()}
        rows = [
            Row(p, offers[p.gpu], decodes.get(p.gpu), (self.largest_batch or {}).get(p.gpu)) for p in self.predictions
        ]
        fastest = self.choice.fastest and self.choice.fastest.gpu  # first also among equals
        return sorted(rows, key=lambda row: (row.fits is False, row.prediction.gpu != fastest, row.repeated.step_ms))


def merged_warnings(predictions: Sequence[Prediction]) -> list[str]:
    """Each warning once, with the GPUs that it concerns unless it concerns them all."""
    pairs = dict.fromkeys((p.gpu, warning) for p in predictions for warning in p.warnings)
    repeats = Counter(warning for _, warning in pairs)
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for gpu, warning in pairs:
        general = warning if repeats[warning] > 1 else _without_name(warning, gpu)
        groups[general][gpu] = warning
    merged = []
    for general, by_gpu in groups.items():
        gpu, warning = next(iter(by_gpu.items()))
        about_all = repeats[warning] == len({p.gpu for p in predictions})
        names_its_gpu = len(by_gpu) == 1 and general != warning
        merged.append(warning if about_all or names_its_gpu else f"{listed(list(by_gpu))}: {general}")
    return merged


def _without_name(warning: str, gpu: str) -> str:
    name = re.compile(rf"\b(?:(?:[Tt]he|[Aa]n?) )?{re.escape(gpu)}\b")
    return name.sub(lambda found: "this GPU" if found.start() else "This GPU", warning)
