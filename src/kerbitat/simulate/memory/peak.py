"""A step's peak memory on a GPU, as `torch.cuda.max_memory_allocated()` would report it, and whether it fits."""

from collections import Counter, defaultdict
from typing import NamedTuple
from weakref import finalize

import numpy as np
from msgspec import Struct

from kerbitat.gpus.spec import Gpu
from kerbitat.record import DTYPE_BYTES, Profile
from kerbitat.simulate.from_trace.steps import ints
from kerbitat.simulate.memory.allocator import MIB, Allocator, Block
from kerbitat.simulate.memory.workspaces import blas_workspaces, kept_for_backward, scratch_bytes

_PRECISION_BYTES = {"fp32": 4, "tf32": 4, "fp16": 2, "bf16": 2}
_USUAL_RESERVE = 0.04


class MemoryUse(Struct, frozen=True):
    peak_bytes: int
    bytes_by_kind: dict[str, int]  # at the peak, by `Category`; empty where the recording does not tell
    needed_bytes: int  # with the allocator's reserve and the CUDA context
    fits: bool


class _Request(NamedTuple):
    nbytes: int
    category: str
    first_op: int
    last_op: int


def context_bytes(gpu: Gpu) -> int:
    """What the driver and the libraries' code take. Each SM's share is the stack of its threads.

    On an H200 this was 738 MiB, in the mean over 15 processes that each ran a model.
    """
    return 340 * MIB + 3 * MIB * gpu.sms


def fits(peak_bytes: float, gpu: Gpu) -> bool:
    """For a peak that is known only as a number, allowing for the usual reserve and for the CUDA context."""
    return _use(round(peak_bytes), {}, peak_bytes * (1 + _USUAL_RESERVE), gpu).fits


def _use(peak_bytes: int, by_kind: dict[str, int], reserved_bytes: float, gpu: Gpu) -> MemoryUse:
    needed = round(reserved_bytes) + context_bytes(gpu)
    return MemoryUse(peak_bytes, by_kind, needed, needed <= gpu.memory_bytes)


def peak_memory(profile: Profile, gpu: Gpu, batch_scale: float = 1.0, precision: str | None = None) -> MemoryUse | None:
    """None where the profile does not tell. `precision` (fp32, tf32, fp16 or bf16) changes the activations alone."""
    if profile.allocations:
        return _use(*_dry_peak(profile, gpu, batch_scale, precision), gpu)
    if profile.peak_memory_bytes is None:
        return None
    peak = profile.peak_memory_bytes
    scale = batch_scale * _recorded_narrowing(profile, precision)
    if scale != 1:
        if profile.resident_bytes is None:
            return None
        peak = round(profile.resident_bytes + (peak - profile.resident_bytes) * scale)
    return _use(peak, {}, peak * (1 + _USUAL_RESERVE), gpu)


def storage_peak_bytes(profile: Profile) -> float:
    """The peak of a dry run's storages alone, with no workspaces and no allocator."""
    moments = len(profile.ops) + 2
    first, last, nbytes = (ints(profile.allocations, field) for field in ("first_op", "last_op", "nbytes"))
    born = np.bincount(first + 1, nbytes, moments)
    freed = np.bincount(last[last >= 0] + 2, nbytes[last >= 0], moments)
    return float(np.cumsum(born - freed).max())


def _recorded_narrowing(profile: Profile, precision: str | None) -> float:
    if precision is None:
        return 1.0
    types = Counter(t.dtype for call in profile.calls for group in call.tensors for t in group if len(t.shape) > 2)
    half = types["float16"] + types["bfloat16"]
    return _PRECISION_BYTES[precision] / (2 if half > types["float32"] / 4 else 4)


def _storages(profile: Profile, batch_scale: float, precision: str | None) -> list[_Request]:
    """Autocast keeps some activations in fp32, so going down from fp32 is optimistic and going up is not."""
    width = _PRECISION_BYTES[precision] if precision else None
    halved = any(a.batched and a.dtype in ("float16", "bfloat16") for a in profile.allocations)
    changing = ("float16", "bfloat16") if halved else ("float32",)
    requests = []
    for a in profile.allocations:
        scale = batch_scale if a.batched else 1.0
        if width and a.batched and a.first_op >= 0 and a.dtype in changing:
            scale *= width / DTYPE_BYTES[a.dtype]
        requests.append(_Request(round(a.nbytes * scale), a.category, a.first_op, a.last_op))
    return requests


def _workspaces(profile: Profile, gpu: Gpu, batch_scale: float) -> list[_Request]:
    scratch = [round(scratch_bytes(call, gpu, profile.settings) * batch_scale) for call in profile.calls]
    kept = [round(kept_for_backward(call, gpu) * batch_scale) for call in profile.calls]
    blas = [blas_workspaces(call, gpu) for call in profile.calls]
    # What an op keeps for backward is freed with its last output, which only backward reads.
    freed = {a.first_op: a.last_op for a in profile.allocations} if any(kept) else {}
    requests, permanent = [], {}
    for index, op in enumerate(profile.ops):
        if kept[op.call]:
            requests.append(_Request(kept[op.call], "activations", index, freed.get(index, index)))
        if scratch[op.call]:
            requests.append(_Request(scratch[op.call], "temporaries", index, index))
        for library, nbytes in blas[op.call].items():
            permanent[library, op.phase == "backward"] = nbytes  # Backward runs on a thread of its own.
    return requests + [_Request(nbytes, "temporaries", -1, -1) for nbytes in permanent.values()]


_Peak = tuple[int, dict[str, int], int]
_PEAKS: dict[int, dict[object, _Peak]] = {}


def _dry_peak(profile: Profile, gpu: Gpu, batch_scale: float, precision: str | None) -> _Peak:
    """GPUs of one architecture and size choose the same kernels, so they share an answer."""
    if id(profile) not in _PEAKS:
        _PEAKS[id(profile)] = {}
        finalize(profile, _PEAKS.pop, id(profile))
    known, key = _PEAKS[id(profile)], (gpu.compute_capability, gpu.sms, batch_scale, precision)
    if key not in known:
        known[key] = _replay(_storages(profile, batch_scale, precision) + _workspaces(profile, gpu, batch_scale))
    peak, by_kind, pinned = known[key]
    return peak, dict(by_kind), pinned


def _replay(requests: list[_Request]) -> _Peak:
    """Run the step twice through the allocator: the second time, it reuses the blocks of the first."""
    starts, ends = defaultdict(list), defaultdict(list)
    for index, request in enumerate(requests):
        starts[request.first_op].append(index)
        ends[request.last_op].append(index)
    moments = sorted((starts.keys() | ends.keys()) - {-1})
    allocator, by_kind = Allocator(), Counter[str]()
    held: dict[int, Block] = {}

    def take(index: int) -> None:
        held[index] = allocator.allocate(requests[index].nbytes)
        by_kind[requests[index].category] += held[index].size

    def drop(index: int) -> None:
        by_kind[requests[index].category] -= held[index].size
        allocator.free(held.pop(index))

    for _ in range(2):
        for index in [index for index in held if requests[index].first_op >= 0]:
            drop(index)
        for index in starts[-1]:
            if index not in held:
                take(index)
        peak, at_peak, pinned = allocator.allocated_bytes, dict(by_kind), allocator.pinned_bytes
        for moment in moments:
            for index in starts[moment]:
                take(index)
            if allocator.allocated_bytes > peak:
                peak, at_peak = allocator.allocated_bytes, dict(by_kind)
            pinned = max(pinned, allocator.pinned_bytes)
            for index in ends[moment]:
                drop(index)
    return peak, {kind: nbytes for kind, nbytes in at_peak.items() if nbytes}, pinned
