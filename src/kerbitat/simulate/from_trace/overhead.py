"""The host's own work in a recorded step: its time less its waits for the GPU, and less the profiler's overhead.

The overhead arises at events, so only the time close to an event is shrunk. Loading data, a long op on the CPU or a
sleep has no events inside it, and keeps its length.
"""

from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from kerbitat.cost.costs import Floats
from kerbitat.record import Profile
from kerbitat.simulate.constants import Overhead
from kerbitat.simulate.from_trace.steps import Step, floats, ints

NEAR_EVENT_US = 100.0
_STRETCH_US = 3000.0  # longer than any pause of autograd or an optimizer between two ops
_LEAST_KEPT = 0.2  # of the time between two launches
_SLOWEST = 1.8  # the slowest host in the fit, against the usual one
_FEW_LAUNCHES = 20
# The part of the overhead around events that remains with fewer options, and what `with_stack` adds for each Python
# call (docs/timeline.md).
_WITHOUT_SHAPES = 0.85
_WITHOUT_OPS = 0.3
_PYTHON_EVENT_US = 0.6


class Spans:
    """Intervals that may overlap, and how much of them lies before a time."""

    def __init__(self, start_us: Floats, end_us: Floats) -> None:
        self.start_us, self.end_us = start_us, end_us
        order = np.argsort(start_us, kind="stable")
        reach = np.maximum.accumulate(np.maximum(start_us, end_us)[order])
        begin = np.maximum(start_us[order], np.append(-np.inf, reach[:-1])[: len(order)])
        total = np.cumsum(reach - begin)
        self._times = np.column_stack([begin, reach]).ravel()
        self._totals = np.column_stack([total - (reach - begin), total]).ravel()

    def before(self, times_us: Floats) -> Floats:
        return np.interp(times_us, self._times, self._totals) if len(self._times) else np.zeros_like(times_us)


@dataclass(frozen=True)
class HostCalls:
    """The CUDA calls of a step, as arrays."""

    start_us: Floats
    end_us: Floats
    driving: NDArray[np.bool_]  # made by a thread that launches the step's work
    launching: NDArray[np.bool_]  # launches one kernel
    threads: NDArray[np.int64]
    waiting: Spans


@dataclass(frozen=True)
class HostWork:
    """The host's time between consecutive knots, and the amount there of each cause of overhead."""

    knots_us: Floats
    recorded_us: Floats  # without waits
    causes: Floats  # [knots, fields of Overhead]
    python_us: Floats
    idle_us: float  # in long stretches without events
    slowness: float  # of this host's launch calls, against the usual ones

    def clock(self, overhead: Overhead) -> Floats:
        """The host's unprofiled work up to each knot."""
        added = self.causes @ np.array(msgspec.structs.astuple(overhead)) + self.python_us
        return np.cumsum(np.maximum(self.recorded_us - added, _LEAST_KEPT * self.recorded_us))


def launch_call_us(calls: HostCalls) -> float | None:
    lengths = (calls.end_us - calls.start_us)[calls.launching]
    return float(np.median(lengths)) if len(lengths) >= _FEW_LAUNCHES else None


def host_work(profile: Profile, step: Step, calls: HostCalls, knots_us: Floats, usual_launch_us: float) -> HostWork:
    """`knots_us` are sorted, and end with the end of the step."""
    slowness = max(0.1, (launch_call_us(calls) or usual_launch_us) / usual_launch_us)
    mine = np.isin(ints(step.ops, "thread"), calls.threads)
    op_start = floats(step.ops, "start_us")[mine]
    tensors = np.array([sum(map(len, call.tensors)) for call in profile.calls], float)[ints(step.ops, "call")[mine]]
    call_start = calls.start_us[calls.driving]
    in_calls = Spans(
        np.append(call_start, calls.waiting.start_us), np.append(calls.end_us[calls.driving], calls.waiting.end_us)
    )

    events = np.sort(np.concatenate([op_start, call_start, knots_us[-1:]]), kind="stable")
    outside = np.diff(events - in_calls.before(events), prepend=step.begin_us)
    near = np.append(0.0, np.cumsum(np.clip(outside, 0, NEAR_EVENT_US * max(1.0, min(slowness, _SLOWEST)))))
    near_us = np.diff(near[np.searchsorted(events, knots_us, side="right")], prepend=0.0)
    near_us *= 1.0 if tensors.any() else _WITHOUT_SHAPES if len(op_start) else _WITHOUT_OPS

    def between_knots(times_us: Floats, weights: Floats | None = None) -> Floats:
        which = np.minimum(np.searchsorted(knots_us, times_us), len(knots_us) - 1)
        return np.bincount(which, weights, len(knots_us)).astype(float) * min(slowness, 1.0)

    waited_us = np.diff(calls.waiting.before(knots_us), prepend=0.0)
    causes = [
        near_us,
        near_us * np.log(np.clip(slowness, 1.0, _SLOWEST)),
        np.diff(in_calls.before(knots_us), prepend=0.0) - waited_us,
        between_knots(op_start),
        between_knots(op_start, tensors),
        between_knots(calls.start_us[calls.launching]),
        between_knots(step.launched_us[:1]),
        near_us * (np.arange(len(knots_us)) <= np.searchsorted(knots_us, step.launched_us[0])),
    ]
    python_events = profile.python_events * len(step.ops) / max(1, len(profile.ops))
    python_us = python_events * _PYTHON_EVENT_US * slowness * near_us / max(near_us.sum(), 1e-9)
    recorded_us = np.maximum(np.diff(knots_us, prepend=step.begin_us) - waited_us, 0.0)
    return HostWork(
        knots_us, recorded_us, np.column_stack(causes), python_us, float(outside[outside > _STRETCH_US].sum()), slowness
    )
