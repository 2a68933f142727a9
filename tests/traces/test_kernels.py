import csv
import gzip
import json

import pytest

import kerbitat
from kerbitat import KerbitatError, inspect_kernels
from kerbitat.record.events import Kernel, any_running_us
from tests.traces.made import ADD, EXAMPLES, GEMM, SAMPLES, kernel, kineto, launch, ncu, op, span, step_events

TWO_STEPS = kineto(step_events(0) + step_events(1))


def test_each_kernel_has_its_rates_occupancy_and_waves(load):
    add, gemm = inspect_kernels(load(TWO_STEPS)).kernels
    assert (add.full_name, add.op, add.calls, add.mean_us, add.time_share) == (ADD, "aten::add", 2, 300, 0.6)
    assert add.bandwidth_gb_s == pytest.approx(3 * 4 * 2**26 / 300e3, rel=0.01)
    assert (add.occupancy, add.waves) == (1, pytest.approx(2**17 / (132 * 16)))
    assert (add.bound, add.bound_from, add.bytes_from) == ("memory", "shapes", "shapes")
    assert gemm.tflops == pytest.approx(2 * 4096**3 / 200e6, rel=0.01)
    assert (gemm.occupancy, gemm.occupancy_limiter, gemm.waves, gemm.bound) == (12 / 64, "registers", 1, "compute")


@pytest.mark.parametrize(
    ("name", "shapes", "duration_us", "expected"),
    [
        (GEMM, ([1, 16384], [16384, 16384]), 200, ("memory", "shapes")),
        (GEMM, ([256, 256], [256, 256]), 50, ("latency", "shapes")),
        (GEMM, (), 2, ("latency", "size")),
        (GEMM, (), 200, ("compute", "name")),
        ("gemv2T_kernel_val", (), 200, ("memory", "name")),
        ("splitKreduce_kernel", ([4096, 4096], [4096, 4096]), 200, ("memory", "name")),
        ("my_own", (), 200, (None, None)),
        ("ncclDevKernel_AllReduce_Sum_f32_RING_LL", (), 200, ("communication", "kind")),
    ],
)
def test_the_bound_says_what_it_rests_on(load, name, shapes, duration_us, expected):
    events = [op("aten::mm", 0, 20, *shapes, dtype="c10::BFloat16"), launch(5, 1), kernel(name, 30, duration_us, 1)]
    (row,) = inspect_kernels(load(kineto(events))).kernels
    assert (row.bound, row.bound_from) == expected


def test_counters_replace_estimates(load):
    profile = load(ncu(stacks=[[f"aten::add, op_id = {n}, sizes = [[8], [8]]"] for n in (1, 2)]))
    (row,) = inspect_kernels(profile).kernels
    assert (row.op, row.bytes_from, row.bound, row.bound_from) == ("aten::add", "counters", "memory", "counters")
    found = (row.dram_bytes, row.bandwidth_gb_s, row.shared_memory_share, row.eligible_warps)
    assert found == pytest.approx((750e6, 3000, 0.0125, 0.08))


def test_occupancy_agrees_with_nsight_computes():
    lines = gzip.decompress((SAMPLES / "ncu_long.csv.gz").read_bytes()).decode().splitlines()
    told = csv.DictReader(line for line in lines if line.startswith('"'))
    percents = [float(row["Metric Value"]) for row in told if row["Metric Name"] == "Theoretical Occupancy"]
    profile = kerbitat.load(SAMPLES / "ncu_long.csv.gz")
    ours = [inspect_kernels(profile, launches=str(n + 1)).kernels[0].occupancy * 100 for n in range(26)]
    assert ours == pytest.approx(percents, abs=0.01)


def test_a_copy_has_its_bandwidth_and_is_no_kernel(load):
    copy = span("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 600, 1000, 7, bytes=50_000_000)
    report = inspect_kernels(load(kineto([*step_events(), copy])))
    row = report.kernels[0]
    assert (row.bandwidth_gb_s, row.bandwidth_share, row.bound, row.occupancy) == (50, None, "transfer", None)
    assert (report.kernel_count, report.events) == (2, {"kernels": 2, "copies": 1, "api": 2, "ops": 2})


@pytest.mark.parametrize(
    ("choice", "total_ms"),
    [
        ({"kernels": "GEMM"}, 0.4),
        ({"kernels": ["sm90*cublas", "functor_add"]}, 1.0),
        ({"region": "Optimizer.step*"}, 0.6),
        ({"launches": "2-4"}, 0.8),
        ({"step": 1, "kernels": "gemm"}, 0.2),
    ],
)
def test_kernels_can_be_chosen(load, choice, total_ms):
    assert inspect_kernels(load(TWO_STEPS), **choice).kernel_sum_ms == total_ms


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ({"kernels": "softmax"}, "No kernel's name matches 'softmax'.*sm90_xmma"),
        ({"region": "forward"}, "No region named 'forward'"),
        ({"launches": "9-"}, "there were 4"),
        ({"step": 2}, "has 2, counted from 0"),
        ({"device": 1}, "Choose from 0"),
    ],
)
def test_a_choice_that_matches_nothing_says_so(load, choice, said):
    with pytest.raises(KerbitatError, match=said):
        inspect_kernels(load(TWO_STEPS), **choice)


def test_without_a_gpu_the_times_are_still_listed(load):
    report = inspect_kernels(load(kineto(gpu=None)))
    assert [(row.total_ms, row.occupancy) for row in report.kernels] == [(0.3, None), (0.2, None)]
    assert "need to know the GPU" in report.warnings[-1]


def test_the_command_shows_every_metric_in_80_columns(cli):
    done = cli("kernels", EXAMPLES / "resnet50.kerbitat", "--top", 5)
    header = next(line for line in done.out.splitlines() if "Calls" in line)
    assert header.split() == ["Kernel", "Calls", "Total", "GB/s", "Occ.", "Limit", "Waves", "Bound"]
    assert max(map(len, done.out.splitlines())) <= 80
    assert "909 in 62.2 ms" in done.out


def test_the_command_writes_json_csv_and_a_profile_in_which_names_stay_text(cli, saved, tmp_path):
    name = "=cmd|[red]\x1b[2J"
    path = saved(ncu(names=[name]))
    done = cli("kernels", path, "--json", "--csv", tmp_path / "k.csv", "-o", tmp_path / "k.kerbitat")
    (row,) = csv.DictReader((tmp_path / "k.csv").read_text("utf-8-sig").splitlines())
    assert json.loads(done.out)["kernels"][0]["full_name"] == name
    assert (row["full_name"], row["bound"], float(row["dram_bytes"])) == (r"'=cmd|[red]\x1b[2J", "memory", 750e6)
    shown = cli("kernels", tmp_path / "k.kerbitat").out
    assert "Hardware counters" in shown
    assert "\x1b" not in shown


@pytest.mark.parametrize("flags", [["--counters"], ["--window", "2"], ["-o", EXAMPLES / "resnet50.kerbitat"]])
def test_the_command_refuses_flags_that_do_not_suit_a_recording(cli, flags):
    done = cli("kernels", EXAMPLES / "resnet50.kerbitat", *flags)
    assert (done.code, done.out) == (2, "")


def test_kernels_that_overlap_count_once_in_any_order():
    kernels = [Kernel("late", 10, 1), Kernel("first", -2, 5), Kernel("inside", 0, 1), Kernel("beyond", 2, 3)]
    assert any_running_us(kernels) == 8
