"""Reading the folder of measurements."""

import json

import pytest

pytest.importorskip("scipy")

from fit.host.runs import read_runs
from fit.sources import recorded


def test_a_step_that_was_timed_but_not_traced_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(recorded, "read_sweeps", list)
    truth = tmp_path / "truth"
    truth.mkdir()
    (truth / "cases.jsonl").write_text("")
    (truth / "times.jsonl").write_text(json.dumps({"workload": "lora", "step_ms": 5.0, "host_return_ms": 4.0}))
    assert recorded.observations(tmp_path, traces={}) == []
    assert read_runs(tmp_path) == []
