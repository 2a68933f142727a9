"""The fit finds what was planted, in the same physics that predictions use."""

import random
from dataclasses import replace

import numpy as np
import pytest

pytest.importorskip("torch")

from fit import folds, training
from fit.observations import Anchor, Observation, runs_of, subsample
from fit.parameters import starting_point
from kerbitat.cost import price_calls
from kerbitat.cost.model.fitted import model
from kerbitat.gpus import find
from kerbitat.record import Settings, Tensor, make_call

GPUS = [find(name) for name in ("A100", "RTX 4090", "T4")]


def matmuls(count):
    rng = random.Random(0)
    sizes = ([64 * rng.randint(4, 64) for _ in range(3)] for _ in range(count))
    return [make_call("aten::mm", Tensor((m, k), "float16"), Tensor((k, n), "float16")) for m, n, k in sizes]


def observed(calls, slowness=(1, 1, 1)):
    return [
        Observation("traces", gpu, runs_of([(call, 1)], gpu, Settings()), time_us * factor)
        for gpu, row, factor in zip(GPUS, price_calls(calls, GPUS).time_us, slowness, strict=True)
        for call, time_us in zip(calls, row, strict=True)
    ]


def test_fitting_and_predicting_give_the_same_times():
    assert training.errors_of(observed(matmuls(20)), model().parameters) == pytest.approx(0, abs=1e-4)


def test_a_planted_slowdown_is_learnt_and_the_fit_repeats(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_BATCH_COUNT", 2)
    calls = matmuls(100)
    seen, unseen = observed(calls[:80], (1, 1.5, 1)), observed(calls[80:], (1, 1.5, 1))
    start = starting_point(seen)
    for name in "ab":
        folds.save(tmp_path / name, fitted := training.train(seen, start, 80))
    assert np.abs(training.errors_of(unseen, start)).mean() > 0.12
    assert np.abs(training.errors_of(unseen, fitted)).mean() < 0.06
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_a_left_out_gpu_is_hidden_as_a_source_too():
    (run,) = runs_of([(matmuls(1)[0], 1)], GPUS[0], Settings())
    anchored = Observation("op pairs", GPUS[0], [run._replace(anchor=Anchor(GPUS[2], run.parts, 9.0))], 5.0)
    assert folds.Fold("", 1, gpus="T4").hides(anchored)
    assert not folds.Fold("", 1, gpus="4090").hides(anchored)


def test_a_subsample_of_ops_keeps_the_total():
    costs = [1.1**-i for i in range(200)]
    kept = subsample(costs)
    assert len(kept) < 80
    assert sum(costs[i] * scale for i, scale in kept) == pytest.approx(sum(costs))


def test_steps_on_old_software_do_not_move_the_networks(monkeypatch):
    """They see the same pull towards zero as any others, so two opposite slowdowns leave the same weights."""
    monkeypatch.setattr(training, "_BATCH_COUNT", 1)

    def network_after(dataset, slowness):
        seen = [replace(one, dataset=dataset) for one in observed(matmuls(10), (slowness,) * 3)]
        fitted = training.train(seen, starting_point(seen), 5)
        return np.concatenate([fitted[name].ravel() for name in sorted(fitted) if name.startswith("gemm.w")])

    old = "published on older software"
    assert network_after(old, 0.3) == pytest.approx(network_after(old, 3))
    assert network_after("traces", 0.3) != pytest.approx(network_after("traces", 3))
