"""Our own recordings, op by op and as whole steps, and the steps' published times on other GPUs."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import permutations
from pathlib import Path

import kerbitat
from fit.families import family_of
from fit.observations import GAP_US, Anchor, Observation, Run, thinning
from fit.recordings import Recording, Sample, condense, read_recordings
from kerbitat.cost.kernel_groups import busy_us
from kerbitat.cost.kernel_names import describe_kernel
from kerbitat.gpus import Gpu, find
from kerbitat.ops import Part, Target, parts_of

_SWEEPS = Path(__file__).parent.parent / "measurements"
_SUITES = ("hopper", "fp32-llm", "timm", "operators")


def read_cases(data: Path) -> list[dict]:
    return [json.loads(line) for line in (data / "truth/cases.jsonl").read_text().splitlines()]


def read_traces(data: Path) -> dict[str, Recording]:
    paths = sorted((data / "truth").glob("traces/*/*.json.gz"))
    names = [path.name.removesuffix(".json.gz") for path in paths]
    return {
        path.relative_to(data / "truth").as_posix(): condense(kerbitat.load(path), name)
        for path, name in zip(paths, names, strict=True)
    }


def read_sweeps() -> list[Recording]:
    return [recording for path in sorted(_SWEEPS.glob("sweep_*.json.xz")) for recording in read_recordings(path)]


def shaped(recording: Recording) -> list[tuple[Sample, Anchor]]:
    """The samples that a rule can price."""
    gpu, found = find(recording.gpu), []
    for sample in recording.samples:
        parts = parts_of(sample.call, Target(gpu, recording.settings, as_recorded=True))
        if parts and not any(kernel.kind in ("h2d", "d2h") for kernel in sample.kernels):
            found.append((sample, Anchor(gpu, parts, max(0.5, busy_us(sample.kernels)))))
    return found


def parts_on(sample: Sample, recording: Recording, gpu: Gpu) -> tuple[Part, ...]:
    same = gpu.compute_capability == find(recording.gpu).compute_capability
    return parts_of(sample.call, Target(gpu, recording.settings, same)) or ()


def importance(samples: list[tuple[Sample, Anchor]]) -> list[float]:
    """Between an op's share of its step, which is what a prediction feels, and an equal share."""
    raw = [(sample.runs * anchor.time_us) ** 0.6 for sample, anchor in samples]
    total = sum(raw) / min(1.0, 0.1 + len(raw) / 25)
    return [weight / total for weight in raw]


def _ops(recording: Recording, dataset: str) -> Iterator[Observation]:
    samples, family = shaped(recording), family_of(recording.name)
    for (sample, (gpu, parts, time_us)), weight in zip(samples, importance(samples), strict=True):
        yield Observation(dataset, gpu, [Run(parts)], time_us, "", family, weight, launches=len(sample.kernels))
        if main := [k for k in sample.kernels if not describe_kernel(k.name).layout_conversion]:
            own = tuple(part for part in parts if part.network != "layout")
            if own != parts:
                yield Observation(dataset, gpu, [Run(own)], max(0.5, busy_us(main)), "", family, weight / 3)


def twins(recordings: Iterable[Recording]) -> list[tuple[Recording, Recording]]:
    """One workload on two GPUs, each way round."""
    by_name = defaultdict(list)
    for recording in recordings:
        by_name[recording.name].append(recording)
    return [pair for same in by_name.values() for pair in permutations(same, 2)]


def _pairs(source: Recording, target: Recording) -> Iterator[Observation]:
    """The same op on two GPUs of one architecture shows how much of it waits for DRAM."""
    there, samples = {sample.call: anchor for sample, anchor in shaped(target)}, shaped(source)
    for (sample, anchor), weight in zip(samples, importance(samples), strict=True):
        if (other := there.get(sample.call)) and weight > 0.002:
            runs = [Run(other.parts, 1, anchor)]
            yield Observation("op pairs", other.gpu, runs, other.time_us, "", family_of(source.name), weight)


def _steps(recording: Recording, cases: list[dict], timed: dict) -> Iterator[Observation]:
    """Each step twice: rescaled from its recording, and from its shapes alone."""
    samples, gaps_us = shaped(recording), GAP_US * timed["kernels"]
    known_us, all_us = (
        sum(sample.runs * k.duration_us for sample in some for k in sample.kernels)
        for some in ([sample for sample, _ in samples], recording.samples)
    )
    if known_us < max(0.85 * all_us, 700 * timed["kernel_sum_ms"]):
        return
    costs, rest = [sample.runs * anchor.time_us for sample, anchor in samples], all_us / known_us
    kept = [(*samples[i], samples[i][0].runs * scale * rest) for i, scale in thinning(costs, 0.002)]
    for case in cases:
        gpu, family = find(case["gpu"]), family_of(recording.name)
        runs = [Run(parts_on(sample, recording, gpu), times, anchor) for sample, anchor, times in kept]
        bare = [run._replace(anchor=None) for run in runs]
        for dataset, chosen in ((case["suite"], runs), (f"{case['suite']} from shapes", bare)):
            yield Observation(dataset, gpu, chosen, 1e3 * case["truth"], case["trace"], family, 1.0, gaps_us)


def observations(data: Path, traces: dict[str, Recording]) -> list[Observation]:
    found = [o for recording in read_sweeps() for o in _ops(recording, "sweep")]
    found += [o for recording in traces.values() for o in _ops(recording, "traces")]
    found += [o for source, target in twins(traces.values()) for o in _pairs(source, target)]
    times = {row["trace"]: row for row in map(json.loads, (data / "truth/times.jsonl").read_text().splitlines())}
    cases = defaultdict(list)
    for case in read_cases(data):
        if case["suite"] in _SUITES:
            cases[case["trace"]].append(case)
    for trace, its in cases.items():
        found += _steps(traces[trace], its, times[trace])
    return found
