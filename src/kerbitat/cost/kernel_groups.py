"""Sorts recorded kernels into groups that are each priced once."""

from collections.abc import Sequence
from math import log2
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from kerbitat.cost.by_name import known_bytes, part_by_name
from kerbitat.cost.costs import Floats, Ints
from kerbitat.cost.kernel_names import describe_kernel
from kerbitat.gpus import Gpu
from kerbitat.ops import LIBRARY_FAMILIES, Part, Target, depends_on_gpu, family_of, parts_of
from kerbitat.record import Call, Kernel, Profile
from kerbitat.record.events import SHORTEST_KERNEL_US, TRANSFER_KINDS, any_running_us

_DURATION_BINS_PER_DOUBLING = 3
_MOST_RUNS_SAMPLED = 16  # These tell a group's times well enough, since only ratios are taken from them.


class KernelGroup(NamedTuple):
    """The runs of a call, or failing that the runs of a kernel that took about as long."""

    call: Call | None
    kernel: Kernel  # the first of them

    @property
    def family(self) -> str:
        if self.call:
            return family_of(self.call) or "other"
        if self.kernel.kind != "kernel":
            return "transfer" if self.kernel.kind in TRANSFER_KINDS else "copy"
        return "communication" if self.kernel.collective else describe_kernel(self.kernel.name).family

    @property
    def depends_on_gpu(self) -> bool:
        if self.call:
            return depends_on_gpu(self.call)
        return describe_kernel(self.kernel.name).family in LIBRARY_FAMILIES

    @property
    def dtype(self) -> str:
        first = self.call.tensor(0) if self.call else None
        return first.dtype if first else ""

    def parts(self, duration_us: float, source: Gpu, target: Target) -> tuple[Part, ...]:
        from_shapes = parts_of(self.call, target) if self.call else None
        return from_shapes or (part_by_name(self.kernel, duration_us, source, target),)


class KernelGroups(NamedTuple):
    recorded: list[KernelGroup]
    changed: list[KernelGroup]  # the same objects, except where a what-if has changed the call
    group_of_kernel: Ints
    run_count: Floats
    median_us: Floats  # of one run
    mean_over_median: Floats  # above 1 where the clock dipped during some runs


def busy_us(kernels: Sequence[Kernel]) -> float:
    """The time that one op's kernels keep the GPU busy. cuDNN overlaps them on streams of its own."""
    if len({kernel.stream for kernel in kernels}) == 1:
        return sum(kernel.duration_us for kernel in kernels)
    return any_running_us(kernels)


def _has_rule(call: Call, source: Target) -> bool:
    """Shapes without types say less than a kernel's name does."""
    first = call.tensor(0)
    is_untyped = first is not None and not first.dtype and len(call.tensors[0]) == 1
    return not is_untyped and bool(parts_of(call, source))


def group_kernels(
    profile: Profile, kernels: list[Kernel], changed_calls: Sequence[Call | None] | None, source: Target
) -> KernelGroups:
    has_rule: dict[int, bool] = {}  # by the call's index
    numbers: dict[object, int] = {}
    recorded: list[KernelGroup] = []
    changed: list[KernelGroup] = []
    runs_by_group: list[dict[int, list[Kernel]]] = []
    group_of_kernel = []
    for position, kernel in enumerate(kernels):
        call = new_call = None
        if kernel.op >= 0 and not (kernel.kind in TRANSFER_KINDS or kernel.collective or kernel.counters):
            index = profile.ops[kernel.op].call
            if index not in has_rule:
                has_rule[index] = _has_rule(profile.calls[index], source)
            call = profile.calls[index] if has_rule[index] else None

        if call:
            new_call = changed_calls[position] if changed_calls else call
            key: object = call, new_call
        else:
            duration_bin = round(_DURATION_BINS_PER_DOUBLING * log2(kernel.duration_us + 1))
            key = kernel.name, kernel.grid, known_bytes(kernel), duration_bin
        number = numbers.setdefault(key, len(numbers))
        if number == len(recorded):
            recorded.append(KernelGroup(call, kernel))
            changed.append(recorded[-1] if new_call == call else KernelGroup(new_call, kernel))
            runs_by_group.append({})
        runs_by_group[number].setdefault(kernel.op if call else position, []).append(kernel)
        group_of_kernel.append(number)

    samples_us = [_sample_us(list(runs.values())) for runs in runs_by_group]
    median_us = np.maximum(list(map(median, samples_us)), SHORTEST_KERNEL_US)
    mean_us = np.maximum(list(map(fmean, samples_us)), SHORTEST_KERNEL_US)
    return KernelGroups(
        recorded,
        changed,
        group_of_kernel=np.array(group_of_kernel, dtype=int),
        run_count=np.array(list(map(len, runs_by_group)), dtype=float),
        median_us=median_us,
        mean_over_median=np.maximum(mean_us / median_us, 1.0),
    )


def _sample_us(runs: list[list[Kernel]]) -> list[float]:
    return list(map(busy_us, runs[:: 1 + len(runs) // _MOST_RUNS_SAMPLED]))
