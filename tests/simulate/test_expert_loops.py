"""Grouped matmuls where PyTorch has no kernel for them."""

import pytest

import kerbitat
from kerbitat.ops.work import USERS_COSTS
from kerbitat.record import Call, Op, Profile, Tensor, make_call
from tests.simulate.building import mm

LAYERS, EXPERTS, ROWS, WIDTH = 10, 128, 4096, 256
EACH_EXPERT_US = 8.9  # measured on an H200: a Qwen3 MoE's prefill in fp16, less that in bf16


def step_of_experts(dtype="bfloat16", has_offsets=True):
    rows = Tensor((ROWS, WIDTH) if has_offsets else (EXPERTS, ROWS // EXPERTS, WIDTH), dtype)
    offsets = Tensor((EXPERTS,), "int32") if has_offsets else None
    call = make_call("aten::_grouped_mm", rows, Tensor((EXPERTS, WIDTH, WIDTH), dtype), offsets, outputs=(rows,))
    return Profile(origin="dry", calls=[call], ops=[Op(0, python_calls=0)] * LAYERS)


def launches(prediction):
    return {op.name: op.launches for op in prediction.breakdown().ops}


@pytest.mark.parametrize(("gpu", "dtype"), [("A100", "bfloat16"), ("RTX 5090", "bfloat16"), ("H100", "float16")])
def test_the_host_waits_and_then_launches_a_matmul_for_each_expert(gpu, dtype):
    prediction = kerbitat.predict(step_of_experts(dtype), gpu)
    assert launches(prediction)["aten::_local_scalar_dense"] == LAYERS
    assert prediction.bound == "host"
    assert prediction.step_ms == pytest.approx(LAYERS * EXPERTS * EACH_EXPERT_US / 1e3, rel=0.2)
    explanation = " ".join(prediction.explanation)
    assert "one matmul for each expert" in explanation
    assert f"waits for the GPU {LAYERS} times" in explanation


@pytest.mark.parametrize(("gpu", "has_offsets"), [("H100", True), ("B200", True), ("A100", False)])
def test_one_kernel_serves_all_experts_where_pytorch_has_one(gpu, has_offsets):
    prediction = kerbitat.predict(step_of_experts(has_offsets=has_offsets), gpu)
    assert list(launches(prediction)) == ["aten::_grouped_mm"]
    assert prediction.step_ms < 1
    assert "each expert" not in " ".join(prediction.explanation)


def test_a_gpu_gets_the_same_answer_in_the_same_place_whatever_others_are_listed():
    names = ["A100", "H100", "L40S", "B200", "A100"]
    together = kerbitat.predict_all(step_of_experts(), names)
    alone = [kerbitat.predict(step_of_experts(), name) for name in names]
    assert [one.gpu for one in together] == [one.gpu for one in alone]
    assert [one.step_ms for one in together] == pytest.approx([one.step_ms for one in alone])


def test_a_cost_that_the_user_has_registered_holds_on_every_gpu(monkeypatch):
    monkeypatch.setitem(USERS_COSTS, "aten::_grouped_mm", lambda call: kerbitat.Work(flops=1e9, nbytes=1e6))
    assert list(launches(kerbitat.predict(step_of_experts(), "A100"))) == ["aten::_grouped_mm"]


def test_one_without_shapes_stays_as_it_is():
    profile = Profile(origin="dry", calls=[Call("aten::_grouped_mm"), mm()], ops=[Op(0), Op(1)])
    assert "each expert" not in " ".join(kerbitat.predict(profile, "A100").explanation)
