"""A step's memory on each GPU as a scenario has it, and the largest batch that fits."""

from typing import NamedTuple

from kerbitat.gpus import Gpu
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.what_if.batch import recorded_batch
from kerbitat.simulate.what_if.change import Change
from kerbitat.simulate.what_if.parallel import FSDP_UNITS

_SHARDED = ("weights", "gradients", "optimizer")
_GATHERED_UNITS = 4  # under FSDP: two blocks' weights, and one's gradients with their copy
_RESERVE = 0.04  # of what is added or taken away, for the allocator
_LARGEST_BATCH = 2**24
_SECANTS = 8  # then halving, which always ends


class Memory(NamedTuple):
    peak_bytes: int
    bytes_by_kind: dict[str, int]
    spare_bytes: int  # negative: it does not fit


class Footprint:
    def __init__(self, change: Change, scenario: Scenario, gradient_bytes: float) -> None:
        """`gradient_bytes` are those that the scenario's GPUs exchange."""
        self.change, self._scenario, self._gradient_bytes = change, scenario, gradient_bytes

    def on(self, gpu: Gpu) -> Memory | None:
        return self._at(gpu, self.change.ratio)

    def _at(self, gpu: Gpu, batch_scale: float) -> Memory | None:
        use = self.change.memory(gpu, batch_scale)
        if use is None:
            return None
        spare = gpu.memory_bytes - use.needed_bytes
        if not self._gradient_bytes:
            return Memory(use.peak_bytes, use.bytes_by_kind, spare)
        by_kind, gpus = dict(use.bytes_by_kind), self._scenario.gpus
        if self._scenario.parallel == "ddp":
            added, kind = round(self._gradient_bytes), "gradients"  # the buckets are a second copy
        else:
            added, kind = round(self._gradient_bytes * _GATHERED_UNITS / FSDP_UNITS), "temporaries"
            by_kind |= {name: by_kind[name] // gpus for name in _SHARDED if name in by_kind}
        if by_kind:
            by_kind[kind] = by_kind.get(kind, 0) + added
            peak = sum(by_kind.values())
        else:
            state = (self.change.profile.resident_bytes or 0) if self._scenario.parallel == "fsdp" else 0
            peak = use.peak_bytes + added - state + state // gpus
        return Memory(peak, by_kind, spare - round((peak - use.peak_bytes) * (1 + _RESERVE)))

    def largest_batch(self, gpu: Gpu) -> int | None:
        """Memory is nearly linear in the batch, so a secant finds it in a few replays of the allocator."""
        recorded = self.change.old or recorded_batch(self.change.profile)
        if not recorded:
            return None
        low, high, batch = 0, _LARGEST_BATCH, recorded
        tried: list[tuple[int, int]] = []
        while high - low > 1:
            memory = self._at(gpu, batch / recorded)
            if memory is None:
                return None
            low, high = (batch, high) if memory.spare_bytes >= 0 else (low, batch)
            tried.append((batch, memory.spare_bytes))
            batch = min(max(_next_guess(tried, low, high), low + 1), high - 1)
        return low if high < _LARGEST_BATCH else None  # else nothing that was recorded grows with the batch


def _next_guess(tried: list[tuple[int, int]], low: int, high: int) -> int:
    (before, spare_before), (last, spare) = tried[-2:] if len(tried) > 1 else tried * 2
    if len(tried) <= _SECANTS and (spare_before - spare) * (last - before) > 0:
        return last + spare * (last - before) // (spare_before - spare)
    return 8 * low if high == _LARGEST_BATCH else (low + high) // 2
