"""Lessons for the network that sees only a kernel's name, launch and duration.

Few kernels were timed on two GPUs. So the fitted model, which sees the op's shapes too, says what each recorded
kernel would take elsewhere, and the network learns to say the same without them.
"""

import random
from collections.abc import Iterator

import numpy as np
from msgspec import structs

from fit.families import family_of
from fit.observations import Anchor, Observation, Run
from fit.recordings import Recording, Sample
from fit.sources.recorded import importance, parts_on, shaped, twins
from fit.training import Arrays, errors_of
from kerbitat.cost.by_name import part_by_name
from kerbitat.cost.kernel_groups import busy_us
from kerbitat.cost.kernel_names import describe_kernel
from kerbitat.gpus import Gpu, find, shipped
from kerbitat.ops import Part, Target

_LESSONS = 24_000


def _nameless(part: Part) -> Part:
    return part._replace(features=tuple(pair for pair in part.features if not pair[0].startswith("word ")))


def _runs(sample: Sample, recording: Recording, scale: float, source: Gpu, target: Gpu, named: bool) -> list[Run]:
    """`scale` turns recorded durations into the source's. Without `named`, the kernels are like ones never seen."""
    runs = []
    for kernel in sample.kernels:
        duration = max(0.5, kernel.duration_us * scale)
        here, there = (part_by_name(kernel, duration, source, Target(g, recording.settings)) for g in (source, target))
        here, there = (here, there) if named else (_nameless(here), _nameless(there))
        runs.append(Run((there,), 1, Anchor(source, (here,), duration)))
    return runs


def _counted(sample: Sample, anchor: Anchor) -> Sample:
    """As Nsight Compute would show it, where the shapes leave no doubt about its DRAM traffic."""
    nbytes = sum(part.nbytes * part.repeats for part in anchor.parts)
    if len(sample.kernels) > 1 or nbytes < 2 * anchor.gpu.l2_mb * 2**20:
        return sample
    return Sample(sample.call, sample.runs, [structs.replace(sample.kernels[0], counters={"dram_bytes": nbytes})])


def _could_run(sample: Sample, gpu: Gpu) -> bool:
    traits = [describe_kernel(kernel.name) for kernel in sample.kernels]
    return all(not t.tensor_cores or getattr(gpu, f"{t.precision}_tflops", gpu.bf16_tflops) for t in traits)


def _is_simple(sample: Sample) -> bool:
    return len(sample.kernels) <= 10 and all(kernel.kind not in ("h2d", "d2h") for kernel in sample.kernels)


def _taught(recordings: list[Recording], parameters: Arrays, rng: random.Random) -> Iterator[Observation]:
    pool, weights = [], []
    for recording in recordings:
        samples = [pair for pair in shaped(recording) if _is_simple(pair[0])]
        pool += [(recording, *pair) for pair in samples]
        weights += importance(samples)
    gpus = [gpu for gpu in shipped() if gpu.compute_capability >= (6, 0)]
    architectures = [gpu.compute_capability for gpu in gpus]
    evenly = [architectures.count(capability) ** -0.7 for capability in architectures]
    lessons, questions = [], []
    for recording, sample, anchor in rng.choices(pool, weights, k=_LESSONS):
        source, target = rng.choices(gpus, evenly, k=2)
        source = source if rng.random() < 0.65 and _could_run(sample, source) else anchor.gpu
        lessons.append((recording, sample, anchor, source, target))
        questions += [
            Observation("kernels", g, [Run(parts_on(sample, recording, g), 1, anchor)], 1.0) for g in (source, target)
        ]
    answers = np.exp(errors_of(questions, parameters)).reshape(-1, 2).tolist()
    for (recording, sample, anchor, source, target), (here_us, there_us) in zip(lessons, answers, strict=True):
        sample = _counted(sample, anchor) if rng.random() < 0.25 else sample
        runs = _runs(sample, recording, here_us / anchor.time_us, source, target, named=rng.random() < 0.7)
        time_us = there_us / here_us * sum(run.anchor.time_us for run in runs if run.anchor)
        yield Observation("kernels", target, runs, time_us, family=family_of(recording.name))


def _measured(source: Recording, target: Recording) -> Iterator[Observation]:
    """These include kernels that no rule covers, such as those of torch.compile."""
    there = {sample.call: sum(kernel.duration_us for kernel in sample.kernels) for sample in target.samples}
    total = sum(sample.runs * busy_us(sample.kernels) for sample in source.samples)
    for sample in source.samples:
        share = sample.runs * busy_us(sample.kernels) / total
        if there.get(sample.call) and share > 0.002 and _is_simple(sample):
            runs = _runs(sample, source, 1.0, find(source.gpu), find(target.gpu), named=True)
            yield Observation(
                "kernel pairs", find(target.gpu), runs, there[sample.call], "", family_of(source.name), share**0.6
            )


def observations(recordings: list[Recording], parameters: Arrays) -> list[Observation]:
    pairs = [o for source, target in twins(recordings) for o in _measured(source, target)]
    return [*_taught(recordings, parameters, random.Random(0)), *pairs]
