"""Where one GPU's predicted time goes: by module, op, family and phase, and along the timeline."""

import re
from collections import Counter, defaultdict

import numpy as np
from msgspec import structs

from kerbitat.cost import work_of
from kerbitat.cost.costs import BASES
from kerbitat.cost.kernel_names import describe_kernel
from kerbitat.ops import FAMILIES
from kerbitat.precision import FP32, PRECISIONS, TF32
from kerbitat.prediction.results import Bound, Breakdown, Part, Span, Timeline
from kerbitat.record import Call
from kerbitat.simulate.engine import COMMUNICATION, TRANSFER, simulate
from kerbitat.simulate.graph import Node
from kerbitat.simulate.pricing.priced import PricedStep

_WEIGHTY = 0.01  # of device time, here or on the source
_LEAST_GAINING = 8


def name_of(node: Node) -> str:
    """Its op, or its kernel where no op launched it."""
    if node.call:
        return node.call.name
    if node.kernel:
        return describe_kernel(node.kernel.name).readable
    assert node.exchange
    return f"nccl:{node.exchange.collective}"


def breakdown_of(priced: PricedStep, index: int) -> Breakdown:
    nodes, costs, gpu = priced.graph.nodes, priced.costs, priced.gpus[index]
    modules = _pooled([node.module for node in nodes])
    grouping = _Grouping(priced, index)
    ops = grouping.parts([name_of(node) for node in nodes])
    source_ms = sum(part.source_ms or 0.0 for part in ops)
    weighty = [
        part for part in ops if part.speedup and max(part.share, (part.source_ms or 0.0) / source_ms) >= _WEIGHTY
    ]
    unchanged = all(abs((part.speedup or 1.0) - 1) < 1e-6 for part in weighty)
    return Breakdown(
        gpu=gpu.name,
        modules=grouping.parts([module or "(outside modules)" for module in modules]) if any(modules) else [],
        ops=ops,
        families=grouping.parts([FAMILIES[family] for family in costs.family.tolist()]),
        phases=grouping.parts([node.phase for node in nodes]) if priced.graph.calls else [],
        least_gain=[] if unchanged else sorted(weighty, key=lambda part: part.speedup or 0.0)[:_LEAST_GAINING],
        peak_vector_tflops=gpu.fp32_tflops,
        peak_tensor_tflops=_tensor_peak(priced, index),
        bandwidth_gb_s=gpu.bandwidth_gb_s,
    )


def mean_breakdown(terms: list[tuple[float, Breakdown]]) -> Breakdown:
    """That of the mean step, from each kind of step's and how often it runs. Only a dry run has several."""
    if len(terms) == 1 and terms[0][0] == 1:
        return terms[0][1]
    lists = {
        name: _mean_parts([(weight, part) for weight, one in terms for part in getattr(one, name)])
        for name in ("modules", "ops", "families", "phases")
    }
    return structs.replace(terms[0][1], **lists)


def _mean_parts(terms: list[tuple[float, Part]]) -> list[Part]:
    by_name = defaultdict(list)
    for weight, part in terms:
        by_name[part.name].append((weight, part))
    whole_ms = sum(weight * part.time_ms for weight, part in terms)
    parts = []
    for alike in by_name.values():
        _, heaviest = max(alike, key=lambda term: term[0] * term[1].time_ms)
        amounts = ("time_ms", "flops", "moved_bytes", "launches")
        sums = {amount: sum(weight * getattr(part, amount) for weight, part in alike) for amount in amounts}
        sums["launches"] = max(1, round(sums["launches"]))
        parts.append(structs.replace(heaviest, share=sums["time_ms"] / whole_ms, **sums))
    return sorted(parts, key=lambda part: -part.time_ms)


def _pooled(modules: list[str]) -> list[str]:
    """Repeated blocks share a row: Model.layers.3.mlp becomes layers.*.mlp, and a trace's Linear_17 Linear_*."""
    names = set(modules) - {""}
    one_root = len({name.partition(".")[0] for name in names}) == 1
    short = {name: (name.partition(".")[2] if one_root else "") or name for name in names}
    pooled = {name: re.sub(r"(?<![^.])\d+(?=\.)|(?<=_)\d+(?![^.])", "*", text) for name, text in short.items()}
    return [pooled.get(name, "") for name in modules]


def _tensor_peak(priced: PricedStep, index: int) -> float:
    nodes, costs, gpu = priced.graph.nodes, priced.costs, priced.gpus[index]
    flops: Counter[Call] = Counter()
    for item in np.flatnonzero(costs.tensor_cores[index]).tolist():
        if call := nodes[item].call:
            flops[call] += costs.flops[item]
    if not flops:
        return 0.0
    [(heaviest, _)] = flops.most_common(1)
    precision = PRECISIONS[work_of(heaviest).precision]
    return gpu.peak_tflops(TF32 if precision is FP32 else precision) or gpu.fp16_tflops


class _Grouping:
    def __init__(self, priced: PricedStep, index: int) -> None:
        self._priced, self._index = priced, index
        occupied_us = priced.occupied_us(slice(index, index + 1))
        end_us = simulate(priced.schedule, occupied_us, np.ones(1)).end_us[:, 0]
        self._occupied_us = occupied_us[:, 0]
        busy_until_us = np.append(0.0, np.maximum.accumulate(end_us)[:-1])
        self._idle_us = np.maximum(end_us - self._occupied_us - busy_until_us, 0.0)  # of the GPU, before each item

    def parts(self, names: list[str]) -> list[Part]:
        priced, index, costs = self._priced, self._index, self._priced.costs
        numbers: dict[str, int] = {}
        group = np.array([numbers.setdefault(name, len(numbers)) for name in names])
        time_us, lane = costs.time_us[index], priced.schedule.lane

        def total(values: np.ndarray) -> list[float]:
            return np.bincount(group, values, len(numbers)).tolist()

        def heaviest(kinds: np.ndarray, labels: tuple[str, ...]) -> list[str]:
            table = np.bincount(group * len(labels) + kinds, time_us, len(numbers) * len(labels))
            return [labels[kind] for kind in table.reshape(-1, len(labels)).argmax(axis=1)]

        times, launches, flops, moved = map(total, (time_us, costs.launches[index], costs.flops, costs.nbytes))
        sources = total(np.zeros(len(group)) if priced.recorded_us is None else priced.recorded_us)
        memory, tensor = total(time_us * costs.memory_share[index]), total(costs.flops * costs.tensor_cores[index])
        copying, communicating = total(time_us * (lane == TRANSFER)), total(time_us * (lane == COMMUNICATION))
        idle, occupied = total(self._idle_us), total(self._occupied_us)
        bases, families, whole = heaviest(costs.basis, BASES), heaviest(costs.family, FAMILIES), sum(times)
        parts = []
        for name, i in numbers.items():
            if times[i] <= 0:
                continue
            held: dict[Bound, float] = {"memory": memory[i], "transfer": copying[i], "communication": communicating[i]}
            held["compute"] = times[i] - sum(held.values())
            parts.append(
                Part(
                    name=name,
                    time_ms=times[i] / 1e3,
                    share=times[i] / whole,
                    source_ms=sources[i] / 1e3 if sources[i] else None,
                    speedup=sources[i] / times[i] if sources[i] else None,
                    launches=round(launches[i]),
                    bound="host" if idle[i] > occupied[i] else max(held, key=held.__getitem__),
                    basis=bases[i],
                    family=families[i],
                    flops=flops[i],
                    moved_bytes=moved[i],
                    tensor_cores=tensor[i] > 0.5 * flops[i],
                )
            )
        return sorted(parts, key=lambda part: -part.time_ms)


def timeline_of(priced: PricedStep, index: int) -> Timeline:
    schedule, costs = priced.schedule, priced.costs
    outcome = simulate(schedule, priced.occupied_us(slice(index, index + 1)), np.ones(1), keep_host=True)
    assert outcome.held_us is not None
    spans, worked_us, waited_us = [], 0.0, 0.0
    columns = (
        schedule.issue_us,
        outcome.held_us[:, 0],
        outcome.end_us[:, 0],
        costs.time_us[index],
        schedule.stream,
        costs.family,
    )
    for node, *values in zip(priced.graph.nodes, *(column.tolist() for column in columns), strict=True):
        name = name_of(node)
        issue_us, held_us, end_us, time_us, stream, family = values
        if held_us > waited_us:
            spans.append(Span("waiting for the GPU", "Host", worked_us + waited_us, held_us - waited_us, "wait"))
        if issue_us > worked_us:
            spans.append(Span(name, "Host", worked_us + held_us, issue_us - worked_us, "host"))
        worked_us, waited_us = max(worked_us, issue_us), held_us
        if time_us > 0:
            shown = describe_kernel(node.kernel.name).readable if node.kernel else name
            spans.append(Span(shown, f"Stream {stream}", end_us - time_us, time_us, FAMILIES[family]))
    last_us = max(float(outcome.step_us[0]), schedule.host_us + waited_us)
    if schedule.host_us > worked_us:
        spans.append(Span("after the last launch", "Host", worked_us + waited_us, schedule.host_us - worked_us, "host"))
    if last_us > schedule.host_us + waited_us:
        spans.append(
            Span(
                "waiting for the GPU",
                "Host",
                schedule.host_us + waited_us,
                last_us - schedule.host_us - waited_us,
                "wait",
            )
        )
    spans.sort(key=lambda span: span.start_us)
    return Timeline(
        gpu=priced.gpus[index].name, step_ms=float(outcome.step_us[0]) * priced.correction / 1e3, spans=spans
    )
