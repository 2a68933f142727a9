import pytest

from kerbitat import KerbitatError, estimate_serving, search_serving
from kerbitat.cluster.job.hardware import read_cluster
from kerbitat.serving.job import read_job
from kerbitat.serving.layouts import replica_layouts
from tests.serving.jobs import LLAMA_70B, WITH_EXPERTS, job

CHAT = {"request_rate": 60, "max_ttft_ms": 300, "max_tpot_ms": 15}


def test_the_ranking_is_by_cost_and_each_can_be_estimated_again():
    ranking = search_serving(job(gpu=None, **CHAT), gpus=["A100", "H100", "B200"])
    costs = [one.usd_per_million_tokens for one in ranking]
    assert len(costs) == 3
    assert costs == sorted(costs)
    for one in ranking:
        again = estimate_serving(job(gpu=one.gpu, layout=one.layout, **CHAT))
        assert (again.ttft_ms, again.tpot_ms) == pytest.approx((one.ttft_ms, one.tpot_ms))
        assert one.ttft_ms <= 300
        assert one.tpot_ms <= 15


def test_no_deployment_of_fewer_gpus_meets_the_limits():
    best = search_serving(job(**CHAT))[0]
    assert best.gpus > 1
    for tp in (1, 2, 4):
        for replicas in range(1, (best.gpus - 1) // tp + 1):
            fewer = estimate_serving(job(layout={"tp": tp, "replicas": replicas}, **CHAT))
            assert not fewer.meets_limits or fewer.capacity_requests_per_s * 0.85 < 60


def test_the_curve_trades_speed_for_cost():
    curve = search_serving(job()).curve
    speeds = [point.tokens_per_s_per_user for point in curve]
    costs = [point.usd_per_million_tokens for point in curve]
    assert len(curve) > 5
    assert speeds == sorted(speeds, reverse=True)
    assert costs == sorted(costs, reverse=True)


def test_with_no_load_every_request_has_room():
    for one in search_serving(job(output_tokens=4000)):
        assert one.concurrency <= one.requests_that_fit


def test_a_given_tp_grows_no_pipeline():
    assert [one.layout["pp"] for one in search_serving(job(gpu="L40S", layout={"tp": 2}, concurrency=8))] == [1]


def test_an_answer_of_one_token_has_no_limit_on_tpot():
    limited, free = (search_serving(job(output_tokens=1, **keys))[0] for keys in ({"max_tpot_ms": 1}, {}))
    assert limited.concurrency == free.concurrency


def test_a_miss_names_the_limit():
    with pytest.raises(KerbitatError, match=r"for each replica, the mean TPOT is [\d.]+ ms, over the limit of 1\. "):
        search_serving(job(LLAMA_70B, request_rate=1, max_ttft_ms=5000, max_tpot_ms=1))


def test_a_price_needs_its_gpu():
    with pytest.raises(KerbitatError, match="which GPU"):
        search_serving(job() | {"cluster": {"usd_per_gpu_hour": 2}})


@pytest.mark.parametrize(("engine", "has_both"), [("vllm", True), ("trtllm", False)])
def test_layouts_are_those_that_the_engine_runs(engine, has_both):
    fabric = read_cluster({"gpu": "GB200", "gpus": 1}).fabric
    layouts = replica_layouts(read_job(job(WITH_EXPERTS, engine=engine)), fabric, {})
    assert any(one.tp > 1 and one.dp_attention > 1 for one in layouts) == has_both


def test_experts_may_span_servers():
    fabric = read_cluster({"gpu": "H100", "gpus": 1}).fabric
    assert max(one.ep for one in replica_layouts(read_job(job(WITH_EXPERTS)), fabric, {})) == 16
