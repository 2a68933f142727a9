"""A prediction beside a recording from the GPU that it was made for, op by op."""

from collections import defaultdict
from typing import NamedTuple

from kerbitat.errors import InputError
from kerbitat.prediction.explain import duration
from kerbitat.prediction.predicting import checked, predict
from kerbitat.prediction.results import Comparison, Difference, Part, Prediction
from kerbitat.record import Profile
from kerbitat.simulate.from_trace.baseline import source_gpu
from kerbitat.simulate.shapes import recorded_batch

_NOTABLE = 0.01  # of the step
_OTHER_WORK = 0.1  # arithmetic that differs by more is not the same step


class _Total(NamedTuple):
    time_ms: float = 0.0
    launches: int = 0


def compare(predicted_from: Profile, measured: Profile) -> Comparison:
    """Predict the GPU of `measured` from `predicted_from`, and show where the two differ."""
    if checked(measured).origin == "dry" or not measured.kernels:
        raise InputError("The second recording holds no measured kernels. Record the step on the new GPU.")
    gpu = source_gpu(measured)
    ours, theirs = predict(predicted_from, gpu), predict(measured, gpu)
    expected, found = ours.breakdown(), theirs.breakdown()
    by_family = predicted_from.origin == "dry" or not (predicted_from.ops and measured.ops)
    ops = _differences(expected.ops, found.ops, by_family)
    return Comparison(
        gpu=gpu.name,
        source_gpu=ours.source_gpu,
        predicted_ms=ours.step_ms,
        low_ms=ours.low_ms,
        high_ms=ours.high_ms,
        measured_ms=theirs.step_ms,
        error_percent=100 * (ours.step_ms / theirs.step_ms - 1),
        within_range=ours.low_ms <= theirs.step_ms <= ours.high_ms,
        predicted_busy_ms=ours.gpu_busy_ms,
        measured_busy_ms=theirs.gpu_busy_ms,
        ops=ops,
        families=_differences(expected.families, found.families, False),
        explanation=_explanation(ours, theirs, ops),
        warnings=list(dict.fromkeys([*_doubts(predicted_from, measured, ours, theirs), *ours.warnings])),
    )


def _differences(expected: list[Part], found: list[Part], pool_unmatched: bool) -> list[Difference]:
    """Where the two sides name their work differently, what has no namesake is pooled by family."""
    shared = {part.name for part in expected} & {part.name for part in found}
    sides: list[dict[str, _Total]] = [defaultdict(_Total), defaultdict(_Total)]
    for side, parts in zip(sides, (expected, found), strict=True):
        for part in parts:
            name = f"({part.family}, other ops)" if pool_unmatched and part.name not in shared else part.name
            side[name] = _Total(side[name].time_ms + part.time_ms, side[name].launches + part.launches)
    rows = []
    for name in dict.fromkeys([*sides[0], *sides[1]]):
        ours, theirs = sides[0][name], sides[1][name]
        rows.append(
            Difference(
                name=name,
                predicted_ms=ours.time_ms,
                measured_ms=theirs.time_ms,
                error_ms=ours.time_ms - theirs.time_ms,
                error_percent=100 * (ours.time_ms / theirs.time_ms - 1) if theirs.time_ms else None,
                predicted_launches=ours.launches,
                measured_launches=theirs.launches,
            )
        )
    return sorted(rows, key=lambda row: -abs(row.error_ms))


def _explanation(ours: Prediction, theirs: Prediction, ops: list[Difference]) -> list[str]:
    lines = []
    device_ms = ours.gpu_busy_ms - theirs.gpu_busy_ms
    rest_ms = ours.step_ms - theirs.step_ms - device_ms
    if abs(rest_ms) > max(abs(device_ms), _NOTABLE * theirs.step_ms):
        lines.append(
            f"Most of the difference is time in which the GPU idles, not kernel time: the host's own work was expected "
            f"to take {duration(ours.host_ms)} and took {duration(theirs.host_ms)}."
        )
    if ops and abs(ops[0].error_ms) > _NOTABLE * theirs.step_ms:
        worst = ops[0]
        lines.append(
            f"The op that is furthest off is {worst.name}: {duration(worst.predicted_ms)} predicted, "
            f"{duration(worst.measured_ms)} measured."
        )
    return lines or ["No op is off by more than 1% of the step."]


def _doubts(predicted_from: Profile, measured: Profile, ours: Prediction, theirs: Prediction) -> list[str]:
    doubts = []
    batches = recorded_batch(predicted_from), recorded_batch(measured)
    if all(batches) and batches[0] != batches[1]:
        doubts.append(f"These do not look like the same step: their batches are {batches[0]} and {batches[1]}.")
    elif ours.flops and theirs.flops and abs(ours.flops / theirs.flops - 1) > _OTHER_WORK:
        doubts.append(
            f"These do not look like the same step: one has {ours.flops / theirs.flops:.2f} times the other's FLOPs."
        )
    if not measured.step_ms:
        doubts.append(
            "The second recording has no timing without the profiler, so its step time is itself an estimate: the "
            "recorded one less the profiler's overhead."
        )
    return doubts
