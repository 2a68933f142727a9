import sys

import pytest

from kerbitat.notices import texts


@pytest.fixture
def no_gpu(monkeypatch, in_process):
    monkeypatch.setattr("kerbitat.capture.live.cuda.why_no_gpu", lambda: "PyTorch finds no NVIDIA GPU or driver")


@pytest.fixture
def fake(monkeypatch, in_process):
    """A pretend H200, on any machine."""
    torch = pytest.importorskip("torch")
    from msgspec import structs

    from kerbitat.capture.live import cuda, cupti, recorder, steps
    from kerbitat.capture.timing import gpu_timer, values
    from tests.live.fakes import FakeGpu

    gpu, profile, enable = FakeGpu(), torch.autograd.profiler.profile, torch.autograd._enable_profiler
    export, kind_of, random_tensor = profile.export_chrome_trace, values._kind, values.random_tensor
    result = steps.Capture.result

    def export_with_gpu_events(self, path):
        export(self, path)
        gpu.add_gpu_events(path)

    def enable_all_scopes(config, activities, scopes):  # the kernels are made from the ops
        gpu.keeps_ops = not scopes
        enable(config, activities)

    def on_gpu_unless_numpy(leaf):
        return structs.replace(kind_of(leaf), on_host=not isinstance(leaf, torch.Tensor))

    def checked_result(self, name):
        captured = result(self, name)
        assert captured.warnings == texts(captured.notices)
        return captured

    monkeypatch.setattr(steps.Capture, "result", checked_result)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CUDA})
    monkeypatch.setattr(profile, "export_chrome_trace", export_with_gpu_events)
    monkeypatch.setattr(torch.autograd, "_enable_profiler", enable_all_scopes)
    monkeypatch.setattr("kerbitat.capture.live._MOST_TIMED", 16)
    monkeypatch.setattr(cuda, "why_no_gpu", lambda: None)
    monkeypatch.setattr(cuda, "Cuda", lambda: gpu)
    monkeypatch.setattr(cupti, "_library", lambda: gpu)
    monkeypatch.setattr(recorder.Recorder, "has_run", False)
    monkeypatch.setattr(values, "_kind", on_gpu_unless_numpy)
    monkeypatch.setattr(values, "random_tensor", lambda shape, dtype, _: random_tensor(shape, dtype, False))
    monkeypatch.setattr(gpu_timer.GpuTimer, "clock", staticmethod(gpu.clock))
    monkeypatch.setattr(gpu_timer.GpuTimer, "_flush_buffer", lambda _, cold: torch.zeros(int(cold)))
    monkeypatch.setattr(gpu_timer.GpuTimer, "_conditions", lambda _: gpu.conditions)
    if compiler := sys.modules.get("torch._dynamo"):
        compiler.reset()
    return gpu
