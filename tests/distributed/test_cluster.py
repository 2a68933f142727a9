"""What code sees of the simulated cluster, and what is left of it afterwards."""

import os
import socket
import subprocess

import pytest

import kerbitat
from kerbitat.errors import CaptureError, InputError
from tests.dry.test_session import state_of_torch

torch = pytest.importorskip("torch")
dist = torch.distributed


def seen_by(look, gpus=16, backend="nccl", **options):
    """What `look()` returns on each rank that runs to its end."""
    seen = {}

    def build():
        dist.init_process_group(backend)
        seen[dist.get_rank()] = look()
        return lambda: torch.ones(8, device="cuda").sin()

    kerbitat.dry_run(build, gpus=gpus, **options)
    return seen


def test_the_environment_is_torchruns():
    def look():
        variables = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")]
        return variables, torch.cuda.device_count(), dist.get_world_size(), dist.get_backend()

    assert seen_by(look, gpus_per_node=4) == {0: (["0", "0", "16", "4"], 4, 16, "nccl")}


@pytest.mark.parametrize(("backend", "device"), [("nccl", "cuda"), ("gloo", "cpu")])
def test_small_values_come_out_as_they_would(backend, device):
    def look():
        length, longest, seed = (torch.tensor([number], device=device) for number in (100, 7, 1234))
        dist.all_reduce(length)
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        dist.broadcast(seed, 0)
        gathered = [None] * 16
        dist.all_gather_object(gathered, {"host": "a"})
        dist.barrier()
        return length.item(), longest.item(), seed.item(), gathered

    assert seen_by(look, backend=backend) == {0: (1600, 7, 1234, [{"host": "a"}] * 16)}


def test_a_sub_group_sums_over_its_own_ranks():
    def look():
        own, other = dist.new_group([0, 4, 8]), dist.new_group([1, 5])
        count = torch.ones((), dtype=torch.int64, device="cuda")
        dist.all_reduce(count, group=own)
        return count.item(), dist.get_rank(other)

    assert seen_by(look) == {0: (3, -1)}


def test_an_object_from_another_rank_is_that_ranks_own():
    def look():
        objects = [f"from {dist.get_rank()}" if dist.get_rank() == 11 else None]
        dist.broadcast_object_list(objects, src=11)
        return objects

    assert seen_by(look)[0] == ["from 11"]


def test_ranks_that_wait_for_each_other_are_refused():
    def look():
        dist.recv_object_list([None], src=1 - dist.get_rank())

    with pytest.raises(CaptureError, match="waits for a message from rank"):
        seen_by(look, gpus=2)


def test_no_socket_is_opened_and_no_process_started(monkeypatch):
    def sockets():
        links = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
        return {link for link in links if "socket:" in link}

    def look():
        dist.all_reduce(torch.ones(4, device="cuda"), group=dist.new_group([0, 1], backend="gloo"))
        return sockets()

    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    before = sockets()
    with socket.socket():
        assert sockets() != before
    monkeypatch.setattr(subprocess.Popen, "_execute_child", lambda *_, **__: pytest.fail("started a process"))
    assert seen_by(look) == {0: before}


def state_of_distributed():
    c10d = dist.distributed_c10d
    owners = (dist, c10d, dist.ProcessGroup, torch.multiprocessing, torch.UntypedStorage)
    names = [{name: id(value) for name, value in vars(owner).items() if callable(value)} for owner in owners]
    return names, dist.is_initialized(), list(dist.Backend.backend_list), dict(c10d._world.pg_map), dict(os.environ)


@pytest.mark.parametrize("fails", [False, True])
def test_pytorch_is_left_as_it_was(fails):
    from tests.distributed.strategies import fsdp2

    def build():
        step = fsdp2()
        return (lambda: 1 / 0) if fails else step

    kerbitat.dry_run(fsdp2, gpus=4)  # PyTorch fills in some names on first use.
    before = state_of_torch(), state_of_distributed()
    if fails:
        with pytest.raises(CaptureError, match="ZeroDivisionError"):
            kerbitat.dry_run(build, gpus=8)
    else:
        kerbitat.dry_run(build, gpus=8)
    assert (state_of_torch(), state_of_distributed()) == before


def test_a_group_that_the_process_had_still_works_afterwards():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=3)
    try:
        assert seen_by(dist.get_world_size) == {0: 16}
        dist.all_reduce(torch.ones(2))
        assert (dist.get_rank(), dist.get_world_size()) == (1, 3)
    finally:
        dist.destroy_process_group()


def test_pytorchs_fake_group_runs_with_the_number_that_it_names():
    def build():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
        return lambda: dist.all_reduce(torch.ones(1024, device="cuda").sin())

    assert kerbitat.predict(kerbitat.dry_run(build, gpus=8), "H100").traffic[0].sent_bytes == {"all_reduce": 7168}
    with pytest.raises(CaptureError, match="--gpus 8"):
        kerbitat.dry_run(build, gpus=4)


def test_distributed_code_without_gpus_is_told_of_them():
    with pytest.raises(CaptureError, match="--gpus N"):
        kerbitat.dry_run(lambda: dist.init_process_group("nccl"))


def test_code_that_sets_up_no_group_is_warned_of():
    profile = kerbitat.dry_run(lambda: lambda: torch.ones(8, device="cuda").sin(), gpus=8)
    assert profile.world_size == 1
    assert [notice.code for notice in profile.notices] == ["no_process_group"]


@pytest.mark.parametrize("gpus", [0, -1, 2.0, "8", True, 2**40])
def test_a_bad_number_of_gpus_is_refused(gpus):
    with pytest.raises(InputError, match="gpus must be a whole number"):
        kerbitat.dry_run(lambda: None, gpus=gpus)
