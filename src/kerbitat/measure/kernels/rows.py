"""The metrics of one kernel, over all its launches."""

from collections import defaultdict
from collections.abc import Callable
from math import prod
from typing import Literal, NamedTuple

from kerbitat import gpus
from kerbitat.cost import FAMILIES, price_kernels
from kerbitat.cost.kernel_names import describe_kernel
from kerbitat.measure.kernels.bound import Load, bound_of, peak_tflops
from kerbitat.measure.kernels.results import KernelRow
from kerbitat.ops import LIBRARY_FAMILIES
from kerbitat.record import Kernel, Profile

_MOST_OF_OP = 0.8


class Launch(NamedTuple):
    """A kernel with its part of its op's work; zero where shapes do not tell."""

    kernel: Kernel
    flops: float = 0.0
    nbytes: float = 0.0
    of_library_op: bool = False  # of a GEMM, convolution, attention or RNN
    share_of_op: float = 1.0  # of the time of all its op's kernels


def with_work(profile: Profile, gpu: gpus.Gpu | None) -> list[Launch]:
    if gpu is None:
        return [Launch(kernel) for kernel in profile.kernels]
    costs = price_kernels(profile, range(len(profile.kernels)), gpu, [gpu])
    of_library_op = [FAMILIES[family] in LIBRARY_FAMILIES for family in costs.family.tolist()]
    op_us: dict[int, float] = defaultdict(float)
    for kernel in profile.kernels:
        op_us[kernel.op] += kernel.duration_us
    shares = [kernel.duration_us / (op_us[kernel.op] or 1.0) for kernel in profile.kernels]
    return list(map(Launch, profile.kernels, costs.flops[0].tolist(), costs.nbytes[0].tolist(), of_library_op, shares))


def _mean(group: list[Launch], value: Callable[[Launch], float | None]) -> float | None:
    """Weighted by time, over the launches that have the value."""
    pairs = [(found, launch.kernel.duration_us) for launch in group if (found := value(launch)) is not None]
    time_us = sum(duration for _, duration in pairs)
    return sum(found * duration for found, duration in pairs) / time_us if time_us else None


def _counter(group: list[Launch], name: str) -> float | None:
    return _mean(group, lambda launch: (launch.kernel.counters or {}).get(name))


def _per_us(group: list[Launch], amount: Callable[[Launch], float | None]) -> float | None:
    timed = [launch for launch in group if launch.kernel.duration_us]
    return _mean(timed, lambda launch: None if (it := amount(launch)) is None else it / launch.kernel.duration_us)


def _traffic(group: list[Launch], is_helper: bool) -> tuple[float | None, Literal["counters", "shapes", "copy"] | None]:
    """GB/s, and where the bytes are known from."""
    first = group[0].kernel
    if (rate := _per_us(group, lambda launch: (launch.kernel.counters or {}).get("dram_bytes"))) is not None:
        return rate / 1e3, "counters"
    if rate := _per_us(group, lambda launch: launch.kernel.nbytes or None):
        return rate / 1e3 * (2 if first.kind == "d2d" else 1), "copy"  # DRAM is read and written
    if not is_helper and (rate := _per_us(group, lambda launch: launch.nbytes or None)):
        return rate / 1e3, "shapes"
    return None, None


def row_of(profile: Profile, group: list[Launch], gpu: gpus.Gpu | None, all_us: float) -> KernelRow:
    kernels = [launch.kernel for launch in group]
    durations = [kernel.duration_us for kernel in kernels]
    total_us, first = sum(durations), kernels[0]
    by_op: dict[str, float] = defaultdict(float)
    by_configuration: dict[tuple[tuple[int, int, int], tuple[int, int, int], int, int], float] = defaultdict(float)
    for kernel in kernels:
        by_configuration[kernel.grid, kernel.block, kernel.registers, kernel.shared_bytes] += kernel.duration_us
        if kernel.op >= 0:
            by_op[profile.calls[profile.ops[kernel.op].call].name] += kernel.duration_us
    grid, block, registers, shared_bytes = max(by_configuration, key=by_configuration.__getitem__)
    configured = prod(grid) > 0 and prod(block) > 0
    resources = (prod(block), registers, shared_bytes)
    occupancy = gpus.occupancy(gpu, *resources) if gpu and configured else None

    traits = describe_kernel(first.name)
    is_kernel, over_link = first.kind == "kernel", bool(first.collective) or first.kind in ("h2d", "d2h", "p2p")
    # The op's bytes and FLOPs say nothing of a kernel that only prepares its operands, or sums up partial results.
    assists = group[0].of_library_op and traits.family not in (*LIBRARY_FAMILIES, "other")
    is_helper = traits.layout_conversion or assists or not is_kernel
    bandwidth, bytes_from = _traffic(group, is_helper)
    bandwidth_share = bandwidth / gpu.bandwidth_gb_s if gpu and bandwidth is not None and not over_link else None
    flops_per_us = None if is_helper else _per_us(group, lambda launch: launch.flops or None)
    compute_share = _counter(group, "compute_share")
    counted = Load(compute_share, _counter(group, "memory_share") or _counter(group, "dram_share"))
    if counted.memory is None and bytes_from == "counters":
        counted = Load(compute_share, bandwidth_share)
    estimated = Load(None, None)
    # The passes of a normalisation each read the whole tensor, so the op's mean rate says little of one of them.
    one_pass = group[0].of_library_op or (_mean(group, lambda launch: launch.share_of_op) or 0.0) > _MOST_OF_OP
    if gpu and bytes_from == "shapes" and one_pass:
        estimated = Load((flops_per_us or 0.0) / 1e6 / peak_tflops(traits, gpu), bandwidth_share)
    waves = gpus.waves(gpu, prod(grid), *resources) if gpu and configured else None
    bound, bound_from = bound_of(first, total_us / len(kernels), waves, counted, estimated)
    dram_bytes = [k.counters["dram_bytes"] for k in kernels if k.counters and "dram_bytes" in k.counters]
    return KernelRow(
        name=traits.readable if is_kernel else first.name,
        full_name=first.name,
        kind=first.kind,
        family=traits.family if is_kernel else "transfer" if over_link else "copy",
        op=max(by_op, key=by_op.__getitem__, default=None),
        calls=len(kernels),
        total_ms=total_us / 1e3,
        time_share=total_us / all_us if all_us else 0.0,
        mean_us=total_us / len(kernels),
        min_us=min(durations),
        max_us=max(durations),
        bound=bound,
        bound_from=bound_from,
        bandwidth_gb_s=bandwidth,
        bandwidth_share=bandwidth_share,
        bytes_from=bytes_from,
        tflops=flops_per_us / 1e6 if flops_per_us else None,
        grid=grid if configured else None,
        block=block if configured else None,
        registers=registers if configured else None,
        shared_bytes=shared_bytes if configured else None,
        occupancy=occupancy.fraction if occupancy else None,
        occupancy_limiter=occupancy.limiter if occupancy else None,
        waves=waves,
        dram_bytes=sum(dram_bytes) / len(dram_bytes) if dram_bytes else None,
        compute_share=compute_share,
        shared_memory_share=_counter(group, "shared_share"),
        achieved_occupancy=_counter(group, "achieved_occupancy"),
        eligible_warps=_counter(group, "eligible_warps"),
    )
