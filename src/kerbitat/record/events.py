"""What happened during a recording. Times are microseconds from its start; -1 is an index that is not known."""

from collections.abc import Iterable
from math import inf
from typing import Annotated, Literal

from msgspec import Meta, Struct

KernelKind = Literal["kernel", "memset", "h2d", "d2h", "d2d", "p2p"]
HostKind = Literal[
    "launch", "device_sync", "stream_sync", "event_sync", "event_record", "stream_wait", "stall", "other"
]
Phase = Literal["forward", "backward", "optimizer"]
Category = Literal["weights", "gradients", "optimizer", "activations", "temporaries", "kv_cache"]

TRANSFER_KINDS = ("h2d", "d2h", "p2p")
# The names of stalls, which are CUPTI's
FULL_QUEUE = "Command Buffer Full"
MODULE_LOADS = ("Runtime Triggered Module Loading", "Lazy Function Loading")
STALLS = (FULL_QUEUE, *MODULE_LOADS)
SHORTEST_KERNEL_US = 0.01  # Old traces round short kernels to nothing.

PYTHON_CALL = "python_call"
AUTOGRAD_FUNCTION = "autograd_function"  # one written in Python, with its backward
STREAM_CALL = "stream_call"  # on a CUDA stream or event
SUBCLASS_OP = "subclass_op"  # on a tensor subclass such as DTensor, which turns it into plain ops
CPU_OP = "cpu_op"  # on real tensors, such as an optimizer's step counts, or a profiler's marker
HOST_WORK_KINDS = (AUTOGRAD_FUNCTION, STREAM_CALL, SUBCLASS_OP, CPU_OP)
HostWork = tuple[tuple[str, int], ...]  # how many there were of each kind
MODEL_STATE = ("weights", "gradients", "optimizer")  # the categories of allocations that are sized by the model alone


class Op(Struct, array_like=True, gc=False):
    """One run of an operator on the host. A dry run has no times, and no ops inside ops."""

    call: int  # index into Profile.calls
    start_us: float = 0.0
    duration_us: float = 0.0
    thread: int = 0
    parent: int = -1  # the op that encloses this one
    phase: Phase = "forward"
    module: str = ""  # a backward op carries the module of its forward op
    line: str = ""  # the user's file and line, where a dry run has something to report about the op
    replayed: bool = False  # dry run: replayed from a CUDA graph, so the host does not launch it
    compiled: bool = False  # dry run: under torch.compile
    reads: tuple[int, ...] = ()  # dry run: a number for the storage of each of the call's tensors, or -1
    writes: tuple[int, ...] = ()  # and of each of its outputs
    forward_op: int = -1  # dry run: the op whose gradients this one works out
    generated: bool = False  # dry run: the compiler itself has chosen it, so that its fusion need not be estimated
    python_calls: int = -1  # dry run: the Python functions that were called since the op before
    stream: int = 0  # dry run
    after: tuple[int, ...] = ()  # dry run: the ops on other streams that it waits for
    group: int = -1  # of a dry run's collective: an index into Profile.groups
    host_work: HostWork = ()  # dry run: what else the host has done since the op before


class Group(Struct, array_like=True, frozen=True, cache_hash=True):
    """The ranks that take part in a collective. Of a send or a receive: this rank, and then its peer."""

    name: str
    ranks: tuple[int, ...]
    shares_batch: bool = False  # Its ranks work on the same samples, and so exchange activations.


class Kernel(Struct, array_like=True, gc=False):
    """Work on a GPU: a kernel, a copy or a memset."""

    name: str
    start_us: float
    duration_us: float
    kind: KernelKind = "kernel"
    device: int = 0
    stream: int = 0
    launch: int = -1  # index into Profile.host_calls; the kernels of a CUDA graph share one
    op: int = -1  # the innermost op that encloses the launch
    grid: tuple[int, int, int] = (0, 0, 0)
    block: tuple[int, int, int] = (0, 0, 0)
    registers: int = 0  # per thread
    shared_bytes: int = 0  # per block, static and dynamic
    nbytes: int = 0  # what a copy or memset moves; the whole buffer of a collective
    collective: str = ""  # all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce or send_recv
    group_size: int = 0  # GPUs in the collective
    counters: dict[str, float] | None = None  # hardware counters; "dram_bytes" is read plus written

    @property
    def is_pageable(self) -> bool:
        """Of a copy. Profilers say so only in its name."""
        return "pageable" in self.name.lower()


def any_running_us(kernels: Iterable[Kernel]) -> float:
    """The time during which any of them ran, on any stream."""
    total_us = 0.0
    covered_until_us = -inf
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_us):
        end_us = kernel.start_us + kernel.duration_us
        total_us += max(0.0, end_us - max(covered_until_us, kernel.start_us))
        covered_until_us = max(covered_until_us, end_us)
    return total_us


class HostCall(Struct, array_like=True, gc=False):
    """A call of the CUDA runtime or driver.

    A `stall` is time within one that is not the host's usual work: it waits for room in the launch queue, or loads a
    kernel's code for its first launch.
    """

    name: str
    start_us: float
    duration_us: float
    kind: HostKind = "other"
    thread: int = 0
    op: int = -1  # the innermost op that encloses it
    stream: int = -1  # the stream that is synchronised, recorded on or made to wait
    waits_for: int = -1  # for a wait on an event, the index of the host call that recorded it


class Region(Struct, array_like=True, gc=False):
    """A named span on a host thread: a step, a `record_function` or an NVTX range."""

    name: str
    start_us: float
    duration_us: float
    thread: int = 0


class Allocation(Struct, array_like=True, gc=False):
    """One storage of a dry run. It lives from op `first_op` to op `last_op`, both included."""

    nbytes: int
    category: Category
    first_op: int = -1  # -1: it was there before the step
    last_op: int = -1  # -1: it outlives the step
    dtype: str = ""
    batched: bool = False  # it grows with the batch
    storage: int = -1  # its number in `Op.reads` and `Op.writes`


class Device(Struct, kw_only=True, omit_defaults=True):
    """What the recording says of its GPU. Zero and "" mean that it does not say."""

    name: str = ""
    compute_capability: tuple[int, int] = (0, 0)
    sms: int = 0
    memory_bytes: int = 0
    l2_bytes: int = 0
    clock_mhz: float = 0.0
    bandwidth_gb_s: float = 0.0
    power_limit_w: float = 0.0


class Host(Struct, frozen=True):
    """How fast a machine's CPU launches work on its GPU."""

    launch_us: Annotated[float, Meta(ge=0.1, le=1e4)]  # to add two tensors of one element, with no profiler attached
    gpu: str = ""  # the catalogue's name of that GPU


class Settings(Struct, frozen=True, omit_defaults=True):
    """PyTorch's switches that choose kernels, with its defaults."""

    matmul_tf32: bool = False
    cudnn_tf32: bool = True
    cudnn_benchmark: bool = False
    torch_version: tuple[int, int] = (0, 0)  # zeros where the recording does not tell
