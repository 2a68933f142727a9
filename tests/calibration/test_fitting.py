import json
import random
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from kerbitat.cost import model_id, price_calls
from kerbitat.cost.calibration import calibrated
from kerbitat.gpus import find
from kerbitat.gpus.user import store
from kerbitat.measure.calibration import fit
from kerbitat.record import make_call
from kerbitat.record.sweep import Point, Trial, decode_sweep

SAMPLE = Path(__file__).parent / "samples/h200.gpu.json"
SWEEP = decode_sweep(store.read(SAMPLE).sweep, SAMPLE)
CALLS = [point.call for point in SWEEP.trials[0].points]


def as_if_on(gpu):
    """The sample's calls, with the times that the model gives them on this GPU."""
    trials = []
    for trial in SWEEP.trials:
        calls = [point.call for point in trial.points]
        times = price_calls(calls, [gpu], trial.settings).time_us[0].tolist()
        trials.append(replace(trial, points=list(map(Point, calls, times))))
    return replace(SWEEP, trials=trials)


def total_us(gpu):
    return price_calls(CALLS, [gpu]).time_us.sum()


@pytest.mark.parametrize("slower", [{"dram": 1.3, "sm": 1.15}, {"half": 4.0, "tf32": 4.0}])
def test_planted_factors_are_found(slower):
    own = dict(calibrated(find("H200"), as_if_on(find("H200")).trials).calibration)
    planted = replace(find("H200"), calibration=tuple((term, f * slower.get(term, 1)) for term, f in own.items()))
    gpu, errors = fit(find("H200"), as_if_on(planted))
    assert errors[0].left_out_pct < 2.5
    assert errors[0].before_pct > 8
    assert total_us(gpu) == pytest.approx(total_us(planted), rel=0.02)


def test_a_disturbed_workload_barely_moves_the_fit_but_shows_in_its_error():
    sweep = as_if_on(find("H200"))
    sweep.trials[0].points = [Point(point.call, 5 * point.time_us) for point in sweep.trials[0].points]
    gpu, errors = fit(find("H200"), sweep)
    assert total_us(gpu) == pytest.approx(total_us(find("H200")), rel=0.02)
    assert errors[0].left_out_pct > 75 / len(sweep.trials)


def test_the_error_is_of_workloads_that_the_fit_has_not_seen():
    sweep = as_if_on(find("H200"))
    only, *others = (trial for trial in sweep.trials if trial.workload.startswith(("lstm", "gru")))
    only.points = [Point(point.call, 2 * point.time_us) for point in only.points]
    sweep.trials = [trial for trial in sweep.trials if trial not in others]
    rnn = next(error for error in fit(find("H200"), sweep)[1] if error.of == "rnn")
    assert rnn.left_out_pct == pytest.approx(50, abs=3)


def test_ops_without_a_rule_are_left_out():
    unknown = Trial("custom", points=[Point(make_call("mylib::op", CALLS[0].tensor(0)), 1e6)])
    assert calibrated(find("H200"), [unknown, Trial("empty")]).calibration == ()


def test_a_file_made_for_another_model_is_fitted_again(cli, tmp_path):
    file = json.loads(SAMPLE.read_text())
    file["gpu"] |= {"name": "Z9", "calibration": [["dram", 9.0]], "calibrated_for": "an older one"}
    (tmp_path / "old.json").write_text(json.dumps(file))
    assert cli("gpus", "add", tmp_path / "old.json").code == 0
    fresh = find("Z9")
    assert fresh.calibrated_for == model_id()
    assert dict(fresh.calibration)["dram"] < 2

    # As if kerbitat were upgraded after the file was added.
    store.path_of("Z9").write_text(json.dumps(file))
    stale = store.read(store.path_of("Z9")).gpu
    assert total_us(stale) == pytest.approx(total_us(fresh), rel=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":3', "Upgrade"),
        ('"trials":[', '"trials":[7,', "measurements in"),
        ('"sms":132', '"sms":0', "streaming multiprocessors"),
        ("}]}}", "", "damaged"),
    ],
)
def test_a_damaged_calibration_is_refused(cli, tmp_path, old, new, cause):
    (tmp_path / "bad.json").write_text(SAMPLE.read_text().replace(old, new))
    result = cli("gpus", "add", tmp_path / "bad.json")
    assert result.code == 2
    assert cause in result.err


def test_a_mutated_calibration_is_added_or_refused(cli, tmp_path):
    file = json.loads(SAMPLE.read_text())
    file["gpu"]["calibrated_for"] = "an older one"
    file["sweep"]["trials"] = [trial | {"points": trial["points"][:2]} for trial in file["sweep"]["trials"][:10]]
    rng, text, codes = random.Random(0), json.dumps(file), set()
    numbers = list(re.finditer(r"\b\d+(\.\d+)?\b", text))
    for found in rng.sample(numbers, 20):
        odd = rng.choice(["0", "-1", "1e300", "9" * 18, "null", '"x"', "[]"])
        (tmp_path / "odd.json").write_text(text[: found.start()] + odd + text[found.end() :])
        codes.add(cli("gpus", "add", tmp_path / "odd.json").code)
    assert codes == {0, 2}
