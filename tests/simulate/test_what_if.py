import pytest

from kerbitat import KerbitatError, predict
from kerbitat.gpus import catalogue
from kerbitat.record import Profile, Tensor, make_call
from kerbitat.simulate.shapes import recorded_batch
from tests.simulate.building import SOURCE, Trace, dry_with_memory, gpu_bound, host_bound, relu, training
from tests.snapshot.cases import profile_of

GB = 10**9


def test_a_larger_batch_grows_the_layers_but_not_the_optimizer():
    def phases(**options):
        return {part.name: part.time_ms for part in predict(training(), SOURCE, **options).breakdown().phases}

    before, after = phases(), phases(batch=1024)
    assert after["optimizer"] == pytest.approx(before["optimizer"])
    assert 1.7 < after["forward"] / before["forward"] < 2.1
    assert 1.7 < after["backward"] / before["backward"] < 2.1


def test_a_batch_read_from_shapes_is_said_to_be_and_can_be_corrected():
    assert any("from 512, as read" in line for line in predict(training(), SOURCE, batch=64).explanation)
    stated, read = predict(training(), SOURCE, batch=8, recorded_batch=4), predict(training(), SOURCE, batch=1024)
    assert stated.step_ms == pytest.approx(read.step_ms)


def test_patches_that_are_convolved_are_not_taken_for_the_batch():
    patches, heads = Tensor((32 * 196, 3, 16, 16), "float32"), Tensor((32, 6, 197, 64), "float32")
    calls = [make_call("aten::conv2d", patches), make_call("aten::scaled_dot_product_attention", heads)]
    assert recorded_batch(Profile(origin="kineto", calls=calls)) == 32


def test_without_shapes_the_batch_must_be_stated_and_the_precision_cannot_change():
    profile = Trace().launch(1000, times=5).sync().profile()
    with pytest.raises(KerbitatError, match="--recorded-batch"):
        predict(profile, SOURCE, batch=8)
    with pytest.raises(KerbitatError, match="record_shapes"):
        predict(profile, SOURCE, precision="bf16")
    doubled = predict(profile, SOURCE, batch=8, recorded_batch=4)
    assert doubled.step_ms == pytest.approx(10, rel=0.02)
    assert any("in proportion" in warning for warning in doubled.warnings)


def test_narrower_types_speed_up_matrix_work_where_the_gpu_has_them():
    fp32, tf32, bf16 = (predict(training(), SOURCE, precision=name).step_ms for name in ("fp32", "tf32", "bf16"))
    assert fp32 == pytest.approx(predict(training(), SOURCE).step_ms)
    assert bf16 < 0.5 * fp32 > tf32
    assert predict(training(), "V100", precision="tf32").step_ms == pytest.approx(predict(training(), "V100").step_ms)


def test_a_cuda_graph_or_a_faster_host_helps_only_a_launch_bound_step():
    for options, most in (({"cuda_graphs": True}, 0.15), ({"host_speed": 2}, 0.51)):
        gains = [
            predict(p, SOURCE, **options).step_ms / predict(p, SOURCE).step_ms for p in (host_bound(), gpu_bound())
        ]
        assert gains[0] < most
        assert 0.97 < gains[1] <= 1


def test_a_cuda_graph_cannot_hold_a_sync():
    profile = Trace().launch(5, relu(8), times=10).sync().launch(5, relu(8), times=10).sync().profile()
    assert any("cannot hold" in warning for warning in predict(profile, SOURCE, cuda_graphs=True).warnings)


@pytest.mark.parametrize("gpu", [gpu.name for gpu in catalogue()][::8])
@pytest.mark.parametrize(
    "profile", [dry_with_memory(2 * GB, 37_000_000), training(batch=512, peak_memory_bytes=3 * GB, resident_bytes=GB)]
)
def test_the_largest_batch_fits_and_one_more_does_not(profile, gpu):
    largest = predict(profile, gpu).largest_batch()
    assert [predict(profile, gpu, batch=batch).fits for batch in (largest, largest + 1)] == [True, False]


def test_the_largest_batch_is_0_if_the_weights_do_not_fit_and_none_if_memory_is_unknown():
    assert predict(dry_with_memory(40 * GB, 4096), "T4").largest_batch() == 0
    unknown = predict(training(), "T4")
    assert (unknown.largest_batch(), unknown.fits, unknown.peak_memory_bytes) == (None, None, None)


def test_convolutions_that_cannot_change_their_precision_are_named():
    def said(source):
        warnings = predict(profile_of(source), "A100", precision="fp16").warnings
        return [warning for warning in warnings if "keep their recorded precision" in warning]

    assert "convolution)" in said("no_concrete_inputs")[0]
    assert not said("trace_resnet18")
