"""Recorded communication, and recordings of several ranks."""

import json

import pytest

import kerbitat
from kerbitat.cost.collectives import fabric_of
from kerbitat.errors import InputError
from kerbitat.gpus import find
from kerbitat.record.collectives import collective_of_kernel

MATMUL = "nvjet_tst_128x256_64x4_2x1_v_bz_TNT"
H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3", "computeMajor": 9, "computeMinor": 0, "numSms": 132}


@pytest.mark.parametrize(
    ("name", "collective"),
    [
        ("ncclDevKernel_ReduceScatter_Sum_bf16_RING_LL(ncclDevComm*)", "reduce_scatter"),
        ("void dpsk::ep::internode::dispatch<false, 8>(int4*, float*)", "all_to_all"),
        ("void deep_ep::intranode::combine<__nv_bfloat16, 8>(int4*, float*)", "all_to_all"),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)", "all_reduce"),
        ("void vllm::cross_device_reduce_1stage<__nv_bfloat16, 8>(vllm::RankData*)", "all_reduce"),
        ("void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport<1>()", "all_reduce"),
        ("void deep_ep::layout::get_dispatch_layout<256>(long const*)", ""),
        ("triton_poi_fused_all_gather_into_tensor_mul_3", ""),
        ("void at::native::reduce_kernel<512, 1>(at::native::ReduceOp<float>)", ""),
        ("void cutlass::Kernel<AllGatherish>(Params)", ""),
    ],
)
def test_communication_is_known_whichever_library_does_it(name, collective):
    assert collective_of_kernel(name) == collective


def events_of(process, computing_us, exchange="ncclDevKernel_AllReduce_Sum_bf16_RING_LL", lane=0):
    """Ten matmuls, each followed by an exchange that ends when the slowest rank is done."""
    events = []
    for number in range(20):
        start_us = 1000 * (number // 2) + number % 2 * computing_us
        name, length_us = (exchange, 1000 - computing_us) if number % 2 else (MATMUL, computing_us)
        shared = {"ph": "X", "args": {"correlation": number + 1, "device": 0, "stream": 7, "grid": [4096, 1, 1]}}
        launch = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "pid": process, "tid": process, "dur": 5}
        events.append(shared | launch | {"ts": 1e6 + 10 * number})
        kernel = {"cat": "kernel", "name": name, "pid": lane, "tid": 7, "dur": length_us}
        events.append(shared | kernel | {"ts": 1e6 + 20 + start_us})
    return events


def write(path, events, rank=None):
    job = {} if rank is None else {"distributedInfo": {"backend": "nccl", "rank": rank, "world_size": 16}}
    path.write_text(json.dumps({"deviceProperties": [H100], **job, "traceEvents": events}))
    return path


def test_experts_exchanges_count_as_communication(tmp_path):
    trace = write(tmp_path / "t.json", events_of(1, 400, "void deep_ep::internode::combine<false, 8>(int4*)"), rank=0)
    prediction = kerbitat.predict(kerbitat.load(trace), "H100")
    assert prediction.ms_by_bound["communication"] / prediction.step_ms == pytest.approx(0.6, abs=0.02)
    assert list(prediction.traffic[0].sent_bytes) == ["all_to_all"]


def test_a_folder_of_ranks_is_one_job_at_the_pace_of_its_slowest(tmp_path):
    for rank, computing_us in enumerate([400, 700, 500]):
        write(tmp_path / f"worker{rank}.pt.trace.json", events_of(100 + rank, computing_us), rank)
    profile = kerbitat.load(tmp_path)
    assert (profile.rank, profile.world_size, profile.kernel_sum_ms) == (1, 16, 10.0)
    assert "several_ranks" in [notice.code for notice in profile.notices]


def test_a_folder_of_unrelated_traces_is_refused(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.json", events_of(1, 400))
    with pytest.raises(InputError, match=r"such as a\.json and b\.json"):
        kerbitat.load(tmp_path)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_ranks_in_one_file_are_not_added_up(tmp_path, is_sorted):
    first = events_of(100, 400)
    merged = first + events_of(101, 700, lane=int(is_sorted))
    if is_sorted:
        merged.sort(key=lambda event: event["ts"])
    profile = kerbitat.load(write(tmp_path / "merged.json", merged))
    assert profile.world_size == 2
    alone = kerbitat.load(write(tmp_path / "first.json", first))
    assert [kernel.duration_us for kernel in profile.kernels] == [kernel.duration_us for kernel in alone.kernels]


def test_ranks_that_cannot_be_told_apart_are_refused(tmp_path):
    merged = sorted(events_of(100, 400) + events_of(101, 700), key=lambda event: event["ts"])
    with pytest.raises(InputError, match="mixes the kernels of 2 processes"):
        kerbitat.load(write(tmp_path / "merged.json", merged))


def test_grace_hopper_comes_in_fours_with_no_switch():
    fabric = fabric_of(find("GH200"))
    assert (fabric.link, fabric.domain) == ("mesh", 4)


@pytest.mark.parametrize(("gpu", "gb_s"), [("B200", 50), ("B300", 100), ("GB300", 100)])
def test_each_gpus_share_of_the_network(gpu, gb_s):
    assert fabric_of(find(gpu)).network_gb_s_per_gpu == gb_s
