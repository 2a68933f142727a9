"""The API of the original Kerbitat (murez/kerbitat)."""

import warnings
from collections.abc import Callable

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from kerbitat.capture import live
from kerbitat.compat.devices import GPU_TYPE, Named, gpu_of, this_gpu
from kerbitat.errors import CaptureError
from kerbitat.gpus import Gpu
from kerbitat.prediction import predict_all
from kerbitat.record import Profile

__all__ = ["GPU_TYPE", "Kerbitat"]

_ORIGINAL_TYPES = 8


class Kerbitat:
    """Profiles a step on this machine's GPU and predicts its time on others. `test_device` is detected if left out."""

    def __init__(self, test_device: Named | None = None) -> None:
        self._gpu = gpu = this_gpu(test_device)
        self.test_device = GPU_TYPE(gpu.id) if gpu and gpu.id >= 0 else None
        self.profile_time = 1.0  # seconds; until a step is timed, this makes get_target_time a rate
        self.profile: Profile | None = None
        self._warned: set[str] = set()

    def profiling(self, runable: Callable[[], object], run_timer: bool = True) -> None:
        """Record `runable()`, which is called many times. With `run_timer`, also set `profile_time`."""
        profile = live.profile(runable)
        self.profile = structs.replace(profile, gpu=profile.gpu or (self._gpu.name if self._gpu else ""))
        if run_timer:
            self.profile_time = profile.step_ms / 1e3 if profile.step_ms else self.profile_time

    def timer(self, runable: Callable[[], object]) -> None:
        """Set `profile_time` to the settled, synchronised time of `runable()`."""
        self.profile_time = live.time_step(runable) / 1e3

    def predict(self) -> NDArray[np.float32]:
        """`convert_rate` of the first eight GPU types."""
        return np.array(self._rates([gpu_of(value) for value in range(_ORIGINAL_TYPES)]), np.float32)

    def convert_rate(self, gpu_type_dst: Named) -> float:
        """How many times longer the step takes on that GPU than here."""
        return self._rates([gpu_of(gpu_type_dst)])[0]

    def get_target_time(self, gpu_type_dst: Named) -> float:
        """Seconds per step on that GPU."""
        return self.profile_time * self._rates([gpu_of(gpu_type_dst)])[0]

    def _rates(self, gpus: list[Gpu]) -> list[float]:
        if self.profile is None:
            raise CaptureError("Nothing has been profiled yet. Call profiling(step) first.")
        predictions = predict_all(self.profile, gpus)
        new = dict.fromkeys(told for each in predictions for told in each.warnings if told not in self._warned)
        if new:
            self._warned.update(new)
            warnings.warn("\n".join(new), stacklevel=3)
        return [1 / (prediction.speedup or 1.0) for prediction in predictions]
