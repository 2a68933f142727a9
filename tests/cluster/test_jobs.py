"""The job's file and tables: what is read, and what is refused."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kerbitat import KerbitatError, estimate
from kerbitat.cluster.job.tables import read_job, tables_of
from tests.cluster.jobs import GPT, LLAMA_8B, job

SAMPLE = Path(__file__).parent / "samples/job-v1.toml"


def test_version_1_is_read_with_the_files_beside_it():
    e = estimate(SAMPLE)
    assert e.layout.items() >= tomllib.loads(SAMPLE.read_text())["layout"].items()
    assert [stage.layers for stage in e.stages] == [5, 3]
    assert e.cost_usd == pytest.approx(e.days * 24 * 32 * 2.5)
    fabric = read_job(SAMPLE).cluster.fabric
    assert fabric.network_gb_s_per_node == 200
    assert [(curve.op, curve.gpus) for curve in fabric.measured] == [("all_gather", 2)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_files_saved_on_windows_give_the_same_estimate(tmp_path, encoding):
    for file in SAMPLE.parent.iterdir():
        (tmp_path / file.name).write_bytes(file.read_text().replace("\n", "\r\n").encode(encoding))
    assert estimate(tmp_path / SAMPLE.name) == estimate(SAMPLE)


def test_a_model_can_be_just_its_config_or_its_folder(tmp_path):
    shutil.copy(SAMPLE.with_name("config.json"), tmp_path)
    by_file, by_folder = estimate(job({"config": tmp_path / "config.json"})), estimate(job(str(tmp_path)))
    assert by_file == by_folder
    assert estimate(job({"config": str(tmp_path), "layers": 1})).parameters < by_file.parameters / 4


def test_numpy_numbers_and_whole_floats_are_numbers():
    loose = job(GPT | {"hidden": 1024.0}, dp=np.int64(2), sequence_parallel=np.bool_(False))
    assert estimate(loose) == estimate(job(dp=2))


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (job(microbatch=2), "no key 'microbatch'. Did you mean micro_batch?"),
        (job(GPT | {"hidden_size": 8}), "Did you mean hidden?"),
        (job() | {"layuot": {}}, "Did you mean layout?"),
        (job(training={"precision": "bfloat16"}), "Did you mean bf16?"),
        (job(recompute=True), "layout.recompute is true. Use attention, full or none."),
        (job(micro_batch="2"), "micro_batch is '2'. Give a whole number from 1 to 16,777,216, without quotes."),
        (job(micro_batch=1.5), "micro_batch is 1.5. Give a whole number"),
        (job(micro_batch=True), "micro_batch is true"),
        (job(zero=4), "from 0 to 3"),
        (job(tp_overlap="yes"), "Use true or false"),
        (job(order="tp-dp"), "Name all four axes"),
        (job(training={"tokens": float("nan")}), "training.tokens is nan"),
        (job(GPT | {"layers": 10**5000}), "model.layers is a huge number"),
        (job({"hidden": 64, "vocab": 8}), "model lacks layers, heads"),
        (job(GPT | {"heads": 15}), "heads=15 does not divide hidden=1024. Try 4, 8, 16 or 32"),
        (job(GPT | {"kv_heads": 3}), "kv_heads=3 does not divide 16 heads"),
        (job(GPT | {"experts_per_token": 2}), "Add experts"),
        (job(GPT | {"experts": 2, "experts_per_token": 3}), "more than the 2 experts"),
        (job(GPT | {"image_size": 224}), "either vocab"),
        (job(GPT | {"block": "mine"}), "Give a Python function"),
        (job(training={"recomputed": ["mlp_activaton"]}), "Did you mean mlp_activation?"),
        (job(cluster={"gpu": "H1000"}), "H100"),
        (job(cluster={"gpu": "V100"}), 'no native bf16. Set training.precision to "fp16"'),
        (job(training={"precision": "fp8"}, cluster={"gpu": "A100"}), "no native fp8"),
        (job(cluster={"gpu": "RTX 4090", "nvlink_domain": 8}), "has no NVLink"),
        (job(cluster={"network_gb_s_per_node": 400, "nics_per_gpu": 1}), "gives the network twice"),
        (job(cluster={"network_efficiency": 90}), "from 0.01 to 1"),
        (
            job(training={"sequence": 2**24, "attention": "unfused"}, micro_batch=64, tp=1)
            | {"model": GPT | {"heads": 1024}},
            "too large to price",
        ),
        (job() | {"version": 2}, "version 2, and this kerbitat reads version 1"),
        (job() | {"training": 3}, "training is 3, not a table"),
        ({"model": LLAMA_8B}, "no [training] table"),
        ([], "not a table"),
    ],
)
def test_a_wrong_key_or_value_is_refused_with_the_nearest_right_one(broken, said):
    with pytest.raises(KerbitatError) as refusal:
        estimate(broken)
    assert said in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "said"),
    [("[model\n", "line 1"), ("a = " + "[" * 100_000, "nests too deeply"), ("#" * 5_000_000, "larger than 4 MiB")],
    ids=["broken", "deep", "large"],
)
def test_a_file_that_is_no_job_is_refused(tmp_path, text, said):
    (tmp_path / "job.toml").write_text(text)
    with pytest.raises(KerbitatError, match=said):
        estimate(tmp_path / "job.toml")


_TABLES = tables_of(SAMPLE)
_KEYS = [(name, key) for name, table in _TABLES.items() if name != "version" for key in table if key != "config"]
_ANYTHING = st.sampled_from(
    [0, 1, 2, 3, 7, 64, 2**20, 2**24, -1, 0.001, 1e6, 1e300, True, "", "\0", [], [[]], {}, None]
)


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(_KEYS), _ANYTHING)
def test_any_value_gives_an_estimate_or_a_refusal(where, value):
    name, key = where
    try:
        e = estimate(_TABLES | {name: _TABLES[name] | {key: value}})
    except KerbitatError:
        return
    assert 0 < e.low_ms < e.step_ms < e.high_ms < np.inf
