"""How a step's time answers to the job."""

import subprocess
import sys

import pytest

from kerbitat import estimate
from kerbitat.cluster.step.schedule import MOST_SLOTS, simulate
from kerbitat.gpus import find
from kerbitat.gpus.memory import usable_bytes
from kerbitat.notices import Weight
from tests.cluster.jobs import GPT, LLAMA_8B, job

LARGE = GPT | {"layers": 48, "hidden": 6144, "heads": 48}


def test_the_parts_add_up():
    e = estimate(job(LLAMA_8B, {"tokens": 1e12}, {"usd_per_gpu_hour": 2}, dp=4, tp=2, pp=2, cp=2, zero=1))
    assert sum(e.ms_by_cause.values()) == pytest.approx(e.step_ms)
    assert sum(e.memory_bytes_by_kind.values()) == e.peak_memory_bytes
    assert e.low_ms < e.step_ms < e.high_ms
    assert all(layer.backward.compute_ms == 0 for layer in e.layers if not layer.backward.tensor_cores)
    assert e.tokens_per_s == pytest.approx(64 * 2048 / e.step_ms * 1e3)
    assert e.days == pytest.approx(1e12 / e.tokens_per_s / 86400)
    assert e.cost_usd == pytest.approx(e.days * 24 * 32 * 2) == pytest.approx(1000 * e.usd_per_billion_tokens)


def test_one_gpu_sends_nothing():
    e = estimate(job())
    assert not any(e.sent_bytes_by_group.values())
    assert {cause for cause, ms in e.ms_by_cause.items() if ms} == {"compute", "memory", "host", "optimizer"}


def test_only_a_job_on_several_gpus_leaves_room_for_nccl():
    assert estimate(job()).capacity_bytes == usable_bytes(find("H100"))
    assert estimate(job(dp=2)).capacity_bytes == usable_bytes(find("H100"), communicates=True)


def test_a_layout_that_does_not_fit_says_so():
    e = estimate(job(LLAMA_8B))
    assert not e.fits
    assert any("does not fit" in warning for warning in e.warnings)


def test_each_warning_is_a_notice_with_its_code_and_figures():
    e = estimate(job(LLAMA_8B | {"layers": 65}, pp=2))
    too_large, uneven = e.notices
    assert e.warnings == [too_large.text, uneven.text]
    assert (too_large.code, too_large.weight) == ("cluster_does_not_fit", Weight.CRITICAL)
    assert too_large.fields["peak_gib"] == e.peak_memory_bytes / 2**30
    assert (uneven.code, uneven.fields) == ("cluster_uneven_stages", {"pp": 2, "layers": 65})


@pytest.mark.parametrize(("stages", "micro_batches", "chunks"), [(1, 3, 1), (4, 2, 1), (4, 8, 1), (4, 8, 3), (2, 2, 4)])
def test_equal_stages_leave_the_known_bubble(stages, micro_batches, chunks):
    schedule = simulate([(1.0, 2.0)] * stages, micro_batches, chunks)
    assert schedule.length_ms == pytest.approx(3 * (micro_batches + (stages - 1) / chunks))
    assert len(schedule.slots) == 2 * stages * micro_batches * chunks


@pytest.mark.parametrize("stages", [8, 80, 2048])
def test_a_long_schedule_is_cut_short(stages):
    schedule = simulate([(1.0, 2.0)] * stages, 10**6, 2)
    assert schedule.micro_batches < 10**6
    assert len(schedule.slots) <= MOST_SLOTS


@pytest.mark.parametrize(
    ("layers", "layout"),
    [(48, {"pp": 8}), (48, {"pp": 2}), (48, {"pp": 4, "interleave": 4}), (46, {"pp": 8}), (43, {"pp": 8})],
)
def test_the_closed_form_agrees_with_the_schedule_run_pass_by_pass(layers, layout):
    e = estimate(job(LARGE | {"layers": layers}, {"global_batch": 32}, tp=8, **layout))
    outside = sum(e.ms_by_cause[cause] for cause in ("data_parallel", "optimizer", "stragglers"))
    assert e.schedule().length_ms == pytest.approx(e.step_ms - outside, rel=0.03)


def test_interleaving_trades_the_bubble_for_sends_and_memory():
    plain, woven = (estimate(job(LARGE, tp=8, pp=8, interleave=chunks)) for chunks in (1, 3))
    assert woven.ms_by_cause["pipeline_bubble"] < 0.4 * plain.ms_by_cause["pipeline_bubble"]
    assert woven.ms_by_cause["pipeline_sends"] == pytest.approx(3 * plain.ms_by_cause["pipeline_sends"])
    held = [e.memory_bytes_by_kind["activations"] for e in (plain, woven)]
    assert held[1] / held[0] == pytest.approx(1 + 7 / (8 * 3))  # as in Korthikanti et al. 2022


@pytest.mark.parametrize(("key", "cause"), [("tp_overlap", "tensor_parallel"), ("dp_overlap", "data_parallel")])
def test_overlap_hides_traffic_but_not_for_free(key, cause):
    layout = {"dp": 8, "tp": 4, "sequence_parallel": True, "micro_batch": 4, "zero": 1}
    bare, hidden = (estimate(job(LARGE, **layout, **{key: on})).ms_by_cause[cause] for on in (False, True))
    assert 0 < hidden < 0.6 * bare


def test_traffic_hides_only_as_long_as_there_is_work():
    slow, slower = (estimate(job(cluster={"network_gb_s_per_node": gb_s}, dp=16, zero=3)) for gb_s in (1, 0.5))
    assert slower.step_ms == pytest.approx(2 * slow.step_ms, rel=0.05)


def test_small_layers_wait_for_the_host_and_are_less_certain():
    small, large = estimate(job(GPT | {"hidden": 256, "vocab": 1024})), estimate(job(LARGE, micro_batch=8))
    assert small.ms_by_cause["host"] > 0.5 * small.step_ms
    assert large.ms_by_cause["host"] < 0.02 * large.step_ms
    assert small.high_ms / small.step_ms > 1.2 * large.high_ms / large.step_ms
    assert estimate(job(GPT | {"hidden": 256, "vocab": 1024}, cluster={"host_speed": 2})).step_ms < 0.6 * small.step_ms


@pytest.mark.parametrize(
    ("faster", "slower"),
    [
        ({"training": {"precision": "fp8"}}, {}),
        ({}, {"training": {"attention": "unfused"}}),
        ({}, {"training": {"kernels": "eager"}}),
        ({"cluster": {"gpu": "B200"}}, {}),
        ({}, {"cluster": {"gpu": "A100"}}),
        ({}, {"cluster": {"link": "pcie"}}),
        ({}, {"recompute": "attention"}),
        ({"recompute": "attention"}, {"recompute": "full"}),
    ],
)
def test_what_should_be_faster_is(faster, slower):
    times = [estimate(job(LLAMA_8B, tp=2, micro_batch=4, **changes)).step_ms for changes in (faster, slower)]
    assert times[0] < times[1]


def test_defaults_that_move_the_answer_are_stated():
    assert not estimate(job(dp=8)).assumptions
    assert "no layout" in estimate(job(cluster={"gpus": 8})).assumptions[0]
    stated = " ".join(estimate(job(dp=16, zero=3)).assumptions)
    assert "eager PyTorch" in stated
    assert "400 GB/s" in stated


def test_what_no_run_checks_is_marked_and_has_a_wider_range():
    dense, sparse = (estimate(job(LARGE | more, (), {"gpu": "A100"}, micro_batch=8)) for more in ({}, {"experts": 2}))
    assert any("No published run" in warning for warning in sparse.warnings)
    assert sparse.high_ms / sparse.step_ms > dense.high_ms / dense.step_ms


def test_no_torch_is_needed():
    code = f"import sys; sys.modules['torch'] = None; import kerbitat; print(kerbitat.estimate({job()}).fits)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True\n"
