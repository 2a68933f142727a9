"""The worker process: it measures workloads on the real GPU. Run as `python -m` this module, with the GPU's index."""

import sys
import time
from collections import defaultdict
from statistics import median

from kerbitat.capture.calibration.design import Workload
from kerbitat.capture.calibration.worker import serve
from kerbitat.capture.live.cuda import Cuda, usual_launch_us, why_no_gpu
from kerbitat.errors import CaptureError
from kerbitat.record import Call, Kernel, Profile
from kerbitat.record.events import any_running_us
from kerbitat.record.sweep import Point, Sweep, Trial

_LOAD_S = 0.3  # of work before recording, for the clock to settle under the power limit
_RECORDED_S = 0.05
_HOST_MEASUREMENTS = 40  # which take some two seconds
_FEWEST_STEPS, _MOST_STEPS = 3, 7
_MOST_POINTS = 24  # of a workload: its longest calls


class GpuBackend:
    def __init__(self, index: int) -> None:
        if reason := why_no_gpu():
            raise CaptureError(f"Cannot calibrate here: {reason}. With no GPU, give `kerbitat gpus add` a spec sheet.")
        import torch

        if index >= (count := torch.cuda.device_count()):
            raise CaptureError(f"There is no device {index}: this machine has {count}, counted from 0.")
        torch.cuda.set_device(index)
        torch.zeros(1, device="cuda")  # fails here, once, if this PyTorch has no kernels for the GPU
        self._cuda = Cuda()
        software = f"PyTorch {torch.__version__}, CUDA {torch.version.cuda}"
        launch_us = usual_launch_us([self._cuda.launch_us() for _ in range(_HOST_MEASUREMENTS)])
        self.sweep = Sweep(device=self._cuda.device(), software=software, launch_us=launch_us)

    def measure(self, workload: Workload) -> Trial:
        import torch

        torch.cuda.empty_cache()
        try:
            return Trial(workload.name, points=points_of(self._record(workload)), settings=self._cuda.settings())
        except torch.OutOfMemoryError:
            return Trial(workload.name, skipped="it ran out of memory")

    def _record(self, workload: Workload) -> Profile:
        from kerbitat.capture.calibration.workloads import build
        from kerbitat.capture.live.recorder import Recorder

        step = build(workload)
        step()
        with Recorder(self._cuda, ("kernels", "copies", "api", "ops")) as recorder:
            self._cuda.synchronize()
            start, steps = time.perf_counter(), 0
            while time.perf_counter() - start < _LOAD_S and steps < 200:
                step()
                step()
                self._cuda.synchronize()
                steps += 2
            step_s = (time.perf_counter() - start) / steps
            recorder.start()
            for _ in range(min(max(int(_RECORDED_S / step_s), _FEWEST_STEPS), _MOST_STEPS)):
                step()
        return recorder.read()


def points_of(profile: Profile) -> list[Point]:
    """The longest distinct calls of a recording, each with the median of its runs."""
    runs: dict[Call, dict[int, list[Kernel]]] = defaultdict(lambda: defaultdict(list))
    for kernel in profile.kernels:
        if kernel.op >= 0:
            runs[profile.calls[profile.ops[kernel.op].call]][kernel.op].append(kernel)
    median_us = {call: median(map(any_running_us, by_op.values())) for call, by_op in runs.items()}
    points = [Point(call, float(f"{time_us:.4g}")) for call, time_us in median_us.items()]
    return sorted((point for point in points if point.time_us > 0), key=lambda point: -point.time_us)[:_MOST_POINTS]


if __name__ == "__main__":
    serve(lambda: GpuBackend(int(sys.argv[1])))
