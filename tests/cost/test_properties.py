"""What must hold for every op on every GPU."""

import random
from collections import Counter
from functools import cache

import numpy as np
import pytest
from msgspec.structs import replace

import kerbitat
from fit.recordings import read_recordings
from kerbitat.cost import price_calls, price_kernels
from kerbitat.cost.kernel_groups import busy_us
from kerbitat.cost.model.fitted import SHIPPED
from kerbitat.cost.uncertainty import device_sigma
from kerbitat.gpus import find, shipped
from kerbitat.gpus.spec import PEAKS
from kerbitat.ops import Target, lower, parts_of
from kerbitat.record import Kernel, Profile, Settings, Tensor, make_call
from measurements.data import SWEEPS
from tests.made import EXAMPLES

SPECIFICATIONS = ("sms", "boost_mhz", "bandwidth_gb_s", "l2_mb", "tdp_w", *PEAKS)


@cache
def sweep():
    return read_recordings(SWEEPS / "h200_1.json.xz")


@cache
def calls():
    return random.Random(0).sample([sample.call for recording in sweep() for sample in recording.samples], 500)


@cache
def example():
    return kerbitat.load(EXAMPLES / "resnet50.kerbitat")


def without_shapes(profile):
    return replace(profile, calls=[replace(call, tensors=(), values=()) for call in profile.calls])


def recorded(profile, gpus):
    return price_kernels(profile, range(len(profile.kernels)), find(profile.gpu), gpus)


def improved(gpu, rng):
    gains = {name: rng.choice([1.02, 1.1, 1.5]) * rng.uniform(1, 1.05) for name in SPECIFICATIONS}
    gains |= {name: gains["fp32_tflops" if name in PEAKS[:3] else "fp16_tflops"] for name in PEAKS}
    specifications = {name: getattr(gpu, name) * gain for name, gain in gains.items()}
    return replace(gpu, **specifications | {"sms": int(specifications["sms"]) + 1})


def test_on_its_own_gpu_every_kernel_takes_its_measured_time():
    for profile in (example(), without_shapes(example())):
        measured = [kernel.duration_us for kernel in profile.kernels]
        assert recorded(profile, [find(profile.gpu)]).time_us[0] == pytest.approx(measured, rel=1e-6)


def test_every_op_on_every_gpu_gets_a_finite_positive_time():
    costs = price_calls(calls(), shipped())
    assert np.isfinite(costs.time_us).all()
    assert (costs.time_us[costs.launches > 0] > 0).all()
    assert (costs.launches > 0).mean() > 0.99
    assert ((costs.memory_share >= 0) & (costs.memory_share <= 1)).all()


@pytest.mark.parametrize("source", ["H100", "V100", "GTX 1080"])
def test_every_kernel_on_every_gpu_gets_a_finite_positive_time(source):
    rng = random.Random(1)
    names = sorted({k.name for recording in sweep() for sample in recording.samples for k in sample.kernels})
    kernels = [
        Kernel(
            name,
            0.0,
            rng.choice([0.0, 0.3, 20.0, 3e7]),
            grid=(rng.choice([0, 1, 2**31]), 1, 1),
            block=(rng.choice([0, 32, 1024]), 1, 1),
            registers=rng.choice([0, 255]),
            shared_bytes=rng.choice([0, 230_000]),
        )
        for name in [*rng.sample(names, 150), "", "my_kernel"]
    ]
    time_us = recorded(Profile(origin="kineto", gpu=find(source).name, kernels=kernels), shipped()).time_us
    assert np.isfinite(time_us).all()
    assert (time_us > 0).all()


def test_a_gpu_that_is_better_in_every_specification_is_never_slower():
    rng = random.Random(2)
    gpus = [each for gpu in shipped() for each in (gpu, improved(gpu, rng))]
    steps = [recorded(profile, gpus).time_us.sum(1) for profile in (example(), without_shapes(example()))]
    for time_us in (*steps, price_calls(calls(), gpus).time_us):
        assert (time_us[1::2] <= time_us[::2]).all()


def test_the_catalogues_better_cards_are_never_slower():
    gpus = shipped()
    for profile in (example(), without_shapes(example())):
        step_us = recorded(profile, gpus).time_us.sum(1)
        pairs = [
            (better.name, worse.name, step_us[i] / step_us[j])
            for i, better in enumerate(gpus)
            for j, worse in enumerate(gpus)
            if i != j and all(getattr(better, name) >= getattr(worse, name) for name in SPECIFICATIONS)
        ]
        assert len(pairs) > 500
        # Between architectures and kinds of board, measurements decide, and may overrule a slight lead on paper.
        assert [pair for pair in pairs if pair[2] > 1.03] == []


@pytest.mark.parametrize(("dtype", "peak"), [("float32", "tf32_tflops"), ("float16", "fp16_tflops")])
def test_no_card_passes_its_tensor_cores_peak_by_more_than_its_clock_can(dtype, peak):
    """GeForce cards boost past the clock on their spec sheets."""
    gpus = [gpu for gpu in shipped() if getattr(gpu, peak)]
    product = make_call("aten::mm", Tensor((16384, 4096), dtype), Tensor((4096, 4096), dtype, (1, 4096)))
    time_us = price_calls([product], gpus, Settings(matmul_tf32=True)).time_us[:, 0]
    tflops = 2 * 16384 * 4096**2 / time_us / 1e6
    assert [gpu.name for gpu, rate in zip(gpus, tflops, strict=True) if rate > 1.15 * getattr(gpu, peak)] == []


def test_the_model_still_matches_the_rules_that_it_was_fitted_to():
    """A change to a rule needs a refit, and this is where forgetting it shows."""
    errors = {}
    for recording in sweep()[::3]:
        samples = [s for s in recording.samples if busy_us(s.kernels) > 20 and lower(s.call) == [s.call]]
        samples = [s for s in samples if parts_of(s.call, Target(find(recording.gpu)))]
        costs = price_calls([sample.call for sample in samples], [find(recording.gpu)], recording.settings)
        for sample, family, time_us in zip(samples, costs.family, costs.time_us[0], strict=True):
            errors.setdefault(family, []).append(time_us / busy_us(sample.kernels) - 1)
    medians = [np.median(np.abs(own)) for own in errors.values() if len(own) > 100]
    assert len(medians) >= 5
    assert max(medians) < 0.2


def test_ranges_widen_with_distance_and_without_shapes():
    source, targets = find("H100"), [find(name) for name in ("H100", "H200", "RTX 4090", "GTX 1080")]
    shaped, bare = (
        [device_sigma(source, gpu, recorded(profile, targets), row) for row, gpu in enumerate(targets)]
        for profile in (example(), without_shapes(example()))
    )
    assert 0 == shaped[0] < shaped[1] < shaped[2] < shaped[3] < 0.3
    assert bare[2] > shaped[2]


def test_a_trace_with_shapes_but_no_types_is_priced_in_its_kernels_precision():
    def untyped(call):
        return replace(call, tensors=tuple(tuple(replace(t, dtype="") for t in held) for held in call.tensors))

    profile, targets = example(), [find("A100"), find("RTX 4090")]
    without = recorded(replace(profile, calls=list(map(untyped, profile.calls))), targets)
    assert without.time_us.sum(1) == pytest.approx(recorded(profile, targets).time_us.sum(1), rel=0.08)


def test_the_model_is_small_plain_data():
    assert SHIPPED.stat().st_size < 5e6
    with np.load(SHIPPED, allow_pickle=False) as arrays:
        assert {arrays[name].dtype.kind for name in arrays.files} == {"f", "U"}


def test_a_dip_of_the_clock_while_recording_does_not_reach_another_architecture():
    profile, rng = example(), random.Random(3)
    first = {profile.ops[kernel.op].call: kernel.op for kernel in profile.kernels}
    runs = Counter(profile.ops[op].call for op in {kernel.op for kernel in profile.kernels})
    hit = {op for call, op in first.items() if 5 <= runs[call] < 16}
    slowed = [
        replace(k, duration_us=k.duration_us * (rng.uniform(2, 4) if k.op in hit else 1)) for k in profile.kernels
    ]
    targets = [find("H100"), find("A100")]
    before, after = (recorded(p, targets).time_us.sum(1) for p in (profile, replace(profile, kernels=slowed)))
    assert after[0] > 1.05 * before[0]
    assert after[1] == pytest.approx(before[1], rel=0.01)
