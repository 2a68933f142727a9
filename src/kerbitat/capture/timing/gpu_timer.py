"""Timing a function by the GPU's own clock.

A call's time is how long the GPU was busy with it, from CUPTI's timestamps of each kernel and copy. CUDA events would
add a few microseconds and the gaps between launches, so they serve only where CUPTI is refused.
"""

import time
from bisect import bisect_right
from statistics import median

import torch
from msgspec import structs

from kerbitat.capture.live import nvml
from kerbitat.capture.live.cuda import Cuda
from kerbitat.capture.live.recorder import ProfilerRefused, Recorder
from kerbitat.capture.timing.timer import Function, HostTimer, Run
from kerbitat.errors import CaptureError
from kerbitat.notices import NoticeKind, Weight
from kerbitat.record import Kernel, Profile
from kerbitat.record.events import any_running_us

_FLUSH_L2S = 4  # the cache is not strictly least-recently-used
_PER_REPETITION_MS = 0.15  # spent on flushing and waiting
# A 170 µs matmul on an H200 takes 175 if it starts on an idle GPU, and 200 after a long run at the power limit. So
# calls are queued in short bursts, with a rest after each.
_BURST_MS = 5.0
_REST = 2.0  # in lengths of the burst

_TIMED_WITH_EVENTS = NoticeKind(
    "timed_with_events",
    Weight.MINOR,
    "{cause} Timed with CUDA events instead, which can be off by a microsecond or two.",
)


class GpuTimer(HostTimer):
    def __init__(self, cuda: Cuda, seconds: float, cold: bool, graph: bool) -> None:
        super().__init__(seconds)
        self._cuda, self._graph = cuda, graph
        self._flushed = self._flush_buffer(cold)
        self.device, self.settings = cuda.device(), cuda.settings()

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def measure_once(self, function: Function) -> Run:
        timed = self._as_graph(function) if self._graph else function
        walls, settled = self.warm_up(timed)
        wall_ms = median(walls[len(walls) // 2 :])
        run = Run(warm_up_ms=walls, settled=settled, times_ms=[], wall_ms=wall_ms, method="cupti")
        count = self.repetitions(wall_ms + _REST * min(wall_ms, _BURST_MS) + _PER_REPETITION_MS)
        try:
            trace = self._trace(function)
            repeated = self._repeat(timed, count, run, len({(k.device, k.stream) for k in trace.kernels}) == 1)
            run.times_ms = [any_running_us(work) / 1e3 for work in work_by_step(repeated) if work]
            run.trace = structs.replace(trace, kernels=work_by_step(trace)[0])
        except ProfilerRefused as refusal:
            run.notices.append(_TIMED_WITH_EVENTS(cause=str(refusal)))
            self._time_with_events(timed, count, run)
            return run
        run.own_waits = max(_waits(run.trace) - len(self._cuda.in_use()), 0)  # the timer waits once for each GPU
        if len(run.times_ms) < count / 2:
            if self._graph and run.trace.kernels:
                raise CaptureError(
                    "Its CUDA graph is empty: launch on PyTorch's current stream, or time it without one"
                )
            run.trace.kernels = []
            run.method, run.times_ms = "host clock", [self.call(function)[1] for _ in range(count)]
        return run

    def _flush_buffer(self, cold: bool) -> "torch.Tensor":
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        return torch.zeros(_FLUSH_L2S * l2_bytes // 4 if cold else 0, dtype=torch.float32, device="cuda")

    def _flush(self) -> None:
        """By reading: lines that were written would have to be written back at the timed kernel's expense."""
        if len(self._flushed):
            self._flushed.sum()

    def _conditions(self) -> nvml.Conditions:
        return nvml.conditions(str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid))

    def _trace(self, function: Function) -> Profile:
        """One call with its ops, after the flush."""
        with Recorder(self._cuda, ("kernels", "copies", "api", "ops")) as recorder:
            function()
            recorder.start()
            self._flush()
            self.synchronize()
            recorder.begin_step()
            function()
            recorder.end_step()
        return recorder.read()

    def _repeat(self, function: Function, count: int, run: Run, in_order: bool) -> Profile:
        """In bursts, if the calls and flushes run `in_order`; otherwise each is waited for, lest they overlap."""
        burst = max(int(_BURST_MS / (run.wall_ms + _PER_REPETITION_MS)), 1) if in_order else 1
        with Recorder(self._cuda, ("kernels", "copies", "api")) as recorder:
            function()
            recorder.start()
            for number in range(count):
                if number % burst == 0:
                    self.synchronize()
                    time.sleep(_REST * min(burst * run.wall_ms, _BURST_MS) / 1e3)
                self._flush()
                if not in_order:
                    self.synchronize()
                recorder.begin_step()
                function()
                recorder.end_step(wait=False)
            run.conditions = self._conditions()
        return recorder.read()

    def _time_with_events(self, function: Function, count: int, run: Run) -> None:
        # The GPU spins until the host has queued the whole call, so that no launch gap falls between the events.
        cycles = int(min(2 * run.wall_ms + 0.1, 20.0) * 2e6)

        def bracket(work: Function) -> tuple[float, float]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._flush()
            torch.cuda._sleep(cycles)
            start.record()
            work()
            end.record()
            end.synchronize()
            wait_ms = self._wait_ms()
            return start.elapsed_time(end), wait_ms

        empty_ms, idle_wait_ms = map(median, zip(*(bracket(lambda: None) for _ in range(9)), strict=True))
        times_ms, waits = zip(*(bracket(function) for _ in range(count)), strict=True)
        run.method, run.times_ms = "events", [max(ms - empty_ms, 0.0) for ms in times_ms]
        run.unjoined_ms = max(median(waits) - idle_wait_ms, 0.0)
        run.conditions = self._conditions()

    def _wait_ms(self) -> float:
        start = self.clock()
        self.synchronize()
        return (self.clock() - start) * 1e3

    def _as_graph(self, function: Function) -> Function:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):  # libraries set up a workspace for each stream, which capture would not allow
            self.call(function)
        previous = torch.cuda.current_stream()
        try:
            with torch.cuda.graph(graph, stream=stream):
                function()
        except RuntimeError as error:
            torch.cuda.set_stream(previous)  # a capture that fails to end leaves its stream current
            cause = str(error.__context__ or error).splitlines()[0]
            raise CaptureError(f"It cannot be captured in a CUDA graph ({cause}). Time it without one") from error
        return graph.replay


def work_by_step(profile: Profile) -> list[list[Kernel]]:
    """The kernels and copies that each step launched. What ran between steps is left out."""
    starts = [step.start_us for step in profile.steps]
    work: list[list[Kernel]] = [[] for _ in starts]
    for kernel in profile.kernels:
        when = profile.launched_us(kernel)
        index = bisect_right(starts, when) - 1
        if index >= 0 and when <= starts[index] + profile.steps[index].duration_us:
            work[index].append(kernel)
    return work


def _waits(profile: Profile) -> int:
    step = profile.steps[0]
    during = (call for call in profile.host_calls if 0 <= call.start_us - step.start_us <= step.duration_us)
    return sum(call.kind.endswith("_sync") for call in during)
