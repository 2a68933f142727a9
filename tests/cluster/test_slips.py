"""The slips that people make in a job's file."""

import tomllib

import pytest

from kerbitat import KerbitatError, estimate
from kerbitat.common.keys import HOMES

JOB = """
[model]
layers = 4
hidden = 512
heads = 8
vocab = 1024
gated = true
[training]
sequence = 1024
global_batch = 64
tokens = 1e9
[cluster]
gpu = "H100"
gpus = 16
[layout]
tp = 2
"""


@pytest.fixture
def edited(tmp_path):
    def estimated(old, new):
        assert old in JOB
        (tmp_path / "job.toml").write_text(JOB.replace(old, new))
        return estimate(tmp_path / "job.toml")

    return estimated


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tokens = 1e9", "micro_batch_size = 2", r"micro_batch belongs in \[layout\]"),
        ("vocab", "seq_len", r"sequence belongs in \[training\]"),
        ("layers", "num_hidden_layers", "Did you mean layers"),
        ("gpus = 16", "price = 2", "Did you mean usd_per_gpu_hour"),
        ("1e9", '"15T"', "without quotes or a unit, as in 8192 or 15e12"),
        ("1e9", "15T", "the line `tokens = 15T`.*15e12"),
        ("true", "True", "the line `gated = True`.*true"),
        ("tp = 2", "tp = [2, 4]", "kerbitat search"),
    ],
)
def test_a_refusal_says_what_to_write(edited, old, new, message):
    with pytest.raises(KerbitatError, match=message):
        edited(old, new)


@pytest.mark.parametrize(("key", "home"), HOMES.items())
def test_a_key_is_sent_to_a_table_that_has_it(edited, key, home):
    old = next((line for line in JOB.splitlines() if line.startswith(f"{key} =")), None)
    with pytest.raises(KerbitatError, match=f"{home}.{key} is"):
        edited(old, f'{key} = "?"') if old else edited(f"[{home}]", f'[{home}]\n{key} = "?"')


@pytest.mark.parametrize(
    ("old", "usual", "slip", "message"),
    [
        ("global_batch = 64", "global_batch = 4096", "global_batch = 4194304", "samples, not tokens"),
        ("[cluster]", "[cluster]\nnic_gb_s = 100", "[cluster]\nnic_gb_s = 400", "gigabits"),
    ],
)
def test_a_figure_in_the_wrong_unit_gets_a_warning(edited, old, usual, slip, message):
    assert message in " ".join(edited(old, slip).warnings)
    assert message not in " ".join(edited(old, usual).warnings)


def test_an_mfu_above_all_published_runs_is_called_that():
    job = tomllib.loads(JOB)
    wide = job | {
        "model": job["model"] | {"hidden": 16384, "heads": 128},
        "training": {"sequence": 4096, "global_batch": 512},
        "cluster": {"gpu": "A100", "gpus": 1},
        "layout": {},
    }
    assert ["above any run" in " ".join(estimate(each).warnings) for each in (job, wide)] == [False, True]
