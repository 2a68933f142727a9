"""Each stage runs, and waits for the others."""

import pytest

import kerbitat

torch = pytest.importorskip("torch")
dist = torch.distributed


def by_hand(stages, microbatches):
    """A forward-only pipeline of equal stages, whose messages are tiny."""

    def build():
        dist.init_process_group("nccl")
        rank = dist.get_rank()
        x, message = torch.empty(8192, 8192, device="cuda"), torch.empty(8, device="cuda")

        def step():
            for _ in range(microbatches):
                if rank > 0:
                    dist.recv(message, rank - 1)
                x @ x
                if rank < stages - 1:
                    dist.send(message, rank + 1)

        return step

    return kerbitat.predict(kerbitat.dry_run(build, gpus=stages), "H100")


@pytest.mark.parametrize(("stages", "microbatches"), [(2, 1), (4, 4), (3, 8)])
def test_the_bubble_is_one_microbatch_for_each_further_stage(stages, microbatches):
    one_ms = by_hand(1, microbatches).step_ms / microbatches
    prediction = by_hand(stages, microbatches)
    assert prediction.step_ms == pytest.approx((microbatches + stages - 1) * one_ms, rel=0.02)
    assert prediction.traffic[0].exposed_ms == pytest.approx((stages - 1) * one_ms, rel=0.08)  # and the stragglers
    assert any("more microbatches" in line for line in prediction.explanation)


def test_one_rank_of_each_stage_runs(job):
    profile = job("pipeline", 8, schedule="ScheduleGPipe")
    assert (profile.rank, [peer.rank for peer in profile.peers]) == (0, [4])
    assert kerbitat.predict(profile, "H100").batch == 4 * 8


def test_the_fullest_stage_decides(job):
    size = {"batch": 512, "sequence": 1024}
    profile = job("pipeline", 2, schedule="ScheduleGPipe", **size)
    last = kerbitat.predict(profile.peers[0], "H100")
    whole = kerbitat.predict(profile, "H100")
    assert (whole.peak_rank, whole.peak_memory_bytes) == (1, last.peak_memory_bytes)  # It holds the logits.


def test_interleaving_shrinks_the_bubble(job):
    def waiting_share(**options):
        prediction = kerbitat.predict(job("pipeline", 2, batch=512, sequence=1024, **options), "H100")
        return prediction.ms_by_bound["communication"] / prediction.step_ms

    assert 0 < waiting_share(schedule="ScheduleInterleaved1F1B", each=2) < waiting_share()


def test_a_ring_of_like_ranks_is_run_twice_only():
    ranks = []

    def build():
        dist.init_process_group("nccl")
        ranks.append(rank := dist.get_rank())
        sent, received = torch.empty(2, 1024, device="cuda")

        def step():
            passing = [dist.P2POp(dist.isend, sent, (rank + 1) % 64), dist.P2POp(dist.irecv, received, (rank - 1) % 64)]
            for work in dist.batch_isend_irecv(passing):
                work.wait()
            received.sin()

        return step

    assert kerbitat.dry_run(build, gpus=64).peers == []
    assert len(ranks) == 2
