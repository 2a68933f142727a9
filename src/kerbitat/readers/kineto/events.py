"""What each kind of Kineto event adds to a recording."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any

import msgspec

from kerbitat.readers.arguments import dtype_of_scalar_type, parse_call
from kerbitat.readers.collectives import Collective
from kerbitat.readers.kineto.schema import Args, Event
from kerbitat.readers.recording import MODULE_CLASS, Recording
from kerbitat.readers.streams import Wait, host_kind
from kerbitat.record import DTYPE_BYTES, Call, HostCall, Kernel, Op, Region
from kerbitat.record.collectives import collective_name
from kerbitat.record.events import STALLS, KernelKind

# Before PyTorch 1.12, annotations were filed with the operators.
_ANNOTATION = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(DataLoader\)|DistributedDataParallel\.|nccl:|## ")
_COPIES: dict[str, KernelKind] = {"HtoD": "h2d", "HtoA": "h2d", "DtoH": "d2h", "AtoH": "d2h", "PtoP": "p2p"}
_MEMORY = "[memory]"
_CUDA = 1  # c10::DeviceType


class EventSorter:
    """Sorts events into a Recording. Its loops run once for each event of a trace, so they are kept lean."""

    def __init__(self) -> None:
        self.recording = Recording()
        self.categories: set[str] = set()
        self.python_events = self.peak_bytes = self.peak_reserved_bytes = self.untimed = 0
        self.sms_votes: Counter[int] = Counter()
        self._calls: dict[tuple[str, bytes], int] = {}
        self._names: dict[str, str] = {}
        self._shapes: dict[Any, tuple[int, int, int]] = {}
        handlers: dict[tuple[str, ...], Callable[[list[Event]], None]] = {
            ("cpu_op", "operator"): self._add_ops,
            ("kernel",): self._add_kernels,
            ("gpu_memcpy", "memcpy", "gpu_memset", "memset"): self._add_transfers,
            ("cuda_runtime", "cuda_driver", "runtime", "driver"): self._add_host_calls,
            ("user_annotation",): self._add_regions,
            ("python_function",): self._add_python,
            ("cuda_sync",): self._add_waits,
            ("overhead",): self._add_stalls,
            ("cpu_instant_event",): self._add_memory,
        }
        self._handlers = {category: add for categories, add in handlers.items() for category in categories}

    def add(self, batch: list[Event]) -> None:
        spans = defaultdict(list)
        for event in batch:
            if event.ph == "X":
                spans[event.cat].append(event)
            elif event.name == _MEMORY:
                spans["cpu_instant_event"].append(event)
        for category, events in spans.items():
            self.categories.add(category)
            if add := self._handlers.get(category.lower()):
                for event in events:
                    if type(event.tid) is str:
                        event.tid = _number(event.tid)
                    if event.dur < 0:  # still running when the profiler stopped
                        event.dur = 0.0
                add(events)

    def _add_ops(self, events: list[Event]) -> None:
        known, append, join = self._calls, self.recording.ops.append, b"|".join
        for event in events:
            args = event.args
            key = (event.name, join((args.dims, args.old_dims, args.types, args.strides, args.values)))
            call = known.get(key)
            if call is None:
                if _ANNOTATION.match(event.name):
                    self._add_regions([event])
                    continue
                call = known[key] = len(self.recording.calls)
                self.recording.calls.append(_call(event))
            append(Op(call, event.ts, event.dur, event.tid, args.sequence))  # type: ignore[arg-type]
            if args.collective and (name := collective_name(args.collective)):
                self.recording.collectives.append(Collective(_span(event), name, _message_bytes(args), args.group_size))

    def _add_kernels(self, events: list[Event]) -> None:
        shapes = self._shapes
        for event in self._timed(events):
            args, kernel = event.args, self._gpu_work(event, "kernel")
            kernel.grid = shapes.get(args.grid) or shapes.setdefault(args.grid, _launch_shape(args.grid))
            kernel.block = shapes.get(args.block) or shapes.setdefault(args.block, _launch_shape(args.block))
            kernel.registers, kernel.shared_bytes = args.registers, args.shared_bytes
            if args.collective:
                kernel.collective = collective_name(args.collective)
                kernel.nbytes, kernel.group_size = _message_bytes(args), args.group_size
        for event in events[:50]:
            # Kineto divides by the number of SMs, which tells it even where the GPU is not named.
            threads = prod(_launch_shape(event.args.grid)) * prod(_launch_shape(event.args.block))
            if isinstance(event.args.warps_per_sm, float) and event.args.warps_per_sm >= 1:
                self.sms_votes[round(threads / 32 / event.args.warps_per_sm)] += 1

    def _add_transfers(self, events: list[Event]) -> None:
        for event in self._timed(events):
            kind = "memset" if event.cat.lower().endswith("memset") else _COPIES.get(event.name[7:11], "d2d")
            self._gpu_work(event, kind).nbytes = event.args.nbytes

    def _timed(self, events: list[Event]) -> list[Event]:
        """CUPTI stamps work that it failed to time with zero, years before everything else."""
        timed = [event for event in events if event.ts or event.dur]
        self.untimed += len(events) - len(timed)
        return timed

    def _gpu_work(self, event: Event, kind: KernelKind) -> Kernel:
        args = event.args
        device, stream = args.device, args.stream
        if type(device) is not int or device < 0:
            device = _number(event.pid)
        if type(stream) is not int or stream < 0:
            stream = _number(event.tid)
        name = self._names.setdefault(event.name, event.name)
        kernel = Kernel(name, event.ts, event.dur, kind, device, stream, args.correlation)
        self.recording.kernels.append(kernel)
        return kernel

    def _add_host_calls(self, events: list[Event]) -> None:
        intern = self._names.setdefault
        self.recording.host_calls += [
            HostCall(intern(e.name, e.name), e.ts, e.dur, host_kind(e.name), e.tid, e.args.correlation)  # type: ignore[arg-type]
            for e in events
        ]

    def _add_regions(self, events: list[Event]) -> None:
        for event in events:
            self.recording.regions.append(_span(event))
            if event.name.startswith("nccl:") and (name := collective_name(event.name)):
                nbytes = sum(tensor.nbytes for held in _call(event).tensors for tensor in held)
                self.recording.collectives.append(Collective(_span(event), name, nbytes))

    def _add_python(self, events: list[Event]) -> None:
        self.python_events += len(events)
        self.recording.regions += [_span(event) for event in events if event.name.startswith(MODULE_CLASS)]

    def _add_waits(self, events: list[Event]) -> None:
        self.recording.waits += [
            Wait(e.args.correlation, _number(e.args.stream), e.args.awaited_record, e.args.awaited_stream)
            for e in events
        ]

    def _add_memory(self, events: list[Event]) -> None:
        for args in (event.args for event in events if event.name == _MEMORY and event.args.device_type == _CUDA):
            self.peak_bytes = max(self.peak_bytes, args.allocated_bytes)
            self.peak_reserved_bytes = max(self.peak_reserved_bytes, args.reserved_bytes)

    def _add_stalls(self, events: list[Event]) -> None:
        self.recording.stalls += [HostCall(e.name, e.ts, e.dur, "stall") for e in events if e.name in STALLS]


@lru_cache(maxsize=1024)
def _number(label: int | str) -> int:
    """Old traces write a stream as "stream 7", and some a thread as text."""
    if isinstance(label, int):
        return label
    digits = re.search(r"\d{1,15}", label)
    return int(digits[0]) if digits else zlib.crc32(label.encode())


def _span(event: Event) -> Region:
    return Region(event.name, event.ts, event.dur, _number(event.tid))


def _launch_shape(sizes: tuple[int, ...] | str) -> tuple[int, int, int]:
    if isinstance(sizes, str) or len(sizes) != 3 or not all(0 <= size < 2**32 for size in sizes):
        return (0, 0, 0)
    return (sizes[0], sizes[1], sizes[2])


def _call(event: Event) -> Call:
    args = event.args
    columns = (args.dims or args.old_dims, args.types, args.strides, args.values)
    try:
        return parse_call(event.name, *(msgspec.json.decode(column) if column else None for column in columns))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Call(event.name)


def _message_bytes(args: Args) -> int:
    itemsize = DTYPE_BYTES.get(dtype_of_scalar_type(str(args.dtype)), 4)
    return max(args.elements_in, args.elements_out, 0) * itemsize
