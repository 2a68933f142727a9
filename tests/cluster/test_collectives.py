"""Collectives on two tiers, and the logs that replace the model."""

from dataclasses import replace

import numpy as np
import pytest

from kerbitat import KerbitatError, estimate
from kerbitat.cluster.job.tables import read_job
from kerbitat.cost.collectives import COLLECTIVES, collective_us, fabric_of, wire_share
from kerbitat.gpus import find
from kerbitat.readers.nccl_tests import read_nccl_tests
from tests.cluster.jobs import job, nccl_log

A100, H100 = (fabric_of(find(name)) for name in ("A100 SXM4 80GB", "H100"))
HUGE = 2.0**36
TESTS = {name: name for name in COLLECTIVES} | {"all_to_all": "alltoall", "send_recv": "sendrecv"}


@pytest.fixture
def log(tmp_path):
    def write(text):
        (tmp_path / "run.log").write_text(text)
        return str(tmp_path / "run.log")

    return write


def test_what_each_gpu_sends():
    assert [float(wire_share(op, 4)) for op in COLLECTIVES] == [1.5, 0.75, 0.75, 0.75, 1, 1, 1]


def test_an_unknown_collective_is_an_error():
    with pytest.raises(KerbitatError, match=r"no collective named 'gossip'.*all_reduce"):
        collective_us("gossip", 1e6, 8, H100)


@pytest.mark.parametrize("op", COLLECTIVES)
def test_time_grows_with_size_and_nears_the_links_rate(op):
    assert collective_us(op, 1e9, 1, A100) == 0
    for gpus in (2, 8, 64):
        assert np.all(np.diff(collective_us(op, np.geomspace(1, HUGE, 60), gpus, A100)) > 0)
    assert 0.7 * 300 < HUGE * wire_share(op, 8) / collective_us(op, HUGE, 8, A100) / 1e3 < 300


def test_a_ring_uses_the_nics_of_its_own_gpus():
    fabric = replace(A100, network_efficiency=1.0)
    for together in (1, 2, 4):
        gb_s = HUGE * wire_share("all_gather", 32) / collective_us("all_gather", HUGE, 32, fabric, together) / 1e3
        assert gb_s == pytest.approx(25 * together, rel=0.01)


def test_latency_grows_with_hops_and_trees_cut_it():
    near, far = (collective_us("all_gather", 8, gpus, H100) for gpus in (64, 1024))
    assert far > 5 * near
    assert collective_us("all_reduce", 8, 1024, H100) < far / 5
    assert collective_us("all_gather", 8, 64, replace(H100, network_latency_us=100)) > 2 * near


def test_an_nvl72_rack_is_one_domain_and_pcie_cards_have_no_nvlink():
    rack = fabric_of(find("GB200"))
    assert (
        collective_us("all_to_all", 1e9, 72, rack) < collective_us("all_to_all", 1e9, 72, replace(rack, domain=8)) / 5
    )
    assert fabric_of(find("H100 PCIe")).link == "pcie"


@pytest.mark.parametrize("op", COLLECTIVES)
def test_a_log_names_its_test_or_leaves_its_marks(log, op):
    [run] = read_nccl_tests(log(nccl_log(TESTS[op], 16, 4)))
    assert run[:3] == (op, 16, 4)
    assert run.time_us[0] == pytest.approx(20 + 2**20 / 1e5, abs=0.01)
    untitled = log(nccl_log(TESTS[op], 16, 4, titled=False))
    if op == "all_gather":  # its columns are those of an all-to-all that was run with no check
        with pytest.raises(KerbitatError, match="does not say which collective"):
            read_nccl_tests(untitled)
    assert read_nccl_tests(untitled, op if op == "all_gather" else None) == [run]


@pytest.mark.parametrize("prefix", ["[1,0]<stdout>:", " 0: ", "2025-03-01T10:00:00Z ", "\x1b[0m"])
def test_prefixes_and_other_output_are_skipped(log, prefix):
    clean = read_nccl_tests(log(nccl_log()))
    lines = (f"{prefix}{line}\nnode0:900:900 [0] NCCL INFO Connected" for line in nccl_log().split("\n"))
    assert read_nccl_tests(log("\n".join(lines))) == clean


def test_the_old_columns(log):
    rows = "# size count type redop time algbw busbw error time algbw busbw error\n0 0 float 1.6 0 0 N/A 1.4 0 0 N/A\n"
    rows += "1073741824 33554432 float 4000.0 268.44 234.88 N/A 4100.0 261.89 229.15 N/A\n"
    assert read_nccl_tests(log(rows)) == [("all_to_all", 8, None, (2.0**30,), (4000.0,), "")]


def test_several_tests_in_a_file_and_a_cut_off_end(log):
    whole = nccl_log() + nccl_log("hypercube") + nccl_log("all_gather", 4, 4)
    runs = read_nccl_tests(log(whole[:-60]))
    assert [(run.collective, run.gpus, len(run.nbytes)) for run in runs] == [("all_reduce", 8, 7), ("all_gather", 4, 6)]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("NCCL WARN Cuda failure\n", "holds no results"),
        (nccl_log(gpus=256, devices=False), "does not list its GPUs"),
        (nccl_log(gpus=1), "timed one GPU"),
        (nccl_log().replace(" 30.49", "  0.00"), "line 14: 0.00 is not a time"),
        (nccl_log().replace(" time ", " cputime "), "no time column"),
    ],
    ids=["failed", "no devices", "one GPU", "no time", "host time"],
)
def test_a_log_that_cannot_be_used_is_refused(log, text, said):
    with pytest.raises(KerbitatError, match=said):
        read_nccl_tests(log(text))


def test_a_log_replaces_the_model_only_for_groups_like_its_own(log):
    fabric = read_job(job(cluster={"nccl_logs": [log(nccl_log(gb_s=10))]})).cluster.fabric
    assert collective_us("all_reduce", 2**24, 8, fabric) == pytest.approx(20 + 2**24 / 1e4, rel=1e-4)
    assert collective_us("all_reduce", 3e7, 8, fabric) == pytest.approx(20 + 3e7 / 1e4, rel=0.01)
    assert collective_us("all_reduce", 2**34, 8, fabric) == pytest.approx(2**34 / 1e4, rel=0.05)
    for op, gpus in (("all_reduce", 4), ("all_gather", 8)):
        assert collective_us(op, 2**24, gpus, fabric) == collective_us(op, 2**24, gpus, H100)


def test_a_log_across_nodes_gives_the_networks_efficiency(log):
    fabric = read_job(job(cluster={"nccl_logs": log(nccl_log("all_gather", 4, 1, gb_s=20))})).cluster.fabric
    told = replace(H100, network_efficiency=20 * 3 / 4 / 50)
    assert collective_us("all_reduce", 1e9, 64, fabric) == pytest.approx(
        collective_us("all_reduce", 1e9, 64, told), rel=1e-3
    )


def test_an_estimate_uses_a_log_or_says_that_it_could_not(log):
    cluster = {"nccl_logs": [log(nccl_log(gb_s=10))]}
    used, unused = estimate(job(cluster=cluster, tp=8)), estimate(job(cluster=cluster, tp=4))
    assert used.ms_by_cause["tensor_parallel"] > 4 * estimate(job(tp=8)).ms_by_cause["tensor_parallel"]
    assert not used.warnings
    assert "the logs were not used" in unused.warnings[0]


def test_the_published_logs(data):
    found = {
        path.name.split("_")[0] + f" {run.collective}": (run.gpus, run.gpus_per_node)
        for path in (data / "public/clusters/nccl-tests").iterdir()
        for run in read_nccl_tests(path)
    }
    ten_nodes = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv")
    assert found == {
        **dict.fromkeys(["a100x8 all_reduce", "a100x8 all_to_all", "h100x8 all_reduce"], (8, 8)),
        **{f"h100x80 {op}": (80, 8) for op in ten_nodes},
        "mpirun-prefixed all_reduce": (8, None),
    }
