"""The measurements in the repository: they are whole, small, and keep the held-out workloads out of every fit."""

import json

import pytest

import kerbitat
from fit.families import family_of
from fit.recordings import condense
from fit.sources import recorded
from fit.sources.generated import with_generated_calls
from kerbitat.capture.live.cuda import usual_launch_us
from kerbitat.ops.builtin.generated import GENERATED
from measurements import add, data
from measurements.packing import read_packed, write_packed
from tests.traces.made import EXAMPLES

MOST_BYTES = 20e6


def test_they_are_small():
    kept = [path for path in data.FOLDER.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert sum(path.stat().st_size for path in kept) < MOST_BYTES


def test_each_case_and_step_has_its_input():
    inputs = [
        data.trace_path(case.trace, case.workload) if case.trace else data.dry_path(case.workload)
        for case in data.listed_cases()
    ]
    inputs += [data.dry_path(step.workload) for step in data.every_step() if step.workload in data.builds()]
    assert [path for path in inputs if not path.exists()] == []


def test_no_family_of_a_held_out_workload_is_in_any_fit():
    pytest.importorskip("pandas")
    from fit.timm_ops import read_ops

    held_out = [name for name in data.builds() if data.is_held_out(name)]
    fitted_on = [name for name in data.builds() if name not in held_out]
    fitted_on += [row.workload for row in (*data.steps_to_fit(), *data.listed_cases())]
    fitted_on += [recording.name for recording in recorded.read_sweeps()]
    fitted_on += [workload.model for workload in read_ops()]
    assert len(held_out) >= 30
    assert set(map(family_of, held_out)) & set(map(family_of, fitted_on)) == set()


def test_a_packed_trace_loses_only_the_last_digits_of_its_times(tmp_path):
    profile = kerbitat.load(EXAMPLES / "resnet50.kerbitat")
    write_packed(tmp_path / "packed", profile)
    packed = read_packed(tmp_path / "packed")
    assert packed.calls == profile.calls
    assert [(op.call, op.parent, op.module) for op in packed.ops] == [
        (op.call, op.parent, op.module) for op in profile.ops
    ]
    assert [(one.name, one.op, one.grid) for one in packed.kernels] == [
        (one.name, one.op, one.grid) for one in profile.kernels
    ]
    assert kerbitat.predict(packed, "L4").step_ms == pytest.approx(kerbitat.predict(profile, "L4").step_ms, rel=1e-3)


def test_a_packed_dry_run_loses_nothing(tmp_path):
    profile = kerbitat.load(EXAMPLES.parent / "tests/traces/samples/profile_v2.json")
    write_packed(tmp_path / "packed", profile)
    assert read_packed(tmp_path / "packed") == profile


def test_adding_a_campaign_twice_keeps_it_once_and_a_fit_never_sees_what_is_held_out(tmp_path, monkeypatch):
    data.builds()
    monkeypatch.setattr(data, "FOLDER", tmp_path)
    monkeypatch.setattr(data, "STEPS", tmp_path / "steps.jsonl")
    data.STEPS.touch()
    (tmp_path / "traces").mkdir()
    names = ["resnet50_amp", "falcon_compiled"]
    times = {"gpu": "NVIDIA H200", "step_ms": 60.0, "step_iqr_ms": 0.1, "host_return_ms": 20.0}
    (tmp_path / "times.jsonl").write_text("".join(json.dumps(times | {"workload": name}) + "\n" for name in names))
    for name in names:
        (tmp_path / f"{name}.json").write_bytes((EXAMPLES / "resnet50.kerbitat").read_bytes())

    add.add(tmp_path, "new")
    add.add(tmp_path, "new")
    assert [step.workload for step in data.every_step()] == names
    (step,) = data.steps_to_fit()
    assert (step.workload, step.kernels) == ("resnet50_amp", data.read_trace("new", "resnet50_amp").kernel_count)


def test_generated_kernels_are_paired_with_those_of_a_trace():
    recording = condense(data.read_trace("h100-modern", "llama_compiled"), "llama_compiled")
    pairs = zip(recording.samples, with_generated_calls(recording).samples, strict=True)
    paired = [(before, after) for before, after in pairs if after.call.name == GENERATED]
    assert len(paired) >= 10
    assert all(before.call.name.startswith("triton_") and before.kernels == after.kernels for before, after in paired)


def test_every_published_step_is_predicted_to_fit_where_it_ran():
    published = [case for case in data.listed_cases() if case.suite.startswith("dry-published")]
    gpus_by_workload = {}
    for case in published:
        gpus_by_workload.setdefault(case.workload, set()).add(case.gpu)
    too_large = [
        (workload, prediction.gpu)
        for workload, gpus in gpus_by_workload.items()
        for prediction in kerbitat.predict_all(data.read_dry_run(workload), sorted(gpus))
        if not prediction.fits
    ]
    assert len(published) > 90
    assert too_large == []


@pytest.mark.parametrize(("host_return_ms", "expected_ms"), [(20, 100 - 0.25 - 1.6), (95, 90)])
def test_kernels_take_the_whole_step_only_where_the_host_ran_ahead(host_return_ms, expected_ms):
    times = {"step_ms": 100, "step_iqr_ms": 0, "host_return_ms": host_return_ms, "kernel_sum_ms": 90}
    step = data.Step(workload="", gpu="H100", kernels=1000, **times)
    assert step.sustained_kernel_ms == pytest.approx(expected_ms)


def test_a_host_is_as_slow_as_its_shared_moments_but_not_as_one_stall():
    assert usual_launch_us([8] * 24 + [11] * 15 + [90]) == 11
    assert usual_launch_us([8] * 39 + [90]) == 8
