"""A dry run's host: the Python that it counts, and the speed that this machine was measured at."""

import json
import os
import sys
from pathlib import Path

import pytest
from msgspec import structs

import kerbitat
from kerbitat.capture import this_host
from kerbitat.record import Host
from kerbitat.simulate.constants import fitted
from tests.dry.helpers import mlp, record, training

torch = pytest.importorskip("torch")


def half_width(prediction):
    return (prediction.high_ms - prediction.low_ms) / 2 / prediction.step_ms


def launch_bound():
    return training(lambda: mlp(8, 30), 2, 8)


def test_python_between_ops_takes_its_time():
    def step_ms(calls):
        def step():
            x = torch.ones(1, device="cuda")
            for _ in range(100):
                for _ in range(calls):
                    (lambda: None)()
                x = x + 1

        return kerbitat.predict(record(step), "H100").step_ms

    assert step_ms(50) - step_ms(0) == pytest.approx(100 * 50 * fitted().op_host_us["python_call"] / 1e3, rel=0.05)


def test_a_step_wakes_autograds_thread_once_however_many_backward_passes_it_has():
    def step_us(passes):
        def step():
            for _ in range(passes):
                torch.ones(1, device="cuda", requires_grad=True).exp().backward()

        return 1e3 * kerbitat.predict(record(step), "H100").step_ms

    each_pass_us = step_us(2) - step_us(1)
    assert step_us(1) - each_pass_us == pytest.approx(fitted().op_host_us["autograd_thread"], rel=0.05)


def many_layers(device):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, device=device) for _ in range(50)))
    x = torch.ones(2, 8, device=device)
    return lambda: model(x).sum().backward()


def a_cell_in_a_loop(device):
    cell = torch.nn.Linear(8, 8, device=device)
    x = torch.ones(2, 8, device=device)
    return lambda: sum(cell(x).sum() for _ in range(50)).backward()


def many_weights_to_update(device):
    weights = [torch.ones(8, device=device, requires_grad=True) for _ in range(100)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer = torch.optim.SGD(weights, momentum=0.9, foreach=True)
    return lambda: (optimizer.step(), weights[0].sum())


def calls_on_the_cpu(step):
    step()
    events = []
    sys.setprofile(lambda frame, event, _: events.append((event, frame.f_code.co_name)))
    try:
        step()
    finally:
        sys.setprofile(None)
    return sum(event == "call" and name != "<listcomp>" for event, name in events)


@pytest.mark.parametrize("build", [many_layers, a_cell_in_a_loop, many_weights_to_update])
def test_as_many_calls_are_counted_as_the_step_makes_outside_a_dry_run(build):
    counted = sum(op.python_calls for op in kerbitat.dry_run(lambda: build("cuda")).ops)
    assert counted == pytest.approx(calls_on_the_cpu(build("cpu")), rel=0.2)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return 2 * x


def in_a_function(x):
    return Twice.apply(x)


def after_an_event(x):
    torch.cuda.Event().record()
    return 2 * x


def after_a_count(x, steps=torch.zeros(())):  # noqa: B008
    steps.add_(1)
    return 2 * x


@pytest.mark.parametrize(
    ("double", "kind"),
    [(in_a_function, "autograd_function"), (after_an_event, "stream_call"), (after_a_count, "cpu_op")],
)
def test_slow_ways_into_pytorch_are_counted_and_take_their_time(double, kind):
    def step():
        x = torch.ones(1, device="cuda")
        for _ in range(100):
            x = double(x)

    counted = record(step)
    assert {dict(op.host_work).get(kind) for op in counted.ops[1:]} == {2 if kind == "stream_call" else 1}
    uncounted = structs.replace(counted, ops=[structs.replace(op, host_work=()) for op in counted.ops])
    added_ms = kerbitat.predict(counted, "H100").step_ms - kerbitat.predict(uncounted, "H100").step_ms
    count = sum(dict(op.host_work).get(kind, 0) for op in counted.ops)
    assert added_ms == pytest.approx(count * fitted().op_host_us[kind] / 1e3, rel=0.02)


@pytest.mark.parametrize("work", [("unknown", 1), ("cpu_op", -1)])
def test_a_file_with_impossible_work_is_refused(work, tmp_path):
    profile = launch_bound()
    profile.ops[0].host_work = (work,)
    profile.save(tmp_path / "damaged.kerbitat")
    with pytest.raises(kerbitat.KerbitatError, match="impossible work"):
        kerbitat.load(tmp_path / "damaged.kerbitat")


def test_the_casts_of_a_what_if_run_no_python_of_their_own():
    mixed = training(lambda: mlp(8, 30), 2, 8, amp=torch.bfloat16)
    asked = kerbitat.predict(launch_bound(), "H100", precision="bf16")
    assert asked.step_ms == pytest.approx(kerbitat.predict(mixed, "H100").step_ms, rel=0.03)


def test_a_profile_that_has_not_counted_it_takes_the_usual_amount_with_a_wider_range():
    counted = launch_bound()
    uncounted = structs.replace(counted, ops=[structs.replace(op, python_calls=-1) for op in counted.ops])
    known, guessed = (kerbitat.predict(profile, "H100") for profile in (counted, uncounted))
    assert guessed.step_ms == pytest.approx(known.step_ms, rel=0.15)
    assert half_width(guessed) > 1.2 * half_width(known)


def test_a_measured_host_sets_the_speed_of_later_dry_runs_and_narrows_the_range_on_its_own_gpu():
    usual = kerbitat.predict(launch_bound(), "H100")
    this_host.remember(Host(2 * fitted().usual_launch_us, "H100 SXM"))
    here, elsewhere = (kerbitat.predict(launch_bound(), gpu) for gpu in ("H100", "A100"))
    assert here.step_ms == pytest.approx(2 * usual.step_ms, rel=0.01)
    assert half_width(here) < half_width(usual) < half_width(elsewhere)
    assert "dry run's machine" in " ".join(here.explanation)


@pytest.mark.parametrize("change", [{"machine": "another"}, {"version": 99}, {"host": {"launch_us": 0}}])
def test_a_measurement_of_another_machine_or_a_damaged_one_is_not_used(change):
    this_host.remember(Host(17.0, "H100 SXM"))
    path = Path(os.environ["KERBITAT_HOME"], "host.json")
    assert this_host.remembered() == Host(17.0, "H100 SXM")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert launch_bound().host is None


def test_version_1_of_its_file_keeps_its_meaning(monkeypatch):
    sample = '{"format":"kerbitat-host","version":1,"machine":"box","host":{"launch_us":6.5,"gpu":"L4"}}'
    Path(os.environ["KERBITAT_HOME"], "host.json").write_text(sample)
    monkeypatch.setattr("platform.node", lambda: "box")
    assert this_host.remembered() == Host(6.5, "L4")


def test_a_home_that_cannot_be_written_to_loses_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERBITAT_HOME", str(tmp_path / "file"))
    this_host.remember(Host(17.0))
    assert this_host.remembered() is None


def test_code_that_the_compiler_has_rewritten_is_counted_though_it_cannot_be_hashed():
    def double(x):
        return x + x

    double.__code__ = double.__code__.replace(co_consts=(*double.__code__.co_consts, {}))

    def build():
        x = torch.ones(8, device="cuda")
        return lambda: double(x)

    (op,) = kerbitat.dry_run(build).ops
    assert op.python_calls >= 1
