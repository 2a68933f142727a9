"""The cost on other GPUs of kernels that were measured on one: each one's time, times the model's ratio."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerbitat.cost.by_name import known_bytes
from kerbitat.cost.costs import FALLBACK, MEASURED, Costs, Floats, Ints
from kerbitat.cost.kernel_groups import KernelGroup, KernelGroups, group_kernels
from kerbitat.cost.limitations import attention_notices, occupancy_notices, precision_notices, precisions_of
from kerbitat.cost.model.anchoring import anchor_to, anchored_times_us
from kerbitat.cost.model.fitted import model
from kerbitat.cost.model.network import NETWORKS
from kerbitat.cost.model.table import PartTable, groups_alike
from kerbitat.cost.transfers import transfer_ratio
from kerbitat.gpus import Gpu
from kerbitat.notices import Notice
from kerbitat.ops import FAMILIES, Target
from kerbitat.record import Call, Kernel, Profile, Settings
from kerbitat.record.events import SHORTEST_KERNEL_US


class WhatIf(NamedTuple):
    """How the step differs on the targets from the recorded one."""

    calls: Sequence[Call | None]  # for each kernel
    settings: Settings


class _Rescaled(NamedTuple):
    """Arrays are [G, groups]."""

    ratio: Floats  # of the target's time to the measured one
    memory_share: Floats
    tensor_cores: Floats
    flops: Floats
    nbytes: Floats


def cost_from_kernels(
    profile: Profile, indices: Sequence[int] | Ints, source: Gpu, gpus: Sequence[Gpu], what_if: WhatIf | None
) -> Costs:
    """One item for each chosen kernel. Collectives keep their time, since the links are not known here."""
    kernels = [profile.kernels[index] for index in np.asarray(indices).tolist()]
    recorded_on = Target(source, profile.settings, as_recorded=True)
    groups = group_kernels(profile, kernels, what_if.calls if what_if else None, recorded_on)
    rescaled = _rescale(groups, recorded_on, gpus, what_if.settings if what_if else profile.settings)

    # Some runs of an op take longer when the clock dips. That says nothing of a GPU of another architecture.
    rescaled.ratio[[not _is_same_architecture(gpu, source) for gpu in gpus]] /= groups.mean_over_median
    families = np.array([group.family for group in groups.recorded])
    for number in np.flatnonzero(np.isin(families, ("transfer", "communication"))):
        kernel = groups.recorded[number].kernel
        rescaled.ratio[:, number] = [transfer_ratio(kernel, groups.median_us[number], source, gpu) for gpu in gpus]
        rescaled.memory_share[:, number] = 0.0
        rescaled.tensor_cores[:, number] = 0.0

    has_shapes = np.array([group.call is not None for group in groups.recorded])
    counted_bytes = np.array([known_bytes(group.kernel) for group in groups.recorded], dtype=float)
    is_guessed = ~has_shapes & (counted_bytes == 0) & (families == "other")

    group = groups.group_of_kernel
    duration_us = np.maximum([kernel.duration_us for kernel in kernels], SHORTEST_KERNEL_US)
    share_of_run = duration_us / np.bincount(group, duration_us)[group] * groups.run_count[group]
    # Kernels' names tell only the recorded precision.
    named_kernels = [] if what_if else list({kernel.name: kernel for kernel in kernels}.values())
    return Costs(
        time_us=rescaled.ratio[:, group] * duration_us,
        memory_share=rescaled.memory_share[:, group],
        launches=np.broadcast_to(1.0, (len(gpus), len(kernels))),
        tensor_cores=rescaled.tensor_cores[:, group] > 0,
        flops=_by_kernel(np.where(has_shapes, rescaled.flops, 0.0), group, share_of_run),
        nbytes=_by_kernel(np.where(has_shapes, rescaled.nbytes, counted_bytes), group, share_of_run),
        family=np.array([FAMILIES.index(family) for family in families], dtype=int)[group],
        basis=np.where(is_guessed, FALLBACK, MEASURED)[group],
        op_number=group,
        notices=_notices(groups.changed, named_kernels, recorded_on, gpus),
    )


def _is_same_architecture(gpu: Gpu, source: Gpu) -> bool:
    return gpu.compute_capability == source.compute_capability


def _by_kernel(work: Floats, group: Ints, share_of_run: Floats) -> Floats:
    """[G, groups] to [G, kernels]. The GPUs mostly do the same work, and then share one row."""
    is_alike = (work == work[0]).all()
    rows = work[:1] if is_alike else work
    return np.broadcast_to(rows[:, group] * share_of_run, (len(work), len(group)))


def _rescale(groups: KernelGroups, recorded_on: Target, gpus: Sequence[Gpu], settings: Settings) -> _Rescaled:
    source = recorded_on.gpu
    measured_us = groups.median_us.tolist()
    pairs = list(zip(groups.recorded, groups.changed, strict=True))
    keeps_dtype = np.array([old.dtype == new.dtype for old, new in pairs])
    may_differ = [number for number, (old, new) in enumerate(pairs) if new is not old or new.depends_on_gpu]

    table = PartTable()
    source_rows = [
        table.add(group.parts(time_us, source, recorded_on))
        for group, time_us in zip(groups.recorded, measured_us, strict=True)
    ]
    targets = []
    for alike in groups_alike(gpus):
        keeps_kernels = keeps_dtype & _is_same_architecture(alike.gpus[0], source)
        rows = list(source_rows)
        for number in may_differ:
            target = Target(alike.gpus[0], settings, as_recorded=bool(keeps_kernels[number]))
            rows[number] = table.add(groups.changed[number].parts(measured_us[number], source, target))
        targets.append((alike, keeps_kernels, rows))

    parameters = model().parameters
    network = table.network[[rows[0] for rows in source_rows]]
    on_source = table.price(source_rows, [source]).rooflines
    anchor = anchor_to(on_source, np.log(groups.median_us)[None], parameters["anchor.doubt"][network], np)

    ratio, memory_share, tensor_cores, flops, nbytes = np.zeros((5, len(gpus), len(pairs)))
    for alike, keeps_kernels, rows in targets:
        priced = table.price(rows, alike.gpus)
        # A kernel known only by its name is all measurement: there is no estimate to fall back towards.
        carries_all = keeps_kernels | (network == NETWORKS.index("kernel"))
        carried = np.where(carries_all[:, None], 1.0, parameters["anchor.carried"][network])
        terms_us = anchored_times_us(priced.rooflines, anchor, carried, np)
        total_us = sum(terms_us)
        ratio[alike.positions] = total_us / groups.median_us
        memory_share[alike.positions] = terms_us.dram / total_us
        tensor_cores[alike.positions] = priced.tensor_cores
        flops[alike.positions] = priced.flops
        nbytes[alike.positions] = priced.nbytes
    return _Rescaled(ratio, memory_share, tensor_cores, flops, nbytes)


def _notices(
    groups: list[KernelGroup], named_kernels: list[Kernel], recorded_on: Target, gpus: Sequence[Gpu]
) -> list[list[Notice]]:
    calls = [group.call for group in groups if group.call]
    shapeless_kernels = [group.kernel for group in groups if not group.call]
    precisions = precisions_of(calls, named_kernels)
    notices: list[list[Notice]] = [[] for _ in gpus]
    for alike in groups_alike(gpus):
        is_same = _is_same_architecture(alike.gpus[0], recorded_on.gpu)
        about_attention = attention_notices(calls, Target(alike.gpus[0], recorded_on.settings, is_same), alike.gpus)
        for position, gpu, more in zip(alike.positions, alike.gpus, about_attention, strict=True):
            about_occupancy = [] if is_same else occupancy_notices(shapeless_kernels, gpu)
            notices[position] = precision_notices(precisions, gpu) + more + about_occupancy
    return notices
