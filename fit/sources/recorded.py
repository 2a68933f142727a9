"""Our own recordings, op by op and as whole steps, and the steps' published times on other GPUs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import permutations
from typing import Any, NamedTuple

from msgspec import structs

from fit.families import family_of
from fit.observations import Anchor, Observation, Run, favour_rare_ops, subsample
from fit.recordings import Recording, Sample, condense, read_recordings
from fit.sources.generated import with_generated_calls
from kerbitat.cost.kernel_groups import busy_us
from kerbitat.cost.kernel_names import describe_kernel
from kerbitat.gpus import Gpu, find
from kerbitat.ops import Part, Target, parts_of
from kerbitat.record.events import TRANSFER_KINDS
from measurements import data

Traces = dict[tuple[str, str], Recording]  # by campaign and workload
KernelSums = dict[tuple[str, str], float]  # of the steps that we have traced, by workload and GPU

_SUITES = ("hopper", "modern", "fp32-llm", "timm", "operators")

# These are chosen.
SHORTEST_KERNEL_US = 0.5
IMPORTANCE_EXPONENT = 0.6  # 0 gives every op the same say, and 1 its share of the step's time
_LEAST_RECORDING_WEIGHT = 0.1
_OPS_PER_RECORDING_WEIGHT = 25  # A recording's weight rises with its distinct ops, by 1 for this many, up to 1.
LEAST_PAIR_WEIGHT = 0.002
_WITHOUT_LAYOUT_DIVISOR = 3  # on the weight of an op's second observation, without its layout conversions
_SMALL_OP_SHARE = 0.002
# A step is used only if rules cover these shares of its ops' kernel time, and of all its kernel time.
_LEAST_SHARE_OF_OPS = 0.85
_LEAST_SHARE_OF_STEP = 0.7


class ModelledSample(NamedTuple):
    """A sample that a rule can price, with its parts and its time on the GPU that recorded it."""

    sample: Sample
    anchor: Anchor

    @property
    def total_us(self) -> float:
        return self.sample.runs * self.anchor.time_us


def observations(traces: Traces) -> list[Observation]:
    found: list[Observation] = []
    for dataset, recordings in (("sweep", read_sweeps()), ("traces", list(traces.values()))):
        single_ops = [one for recording in recordings for one in _single_ops(recording, dataset)]
        favour_rare_ops(single_ops)
        found += single_ops
    for source, target in same_workload_pairs(traces.values()):
        found += _op_pairs(source, target)

    cases_by_trace = defaultdict(list)
    for case in data.listed_cases():
        if case.suite in _SUITES:
            cases_by_trace[case.trace, case.workload].append(case)
    steps = data.steps_to_fit()
    kernel_sums_ms = {(step.workload, step.gpu): step.sustained_kernel_ms for step in reversed(steps) if step.kernels}
    for step in steps:
        if cases := cases_by_trace.get((step.campaign, step.workload)):
            found += _whole_steps(traces[step.campaign, step.workload], cases, step, kernel_sums_ms)
    return found


def read_traces() -> Traces:
    traces = {}
    for step in data.steps_to_fit():
        if step.trace_path.exists():
            recording = condense(data.read_trace(step.campaign, step.workload), step.workload)
            traces[step.campaign, step.workload] = with_generated_calls(recording)
    return traces


def read_sweeps() -> list[Recording]:
    """Those on a whole GPU."""
    return [recording for recording in read_all_sweeps() if not recording.sms]


@cache
def read_all_sweeps() -> list[Recording]:
    return [recording for path in sorted(data.SWEEPS.glob("*.json.xz")) for recording in read_recordings(path)]


def modelled_samples(recording: Recording) -> list[ModelledSample]:
    """Without their transfers, such as the count that `nonzero` reads back, which the op model does not price."""
    gpu = find(recording.gpu)
    target = Target(gpu, recording.settings, as_recorded=True)
    found = []
    for sample in recording.samples:
        parts = parts_of(sample.call, target)
        kernels = [kernel for kernel in sample.kernels if kernel.kind not in TRANSFER_KINDS]
        if parts and kernels:
            time_us = max(SHORTEST_KERNEL_US, busy_us(kernels))
            found.append(ModelledSample(structs.replace(sample, kernels=kernels), Anchor(gpu, parts, time_us)))
    return found


def parts_on(sample: Sample, recording: Recording, gpu: Gpu) -> tuple[Part, ...]:
    same_architecture = gpu.compute_capability == find(recording.gpu).compute_capability
    return parts_of(sample.call, Target(gpu, recording.settings, as_recorded=same_architecture)) or ()


def importance(samples: list[ModelledSample]) -> list[float]:
    """Weights between an op's share of its step, which is what a prediction feels, and an equal share."""
    weights = [sample.total_us**IMPORTANCE_EXPONENT for sample in samples]
    recording_weight = min(1.0, _LEAST_RECORDING_WEIGHT + len(samples) / _OPS_PER_RECORDING_WEIGHT)
    divisor = sum(weights) / recording_weight
    return [weight / divisor for weight in weights]


def same_workload_pairs(recordings: Iterable[Recording]) -> list[tuple[Recording, Recording]]:
    """One workload on two GPUs, each way round."""
    by_name = defaultdict(list)
    for recording in recordings:
        by_name[recording.name].append(recording)
    pairs = [pair for same in by_name.values() for pair in permutations(same, 2)]
    return [(source, target) for source, target in pairs if source.gpu != target.gpu]


def _single_ops(recording: Recording, dataset: str) -> Iterator[Observation]:
    samples = modelled_samples(recording)
    family = family_of(recording.name)
    for (sample, anchor), weight in zip(samples, importance(samples), strict=True):
        runs = [Run(anchor.parts)]
        launches = len(sample.kernels)
        yield Observation(dataset, anchor.gpu, runs, anchor.time_us, family=family, weight=weight, launches=launches)

        # Seeing the op without its layout conversions too tells the fit how the time divides.
        main_kernels = [kernel for kernel in sample.kernels if not describe_kernel(kernel.name).layout_conversion]
        main_parts = tuple(part for part in anchor.parts if part.network != "layout")
        if main_kernels and main_parts != anchor.parts:
            main_us = max(SHORTEST_KERNEL_US, busy_us(main_kernels))
            main_weight = weight / _WITHOUT_LAYOUT_DIVISOR
            yield Observation(dataset, anchor.gpu, [Run(main_parts)], main_us, family=family, weight=main_weight)


def _op_pairs(source: Recording, target: Recording) -> Iterator[Observation]:
    """The same op on two GPUs of one architecture shows how much of it waits for DRAM."""
    family = family_of(source.name)
    on_target_by_call = {sample.call: anchor for sample, anchor in modelled_samples(target)}
    samples = modelled_samples(source)
    for (sample, on_source), weight in zip(samples, importance(samples), strict=True):
        on_target = on_target_by_call.get(sample.call)
        if on_target and weight > LEAST_PAIR_WEIGHT:
            runs = [Run(on_target.parts, 1, on_source)]
            yield Observation("op pairs", on_target.gpu, runs, on_target.time_us, family=family, weight=weight)


def _kernel_time_us(samples: Iterable[Sample]) -> float:
    return sum(sample.runs * kernel.duration_us for sample in samples for kernel in sample.kernels)


def _whole_steps(
    recording: Recording, cases: list[data.ListedCase], step: data.Step, kernel_sums_ms: KernelSums
) -> Iterator[Observation]:
    """Each case twice: rescaled from the recording, and from its shapes alone."""
    samples = modelled_samples(recording)
    modelled_us = _kernel_time_us(sample for sample, _ in samples)
    in_ops_us = _kernel_time_us(recording.samples)
    in_step_us = 1e3 * step.kernel_sum_ms
    if modelled_us < _LEAST_SHARE_OF_OPS * in_ops_us or modelled_us < _LEAST_SHARE_OF_STEP * in_step_us:
        return

    scale_for_unmodelled = in_ops_us / modelled_us
    kept = subsample([sample.total_us for sample in samples], _SMALL_OP_SHARE)
    family = family_of(recording.name)
    recorded_us = scale_for_unmodelled * sum(sample.total_us for sample in samples)
    for case in cases:
        gpu = find(case.gpu)
        anchored_runs = []
        for position, scale in kept:
            sample, anchor = samples[position]
            times = sample.runs * scale * scale_for_unmodelled
            anchored_runs.append(Run(parts_on(sample, recording, gpu), times, anchor))

        # Where the kernels were timed on the target too, no op has to take up the time in which the GPU waited.
        if on_target_ms := kernel_sums_ms.get((case.workload, case.gpu)):
            anchored_us = recorded_us * on_target_ms / step.sustained_kernel_ms
            from_shapes_us = recorded_us * on_target_ms / step.kernel_sum_ms
            gaps_us = 0.0
        else:
            anchored_us = from_shapes_us = 1e3 * case.truth
            gaps_us = data.GAP_US * step.kernels

        shared: dict[str, Any] = {"name": step.campaign + step.workload, "family": family, "fixed_us": gaps_us}
        yield Observation(case.suite, gpu, anchored_runs, anchored_us, **shared)
        plain_runs = [run._replace(anchor=None) for run in anchored_runs]
        yield Observation(f"{case.suite} from shapes", gpu, plain_runs, from_shapes_us, **shared)
