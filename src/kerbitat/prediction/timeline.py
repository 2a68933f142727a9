"""One GPU's predicted step as spans: what the host does, and what runs on each stream."""

import numpy as np

from kerbitat.cost.kernel_names import describe_kernel
from kerbitat.ops import FAMILIES
from kerbitat.prediction.breakdown import name_of
from kerbitat.prediction.results import Span, Timeline
from kerbitat.simulate.engine import simulate
from kerbitat.simulate.pricing.priced import PricedStep

_WAITING = "waiting for the GPU"


def timeline_of(priced: PricedStep, index: int) -> Timeline:
    schedule = priced.schedule
    occupied_us = priced.occupied_us(slice(index, index + 1))
    outcome = simulate(schedule, occupied_us, host_scale=np.ones(1), keep_host=True)
    assert outcome.held_us is not None
    step_us = float(outcome.step_us[0])
    issue_us = schedule.issue_us.tolist()
    held_us = outcome.held_us[:, 0].tolist()
    end_us = outcome.end_us[:, 0].tolist()
    time_us = priced.costs.time_us[index].tolist()

    host = _Host()
    spans = []
    for item, node in enumerate(priced.graph.nodes):
        spans += host.wait_until(held_us[item])
        spans += host.work_until(issue_us[item], name_of(node))
        if time_us[item] > 0:
            on_stream = Span(
                name=describe_kernel(node.kernel.name).readable if node.kernel else name_of(node),
                track=f"Stream {schedule.stream[item]}",
                start_us=end_us[item] - time_us[item],
                duration_us=time_us[item],
                category=FAMILIES[priced.costs.family[item]],
            )
            spans.append(on_stream)
    spans += host.work_until(schedule.host_us, "after the last launch")
    spans += host.wait_for_end(step_us)

    spans.sort(key=lambda span: span.start_us)
    return Timeline(gpu=priced.gpus[index].name, step_ms=step_us * priced.correction / 1e3, spans=spans)


class _Host:
    """It either works or waits, so its clock is the sum of the two. Each method gives a span if any time passes."""

    def __init__(self) -> None:
        self._worked_us = 0.0
        self._waited_us = 0.0

    def work_until(self, worked_us: float, name: str) -> list[Span]:
        """Until it has worked for so long in all."""
        spans = self._spans(name, worked_us - self._worked_us, "host")
        self._worked_us = max(self._worked_us, worked_us)
        return spans

    def wait_until(self, waited_us: float) -> list[Span]:
        """Until it has waited for so long in all."""
        spans = self._spans(_WAITING, waited_us - self._waited_us, "wait")
        self._waited_us = waited_us
        return spans

    def wait_for_end(self, step_us: float) -> list[Span]:
        return self._spans(_WAITING, step_us - self._clock_us, "wait")

    @property
    def _clock_us(self) -> float:
        return self._worked_us + self._waited_us

    def _spans(self, name: str, duration_us: float, category: str) -> list[Span]:
        return [Span(name, "Host", self._clock_us, duration_us, category)] if duration_us > 0 else []
