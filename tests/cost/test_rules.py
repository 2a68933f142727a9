"""Work counted from shapes, against figures worked out by hand."""

import pytest

import kerbitat
from kerbitat.cost import BASES, FAMILIES, price_calls, work_of
from kerbitat.gpus import find
from kerbitat.notices import texts
from kerbitat.ops import lower
from kerbitat.ops.registry import SPECS
from kerbitat.ops.work import USERS_COSTS
from kerbitat.record import Call, Tensor, make_call
from tests.cost.pricing import time_us


@pytest.fixture(autouse=True)
def _forget_registered_costs():
    before = dict(USERS_COSTS)
    yield
    USERS_COSTS.clear()
    USERS_COSTS.update(before)


def half(*shape):
    return Tensor(shape, "float16")


def convolution(x, weight, stride=1, padding=0, dilation=1, transposed=False, groups=1, bias=None):
    geometry = (stride,), (padding,), (dilation,), transposed, (0,), groups
    return make_call("aten::convolution", x, weight, bias, *geometry)


def attention(length, causal, dtype="bfloat16", name="aten::scaled_dot_product_attention", allowed=()):
    q = Tensor((2, 16, length, 128), dtype)
    return make_call(name, q, q, q, None, 0.0, causal, None, False, *([allowed] if allowed else []))


@pytest.mark.parametrize(
    ("call", "flops"),
    [
        (make_call("aten::mm", half(64, 32), half(32, 16)), 2 * 64 * 32 * 16),
        (make_call("aten::bmm", half(5, 64, 32), half(5, 32, 16)), 2 * 5 * 64 * 32 * 16),
        (make_call("aten::_foreach_mm", [half(64, 32), half(8, 32)], [half(32, 16)] * 2), 2 * (64 + 8) * 32 * 16),
        (convolution(half(8, 16, 32, 32), half(24, 16, 3, 3), padding=1), 2 * 8 * 32 * 32 * 24 * 16 * 9),
        (convolution(half(8, 16, 32, 32), half(24, 4, 3, 3), 2, 1, groups=4), 2 * 8 * 16 * 16 * 24 * 4 * 9),
        (convolution(half(8, 16, 32, 32), half(16, 1, 3, 3), dilation=2, groups=16), 2 * 8 * 28 * 28 * 16 * 9),
        (convolution(half(8, 16, 10, 10), half(16, 24, 4, 4), 2, 1, transposed=True), 2 * 8 * 100 * 16 * 24 * 16),
        (attention(1024, causal=False), 4 * 2 * 16 * 1024**2 * 128),
        (attention(1024, causal=True), 2 * 2 * 16 * 1024**2 * 128),
        (attention(1024, False, name="aten::scaled_dot_product_attention_backward"), 10 * 2 * 16 * 1024**2 * 128),
    ],
)
def test_flops(call, flops):
    assert work_of(call).flops == pytest.approx(flops)


def test_a_broadcast_operand_is_read_once():
    assert work_of(make_call("aten::add", half(1000, 64), half(64), 1)).nbytes == 2 * (2 * 64_000 + 64)


def test_views_and_host_work_launch_nothing():
    on_host = Tensor((1000,), "float32", on_host=True)
    costs = price_calls([make_call("aten::view", half(8, 8), (64,)), make_call("aten::exp", on_host)], [find("T4")])
    assert not costs.time_us.any()
    assert not costs.launches.any()


def test_cudnn_adds_a_bias_in_a_kernel_of_its_own():
    steps = lower(convolution(half(8, 16, 32, 32), half(24, 16, 1, 1), bias=half(24)))
    assert [step.name for step in steps] == ["aten::convolution", "aten::add_"]
    assert steps[1].tensor(0).shape == (8, 24, 32, 32)


@pytest.mark.parametrize(
    ("dtype", "gpu", "words"),
    [("bfloat16", "T4", "no native bf16"), ("float8", "A100", "no FP8"), ("float16", "P100", "no tensor cores")],
)
def test_a_missing_precision_is_named_and_costs_time(dtype, gpu, words):
    square = Tensor((8192, 8192), dtype)
    costs = price_calls([make_call("aten::mm", square, square)], [find(gpu), find("H100")])
    assert words in " ".join(texts(costs.notices[0]))
    assert not costs.notices[1]
    fallback_tflops = find(gpu).fp16_tflops if dtype == "float8" else find(gpu).fp32_tflops
    assert costs.time_us[0, 0] > 0.9 * 2 * 8192**3 / fallback_tflops / 1e6


def test_an_int8_matmul_runs_at_the_int8_peak_where_there_is_one():
    rows = Tensor((8192, 8192), "int8")
    matmul = make_call("aten::_int_mm", rows, Tensor(rows.shape, "int8", (1, 8192)))
    costs = price_calls([matmul], [find("A100"), find("V100")])
    a100_tops, v100_tops = 2 * 8192**3 / costs.time_us[:, 0] / 1e6
    assert work_of(matmul).precision == "int8"
    assert find("A100").fp16_tflops < a100_tops < find("A100").int8_tops
    assert not costs.notices[0]
    assert v100_tops < find("V100").fp16_tflops
    assert "no int8 tensor cores: that work is priced in fp16" in " ".join(texts(costs.notices[1]))


def test_tf32_helps_only_from_ampere_on():
    square = Tensor((8192, 8192), "float32")
    product = make_call("aten::mm", square, square)
    assert time_us(product, "A100", matmul_tf32=True) < time_us(product, "A100") / 4
    assert time_us(product, "V100", matmul_tf32=True) == time_us(product, "V100")


def time_for_the_layout_of_a_weight_gradient(gpu):
    """Over that for the layout of a forward pass, in TF32."""
    rows = Tensor((4096, 4096), "float32")
    columns = Tensor((4096, 4096), "float32", (1, 4096))
    gradient, forward = make_call("aten::mm", columns, rows), make_call("aten::mm", rows, columns)
    return time_us(gradient, gpu, matmul_tf32=True) / time_us(forward, gpu, matmul_tf32=True)


def test_on_hopper_tf32_is_slower_when_k_is_not_the_dense_axis():
    """The sweeps' large matmuls reach a median of 355 TFLOP/s in the one layout, and of 205 in the other."""
    assert time_for_the_layout_of_a_weight_gradient("H200") == pytest.approx(355 / 205, rel=0.2)


@pytest.mark.parametrize("gpu", ["A100", "RTX 3090", "L40S", "B200"])
def test_other_architectures_take_tf32_in_any_layout(gpu):
    assert time_for_the_layout_of_a_weight_gradient(gpu) == pytest.approx(1)


def test_attention_without_a_fused_kernel_is_said_to_be_unfused():
    costs = price_calls([attention(2048, causal=True)], [find("V100"), find("A100")])
    assert "unfused attention" in " ".join(texts(costs.notices[0]))
    assert costs.time_us[0, 0] > 10 * costs.time_us[1, 0]


def test_flash_attention_2_does_not_reach_hoppers_peak():
    flash, cudnn = (time_us(attention(16384, True, allowed=(name,)), "H100") for name in ("flash", "cudnn"))
    assert flash > 1.3 * cudnn


def test_a_power_limit_slows_a_large_product_more_than_a_copy():
    from msgspec.structs import replace

    full = find("L40S")
    calls = [make_call("aten::mm", half(8192, 8192), half(8192, 8192)), make_call("aten::relu", half(2**28))]
    time = price_calls(calls, [full, replace(full, tdp_w=150)]).time_us
    product, copy = time[1] / time[0]
    assert product > 1.25 > copy


def test_an_op_without_a_rule_is_marked_until_one_is_registered():
    call = make_call("mylib::mlp", half(4096, 4096), outputs=(half(4096, 4096),))
    guessed = price_calls([call], [find("A100")])
    assert BASES[guessed.basis[0]] == "fallback"
    kerbitat.register_cost(
        "mylib::mlp", lambda c: kerbitat.Work(flops=3e12, nbytes=1e8, precision="fp16", family="gemm")
    )
    priced = price_calls([call], [find("A100")])
    assert (BASES[priced.basis[0]], FAMILIES[priced.family[0]]) == ("modelled", "gemm")
    assert 0 < guessed.time_us[0, 0] < 3e12 / 312e6 < priced.time_us[0, 0] < 3e12 / 200e6


@pytest.mark.parametrize(
    "work",
    [
        3.0,
        kerbitat.Work(flops=-1),
        kerbitat.Work(nbytes=None),
        kerbitat.Work(precision="half"),
        kerbitat.Work(precision=["fp16"]),
    ],
)
def test_a_registered_cost_that_makes_no_sense_is_refused(work):
    kerbitat.register_cost("mylib::op", lambda call: work)
    with pytest.raises(kerbitat.KerbitatError, match="mylib::op"):
        price_calls([make_call("mylib::op", half(8))], [find("A100")])


def test_every_rule_declines_a_call_without_arguments():
    costs = price_calls([Call(name) for name, spec in SPECS.items() if spec.parts], [find("A100")])
    assert {BASES[basis] for basis in costs.basis} == {"fallback"}


def test_stacked_scalars_weight_norm_and_empty_tensors_have_rules():
    calls = [
        make_call("aten::stack", [half()] * 3),
        make_call("aten::_weight_norm_interface", half(64, 8, 3), half(64), 0),
    ]
    calls.append(make_call("aten::zeros", (0,), outputs=(half(0),)))
    assert {BASES[basis] for basis in price_calls(calls, [find("A100")]).basis} == {"modelled"}


def test_grad_scalers_update_is_one_short_kernel():
    scale, growth_tracker, found_inf = Tensor((), "float32"), Tensor((), "int32"), Tensor((), "float32")
    update = make_call("aten::_amp_update_scale_", scale, growth_tracker, found_inf, 2.0, 0.5, 2000)
    costs = price_calls([update], [find("A100")])
    assert (BASES[costs.basis[0]], FAMILIES[costs.family[0]]) == ("modelled", "elementwise")
    assert costs.launches.sum() == 1
    assert 0 < costs.time_us[0, 0] < 5
