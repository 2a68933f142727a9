"""The shipped constants against the published runs."""

import numpy as np
import pytest

from kerbitat.cluster.step.memory import memory_of
from kerbitat.cost.training_runs import fitted


@pytest.fixture(scope="module")
def runs(data):
    pytest.importorskip("pandas")
    pytest.importorskip("scipy")
    from fit.cluster.runs import load

    return load(data)


def test_each_publishers_step_times(runs):
    from fit.cluster.training import TimedRuns

    timed = TimedRuns(runs)
    errors = np.abs(np.expm1(timed.log_errors(fitted())))
    for publisher in set(timed.publisher[~timed.has_experts]):
        assert errors[(timed.publisher == publisher) & ~timed.has_experts].mean() < 0.1, publisher
    assert errors[timed.has_experts].mean() < 0.15


@pytest.mark.parametrize("publisher", ["SimuMax", "torchtitan"])
def test_peak_memory(runs, publisher):
    own = [run for run in runs if run.peak_bytes and run.publisher == publisher]
    assert np.median([abs(memory_of(run.candidate()).sum() / run.peak_bytes - 1) for run in own]) < 0.1
