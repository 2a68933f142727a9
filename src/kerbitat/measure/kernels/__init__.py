"""The first metrics to look at, for each kernel of a recording."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from kerbitat import gpus
from kerbitat.errors import InputError
from kerbitat.measure.kernels.results import KernelReport
from kerbitat.measure.kernels.rows import Launch, row_of, with_work
from kerbitat.notices import NoticeKind, Weight, texts
from kerbitat.record import Kernel, Profile
from kerbitat.record.selection import Selection, count_events, narrow, select

_NO_GPU = NoticeKind("kernel_metrics_need_gpu", Weight.REMARK, "Occupancy, waves and bounds need to know the GPU.")


def inspect_kernels(
    profile: Profile,
    *,
    kernels: str | Iterable[str] | None = None,
    region: str | None = None,
    launches: str | None = None,
    step: int | str | None = None,
    device: int | None = None,
) -> KernelReport:
    """A row of metrics for each kernel, copy and memset, the most time first.

    `step` (from 0) and `device` choose a part of the recording, `region` a named range in that, `kernels` the names
    that hold one of these patterns, and `launches` a range such as "20-25" (from 1) of what is left.
    """
    if not profile.kernels:
        why = "a dry run launches none" if profile.origin == "dry" else " ".join(profile.warnings) or "none ran"
        raise InputError(f"{profile.name} holds no kernels: {why.rstrip('.')}. Record the step on a GPU.")
    part = replace(profile, kernels=_in_step(profile, _on_device(profile, device), step))
    selection = select(None, kernels, region, launches)
    chosen = narrow(part, selection)
    if not chosen.kernels:
        raise InputError(chosen.warnings[-1])

    gpu = gpus.find(profile.gpu) if profile.gpu else None
    wanted = set(map(id, chosen.kernels))
    by_name: dict[tuple[str, str], list[Launch]] = defaultdict(list)
    for launch in with_work(part, gpu):  # all of them, since an op's work is shared among its kernels
        if id(launch.kernel) in wanted:
            by_name[launch.kernel.name, launch.kernel.kind].append(launch)
    all_us = sum(kernel.duration_us for kernel in chosen.kernels)
    rows = [row_of(profile, group, gpu, all_us) for group in by_name.values()]
    return KernelReport(
        source=profile.name,
        gpu=gpu.name if gpu else None,
        selection=_describe(profile, selection, step, device),
        kernel_count=chosen.kernel_count,
        kernel_sum_ms=chosen.kernel_sum_ms,
        kernels=sorted(rows, key=lambda row: -row.total_ms),
        events=count_events(profile),
        warnings=texts(profile.all_notices() + ([] if gpu else [_NO_GPU()])),
    )


def _on_device(profile: Profile, device: int | None) -> list[Kernel]:
    kept = [kernel for kernel in profile.kernels if device in (None, kernel.device)]
    if not kept:
        present = ", ".join(map(str, sorted({kernel.device for kernel in profile.kernels})))
        raise InputError(f"Device {device} did no work in this recording. Choose from {present}.")
    return kept


def _in_step(profile: Profile, kernels: list[Kernel], step: int | str | None) -> list[Kernel]:
    count = len(profile.steps) or 1
    if step is None or step == "all" or (step == 0 and not profile.steps):
        return kernels
    if not isinstance(step, int) or not 0 <= step < count:
        raise InputError(f"There is no step {step}: the recording has {count}, counted from 0. Choose one, or all.")
    mark = profile.steps[step]
    kept = [kernel for kernel in kernels if 0 <= profile.launched_us(kernel) - mark.start_us < mark.duration_us]
    if not kept:
        raise InputError(f"Step {step} has no GPU work on that device. Choose another step or device.")
    return kept


def _describe(profile: Profile, selection: Selection, step: int | str | None, device: int | None) -> str:
    span = selection.launches
    words = [
        f"Launches {span.first:,} to {f'{span.last:,}' if span.last else 'the last'}" if span else "All launches",
        f"of kernels matching {' or '.join(map(repr, selection.patterns))}" if selection.patterns else "",
        f"under {selection.region!r}" if selection.region else "",
        f"in {len(profile.steps):,} steps" if len(profile.steps) > 1 and not isinstance(step, int) else "",
        f"in step {step}" if isinstance(step, int) else "",
        f"on device {device}" if device is not None else "",
    ]
    return " ".join(filter(None, words)) + "."
