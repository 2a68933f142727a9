"""The sentence that a report opens with."""

import re
import tomllib

import pytest
from msgspec import structs

import kerbitat
from kerbitat.measure.bench.results import Benchmark, Check, Timing
from kerbitat.notices import Notice, Weight, texts
from kerbitat.prediction.forecast import Forecast
from kerbitat.report import compare, estimate, predict, search
from kerbitat.report.answer import answer, explanation, picks, subject
from kerbitat.report.html import bench
from tests.made import JOB, profile_of

GIB = 2**30


def said(gpus, prices=None, deadline_hours=None, **profile):
    predictions = kerbitat.predict_all(profile_of(["aten::mm"] * 50, **profile), gpus)
    choice = kerbitat.choose(predictions, steps=1e6, prices=prices, deadline_hours=deadline_hours)
    return re.sub(r"[\d.]+ (ms|GiB)", "X", answer(Forecast(source="", predictions=predictions, job={}, choice=choice)))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"gpus": ["L4"]}, "The L4 takes X a step: 0.33× the speed of your H100 SXM."),
        ({"prices": {"L4": 0.01}}, "The H100 SXM is fastest, at X a step. The L4 costs least."),
        ({"prices": {"L4": 99}}, "The H100 SXM is fastest, at X a step. It also costs least."),
        ({"deadline_hours": 1}, "The H100 SXM is fastest, at X a step. No GPU meets the deadline."),
        ({"peak_memory_bytes": 40 * GIB}, "Only the H100 SXM fits. It takes X a step."),
        ({"peak_memory_bytes": 400 * GIB}, "This step needs X, and fits none of these GPUs."),
        ({"gpus": ["H100", "H200"]}, "is among the fastest"),
        ({"kernel_us": 2.0, "launch_us": 400.0}, "A GPU faster than your H100 SXM won't help"),
    ],
)
def test_a_forecast_is_answered_in_a_sentence(case, expected):
    assert expected in said(**{"gpus": ["L4", "H100"], **case})


def test_warnings_are_shown_with_the_weightiest_first():
    notices = [Notice("remark", "A remark.", Weight.REMARK), Notice("major", "Far off.", Weight.MAJOR)]
    warned = {"notices": notices, "warnings": texts(notices)}
    profile = profile_of(["aten::mm"])
    compared = structs.replace(kerbitat.compare(profile, profile), **warned)
    estimated = structs.replace(kerbitat.estimate(tomllib.loads(JOB)), **warned)
    for blocks in (compare.blocks(compared, 5), estimate.blocks(estimated), search.winner(estimated, "")):
        assert blocks[-1].lines == ["Far off.", "A remark."]
    smaller = structs.replace(estimated, gpus=8, notices=notices[:1], warnings=["A remark."])
    assert [notice.text for notice in search.notices_by_cluster([smaller, estimated])] == [
        "16 × H100 SXM: Far off.",
        "A remark.",
    ]


def test_the_subject_gives_the_batch():
    assert subject(structs.replace(forecast_of(batch=32), source="net")) == "net, batch 32"


def timing(name, ms, status="passed", check="outputs"):
    return Timing(name=name, median_ms=ms, q1_ms=0.98 * ms, q3_ms=1.02 * ms, checks=[Check(check, status, "")])


@pytest.mark.parametrize(
    ("timings", "expected"),
    [
        ([timing("slow", 4), timing("fast", 2)], "fast takes 2.00 ms: 2.00× as fast as slow."),
        ([timing("a", 2), timing("b", 2.02)], "a and b tie, at about 2.00 ms."),
        (
            [timing("wrong", 1, "failed"), timing("right", 2)],
            "right takes 2.00 ms. Timings that failed a check are left out.",
        ),
        ([timing("a", 1, "failed", "clocks")], "a takes 1.00 ms. The timings were disturbed, so take them with care."),
        ([timing("wrong", 1, "failed")], "No timing passed its checks, so these figures cannot be trusted."),
    ],
)
def test_only_a_sound_timing_wins_a_benchmark(timings, expected):
    passed = all(t.checks[0].status == "passed" for t in timings)
    result = Benchmark(
        median_ms=1, gpu=None, cache=None, cuda_graphs=False, passed=passed, results=timings, warnings=[]
    )
    assert bench.page(result).answer == expected


def forecast_of(deadline_hours=None, **changes):
    predictions = kerbitat.predict_all(profile_of(["aten::mm"]), ["H100", "H200"])
    predictions = [structs.replace(prediction, **changes) for prediction in predictions]
    choice = kerbitat.choose(predictions, steps=10, deadline_hours=deadline_hours)
    return Forecast(source="", predictions=predictions, job={"steps": 10}, choice=choice)


@pytest.mark.parametrize(("hours", "title"), [(24, "1 day"), (36, "1.5 days"), (24 * 11, "11 days"), (1, "1 h")])
def test_a_deadline_is_named_in_good_english(hours, title):
    assert picks(forecast_of(hours).choice)[-1][0] == f"Cheapest in {title}"


def test_of_equal_gpus_the_one_picked_as_fastest_comes_first():
    forecast = forecast_of(step_ms=5.0)
    forecast.predictions.reverse()
    assert forecast.rows()[0].prediction.gpu == forecast.choice.fastest.gpu


def test_a_step_that_does_not_generate_has_no_growing_cache():
    assert "KV cache" not in predict.table(forecast_of(memory_bytes_by_kind={"kv_cache": GIB})).note


def test_a_share_that_rounds_to_nothing_is_left_out():
    prediction = forecast_of(share_by_basis={"modelled": 0.9999, "fallback": 0.0001}).predictions[0]
    assert "fallback" not in repr(predict.facts(prediction))


@pytest.mark.parametrize(
    ("gib_by_kind", "ending"),
    [
        ({"weights": 30, "gradients": 30, "optimizer": 60}, "shard them (--gpus 8 --parallel fsdp)."),
        ({"weights": 120}, "or split them."),
        ({"weights": 1, "activations": 119}, "the GPU has 80.0 GiB."),
    ],
)
def test_a_step_that_does_not_fit_is_explained_by_its_memory_first(gib_by_kind, ending):
    by_kind = {kind: gib * GIB for kind, gib in gib_by_kind.items()}
    memory = {"peak_memory_bytes": 120 * GIB, "capacity_bytes": 80 * GIB, "memory_bytes_by_kind": by_kind}
    prediction = forecast_of(fits=False, **memory).predictions[0]
    first, *rest = explanation(prediction)
    assert first.startswith("It does not fit: the step needs 120 GiB")
    assert first.endswith(ending)
    assert rest == prediction.explanation == explanation(structs.replace(prediction, fits=True))
