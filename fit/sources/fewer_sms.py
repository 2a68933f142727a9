"""The same op on all of a GPU's SMs and on a few of them, which shows how much of its time is the SMs'."""

from collections.abc import Iterator

from fit.families import family_of
from fit.observations import Observation, Run
from fit.recordings import Recording
from fit.sources import recorded


def observations() -> list[Observation]:
    on_whole_gpu = {(recording.name, recording.gpu): recording for recording in recorded.read_sweeps()}
    found: list[Observation] = []
    for confined in recorded.read_all_sweeps():
        if confined.sms and (whole := on_whole_gpu.get((confined.name, confined.gpu))):
            found += _pairs(whole, confined)
    return found


def _pairs(whole: Recording, confined: Recording) -> Iterator[Observation]:
    family = family_of(whole.name)
    confined_by_call = {one.sample.call: one for one in recorded.modelled_samples(confined)}
    samples = recorded.modelled_samples(whole)
    for (sample, anchor), weight in zip(samples, recorded.importance(samples), strict=True):
        other = confined_by_call.get(sample.call)
        if other and weight > recorded.LEAST_PAIR_WEIGHT:
            runs = [Run(anchor.parts, 1, anchor)]
            time_us = other.anchor.time_us
            yield Observation("fewer SMs", anchor.gpu, runs, time_us, family=family, weight=weight, sms=confined.sms)
