"""What each strategy sends, against figures derived by hand."""

from collections import Counter
from functools import partial

import pytest

import kerbitat

torch = pytest.importorskip("torch")

WIDTH, VOCABULARY, LAYERS, TOKENS = 256, 1024, 4, 8 * 64
IN_BLOCKS = LAYERS * (12 * WIDTH**2 + 2 * WIDTH)
OUTSIDE_BLOCKS = 2 * VOCABULARY * WIDTH
WEIGHTS = IN_BLOCKS + OUTSIDE_BLOCKS
ACTIVATIONS = 4 * TOKENS * WIDTH  # bytes between two layers


def traffic(profile, **options):
    return {group.group: group for group in kerbitat.predict(profile, "H100", **options).traffic}


def sent(profile):
    return dict(sum((Counter(group.sent_bytes) for group in traffic(profile).values()), Counter()))


def test_ddp_sends_each_gradient_round_the_ring_twice(job):
    assert sent(job("ddp", 8)) == {"all_reduce": 2 * 7 / 8 * 4 * WEIGHTS}


def test_ddp_follows_its_buckets(job):
    assert traffic(job("ddp", 8, bucket_mb=100))["all"].count < traffic(job("ddp", 8))["all"].count


def test_accumulation_sends_once_only_under_no_sync(job):
    once = sent(job("ddp", 8))["all_reduce"]
    assert sent(job("ddp", 8, accumulates=3, syncs_each=False))["all_reduce"] == once
    assert sent(job("ddp", 8, accumulates=3))["all_reduce"] == 3 * once


def test_a_hook_that_compresses_halves_it(job):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

    assert sent(job("ddp", 8, hook=bf16_compress_hook)) == {"all_reduce": 2 * 7 / 8 * 2 * WEIGHTS}


@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_fsdp_gathers_blocks_twice_and_the_rest_once(job, name):
    assert sent(job(name, 8)) == {
        "all_gather": 7 / 8 * 4 * (2 * IN_BLOCKS + OUTSIDE_BLOCKS),
        "reduce_scatter": 7 / 8 * 4 * WEIGHTS,
    }


def test_weights_that_stay_gathered_in_16_bits(job):
    profile = job("fsdp2", 8, in_bf16=True, reshard_after_forward=False)
    assert sent(profile) == {"all_gather": 7 / 8 * 2 * WEIGHTS, "reduce_scatter": 7 / 8 * 4 * WEIGHTS}


@pytest.mark.parametrize("options", [{"checkpoints": True}, {"compiled": True}])
def test_checkpoints_and_the_compiler_change_nothing_that_is_sent(job, options):
    assert sent(job("fsdp2", 8, **options)) == sent(job("fsdp2", 8))


def test_hybrid_sharding_sends_only_shards_between_machines():
    from tests.distributed.strategies import fsdp2

    groups = traffic(kerbitat.dry_run(partial(fsdp2, mesh={"replicate": 4, "shard": 8}), gpus=32))
    assert (groups["shard"].link, groups["replicate"].link) == ("nvlink", "network")
    assert groups["replicate"].sent_bytes == {"all_reduce": 2 * 3 / 4 * 4 * WEIGHTS / 8}


def test_tensor_parallelism_sums_two_outputs_and_four_inputs_gradients_in_a_block(job):
    profile = job("tensor_parallel", 4)
    assert sent(profile) == {"all_reduce": LAYERS * (2 + 4) * 2 * 3 / 4 * ACTIVATIONS}
    assert kerbitat.predict(profile, "H100").batch == 8


def test_sequence_parallelism_gathers_and_scatters_instead(job):
    by_collective = sent(job("tensor_parallel", 4, by_sequence=True))
    in_blocks = LAYERS * (2 + 4)
    assert by_collective["reduce_scatter"] == (in_blocks + 1) * 3 / 4 * ACTIVATIONS  # and the embedding's output
    assert by_collective["all_gather"] == (in_blocks + 2) * 3 / 4 * ACTIVATIONS  # its gradient, and the head's input


def test_two_dimensions_lie_where_torchrun_puts_their_ranks(job):
    profile = job("tensor_and_fsdp2", 16, dp=4, tp=4)
    assert {name: group.link for name, group in traffic(profile).items()} == {"tp": "nvlink", "dp": "network"}
    assert traffic(profile, gpus_per_node=2)["tp"].link == "network"
    assert kerbitat.predict(profile, "H100").tokens == 4 * TOKENS


def test_experts_send_their_tokens_there_and_back_both_ways(job):
    counts = 8 * 8
    assert sent(job("experts", 8)) == {"all_to_all": 7 / 8 * (4 * ACTIVATIONS + counts)}


def test_a_pipeline_sends_its_activations_once_for_each_stage_on_the_rank(job):
    assert sent(job("pipeline", 2)) == {"send_recv": ACTIVATIONS}
    # Two stages' outputs, and the gradient of the second one's input
    interleaved = job("pipeline", 2, schedule="ScheduleInterleaved1F1B", each=2)
    assert sent(interleaved) == {"send_recv": 3 * ACTIVATIONS}
