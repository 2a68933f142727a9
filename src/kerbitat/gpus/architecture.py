"""The limits and rates of one SM, by compute capability, and how many blocks of a kernel they let run at once."""

from functools import cache, lru_cache
from typing import Literal

import msgspec

from kerbitat.gpus.reading import shipped_entries
from kerbitat.gpus.spec import Gpu

Limiter = Literal["warps", "registers", "shared memory", "blocks"]

_WARP = 32
_BLOCK_THREADS = 1024
_REGISTER_UNIT = 256  # a warp is given registers in multiples of this
_WARPS_CHECKED_TOGETHER = 4  # a block is admitted as if it had a multiple of this many warps


class Architecture(msgspec.Struct, frozen=True, kw_only=True, cache_hash=True):
    """What one SM holds at most, and where a field says so, one block or one thread."""

    compute_capability: tuple[int, int]
    name: str
    # The groups of architectures whose kernels behave alike, the narrowest last. The cost model has a shift for each,
    # so that a GPU that was never measured borrows from its relatives. A new group needs a refit.
    kernel_groups: tuple[str, ...]
    fp32_flops_per_cycle: int  # of one SM, at the architecture's full rate
    half_flops_per_cycle: int
    process_nm: int  # An older process spends more energy on each FLOP.
    stacked_memory: bool = False  # HBM
    threads: int
    blocks: int
    shared_kib: int
    block_shared_kib: int  # for a kernel that has opted in to more than 48 KiB
    reserved_shared_bytes: int = 1024  # what the driver adds to each block
    shared_unit_bytes: int = 128
    registers: int = 65536
    block_registers: int = 65536
    thread_registers: int = 256
    partitions: int = 4  # each has its own share of the registers, and a warp lives in one


class Occupancy(msgspec.Struct, frozen=True):
    """How much of a kernel one SM runs at once. Zero blocks mean that the kernel cannot launch on this GPU."""

    blocks_per_sm: int
    warps_per_sm: int
    fraction: float  # of the warps that an SM can hold
    limiter: Limiter


@cache
def architectures() -> list[Architecture]:
    return msgspec.convert(shipped_entries("architectures.toml", "architecture"), list[Architecture])


@cache
def architecture(compute_capability: tuple[int, int]) -> Architecture:
    """The architecture with this compute capability, or else the newest one before it."""
    known = architectures()
    return next((entry for entry in reversed(known) if entry.compute_capability <= compute_capability), known[0])


def occupancy(gpu: Gpu, threads: int, registers: int = 0, shared_bytes: int = 0) -> Occupancy:
    """The theoretical occupancy of blocks of `threads` threads, with `registers` each and `shared_bytes` together.

    It assumes that the kernel prefers shared memory to L1 cache, and ignores thread-block clusters and named barriers.
    """
    return _occupancy(gpu.compute_capability, max(threads, 1), max(registers, 0), max(shared_bytes, 0))


def waves(gpu: Gpu, blocks: int, threads: int, registers: int = 0, shared_bytes: int = 0) -> float:
    """How many times a grid fills the GPU. A kernel that cannot launch there counts as one block on each SM."""
    return blocks / (gpu.sms * max(occupancy(gpu, threads, registers, shared_bytes).blocks_per_sm, 1))


@lru_cache(maxsize=1 << 16)
def _occupancy(compute_capability: tuple[int, int], threads: int, registers: int, shared_bytes: int) -> Occupancy:
    sm = architecture(compute_capability)
    warps = _round_up(threads, _WARP) // _WARP
    limits: dict[Limiter, int] = {"warps": sm.threads // _WARP // warps if threads <= _BLOCK_THREADS else 0}
    limits["blocks"] = sm.blocks
    if registers:
        limits["registers"] = _blocks_by_registers(sm, warps, registers)
    if shared_bytes:
        limits["shared memory"] = _blocks_by_shared_memory(sm, shared_bytes)
    limiter = min(limits, key=limits.__getitem__)
    resident = limits[limiter] * warps
    return Occupancy(limits[limiter], resident, resident * _WARP / sm.threads, limiter)


def _blocks_by_registers(sm: Architecture, warps: int, registers: int) -> int:
    per_warp = _round_up(registers * _WARP, _REGISTER_UNIT)
    if registers > sm.thread_registers or per_warp * _round_up(warps, _WARPS_CHECKED_TOGETHER) > sm.block_registers:
        return 0
    return sm.registers // sm.partitions // per_warp * sm.partitions // warps


def _blocks_by_shared_memory(sm: Architecture, shared_bytes: int) -> int:
    if shared_bytes > sm.block_shared_kib * 1024:
        return 0
    return sm.shared_kib * 1024 // _round_up(shared_bytes + sm.reserved_shared_bytes, sm.shared_unit_bytes)


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
