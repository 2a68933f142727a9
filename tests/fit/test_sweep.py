import itertools
import random

import pytest

import kerbitat
from fit.families import family_of
from kerbitat.ops.builtin.convolution import convolution_of
from kerbitat.ops.registry import arguments_of

pytest.importorskip("torch")
from fit.sweep import operators, workloads


def test_only_the_named_operators_are_swept_each_with_a_seed_of_its_own():
    swept = list(itertools.chain(*itertools.islice(workloads.rounds(3, 2, [], only=["rows", "matmul"]), 4)))
    assert [(one.name, one.seed) for one in swept] == list(zip(["rows", "matmul"] * 6, range(2000, 2012), strict=True))


@pytest.mark.parametrize("name", operators.BUNDLES)
def test_each_bundle_is_a_family_of_its_own(name):
    assert family_of(f"{name}-7") != family_of(f"{name}-8")


def test_odd_convolutions_have_the_kinds_that_the_usual_ones_lack():
    rng = random.Random(0)
    profile = kerbitat.dry_run(lambda: operators.bundle("odd_convolution", rng))
    found = [convolution_of(arguments_of(call)) for call in profile.calls if call.name == "aten::convolution"]
    assert len(found) == operators.BUNDLES["odd_convolution"].draws
    assert any(one.groups > 4 and not one.depthwise for one in found)
    assert any(one.dilated for one in found)
    assert any(one.window > 11 and len(one.kernel) == 1 for one in found)
    assert any(one.channels_in <= 3 for one in found)


def test_image_convolutions_come_in_both_layouts_and_with_each_gradient_alone():
    rng = random.Random(0)
    profile = kerbitat.dry_run(lambda: operators.bundle("image_convolution", rng))
    found = [arguments_of(call) for call in profile.calls if call.name == "aten::convolution_backward"]
    assert {one.value("output_mask")[:2] for one in found} == {(True, True), (True, False), (False, True)}
    kinds = {(one.depthwise, one.channels_last) for one in map(convolution_of, found)}
    assert kinds == set(itertools.product([True, False], repeat=2))


def test_large_linear_layers_are_fp32_and_beyond_the_usual_matmuls():
    rng = random.Random(0)
    profile = kerbitat.dry_run(lambda: operators.bundle("large_linear", rng))
    gradients = [call for call in profile.calls if call.name == "aten::mm"]
    assert len(gradients) >= 2 * operators.BUNDLES["large_linear"].draws
    for call in gradients:
        left, right = call.tensor(0), call.tensor(1)
        assert left.dtype == right.dtype == "float32"
        assert left.shape[0] * left.shape[1] * right.shape[1] > 6e10
