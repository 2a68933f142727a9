"""What is printed for each framework. test_launch_validation.py gives it to the frameworks themselves."""

import ast

import pytest

from kerbitat import estimate
from tests.cluster.jobs import GPT, LLAMA_8B, job
from tests.cluster.launches import DEEPSEEK_16B, GPT_OSS_20B, MISTRAL, MIXTRAL, QWEN_MOE, case_of, random_case

LONG = {"sequence": 8192, "global_batch": 128}
ONE_CONNECTION = "CUDA_DEVICE_MAX_CONNECTIONS=1"
MANY_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS=32"


def flags(*tables, **layout):
    return case_of(job(*tables, **layout)).flags


def arguments(*tables, **layout):
    return set(flags(*tables, **layout).arguments)


def test_megatrons_flags():
    layout = {"dp": 2, "tp": 8, "pp": 8, "cp": 2, "interleave": 8, "sequence_parallel": True, "zero": 1}
    found = estimate(job(LLAMA_8B | {"layers": 126}, {"precision": "fp8"}, **layout, tp_overlap=True)).flags
    assert (found.framework, found.version, found.environment) == ("Megatron-LM", "0.21.0", [ONE_CONNECTION])
    assert " ".join(found.arguments) == (
        "--tensor-model-parallel-size 8 --pipeline-model-parallel-size 8 "
        "--pipeline-model-parallel-layout 'Et*1|(t*2|)*62t*1L' --context-parallel-size 2 --cp-comm-type p2p "
        "--sequence-parallel --tp-comm-overlap --use-distributed-optimizer --overlap-grad-reduce "
        "--overlap-param-gather --seq-length 2048 --micro-batch-size 1 --global-batch-size 64 --bf16 "
        "--fp8-format hybrid --fp8-param-gather --attention-dropout 0 --hidden-dropout 0"
    )


@pytest.mark.parametrize(
    ("layers", "training", "layout", "expected"),
    [
        (10, {}, {"pp": 4}, "Et*2|(t*3|)*2t*2L"),
        (11, {}, {"pp": 5}, "Et*2|t*2|t*3|t*2|t*2L"),
        (6, {}, {"pp": 4, "interleave": 2}, "E|(t*1|)*6L"),
        (7, {"mtp_layers": 2}, {"pp": 2}, "Et*4|t*3mmL"),
    ],
)
def test_megatrons_flags_for_uneven_stages(layers, training, layout, expected):
    found = arguments(LLAMA_8B | {"layers": layers}, training, **layout)
    assert f"--pipeline-model-parallel-layout '{expected}'" in found


def test_a_first_stage_with_no_blocks_avoids_the_flag_that_rejects_zero():
    case = case_of(job(LLAMA_8B, LONG, dp=16, tp=2, pp=2, first_stage_layers=0, zero=1))
    assert "--pipeline-model-parallel-layout 'E|t*32L'" in case.flags.arguments
    assert not any("--decoder-first" in argument for argument in case.flags.arguments)
    assert not case.refusals


@pytest.mark.parametrize(("pp", "sends_wait"), [(2, False), (4, True)])
def test_two_interleaved_stages_always_overlap_their_sends(pp, sends_wait):
    found = arguments(LLAMA_8B, LONG, dp=16, tp=2, pp=pp, interleave=2, sequence_parallel=True, zero=1)
    assert "--num-virtual-stages-per-pipeline-rank 2" in found
    assert ("--no-overlap-p2p-communication" in found) == sends_wait


@pytest.mark.parametrize(
    ("gpu", "layout", "expected"),
    [
        ("H100", {"dp": 2}, []),
        ("H100", {"tp": 2}, [ONE_CONNECTION]),
        ("A100", {"cp": 2}, [ONE_CONNECTION]),
        ("B200", {"tp": 2, "cp": 2}, []),
        ("A100", {"tp": 2, "sequence_parallel": True, "tp_overlap": True}, [ONE_CONNECTION, "UB_SKIPMC=1"]),
    ],
)
def test_megatrons_environment(gpu, layout, expected):
    assert flags(LLAMA_8B, {}, {"gpu": gpu}, **layout).environment == expected


@pytest.mark.parametrize(("gpu", "conflicts"), [("H100", True), ("B200", False)])
def test_the_experts_overlap_needs_the_connections_that_tp_would_close(gpu, conflicts):
    found = flags(MIXTRAL, {}, {"gpu": gpu}, dp=4, tp=2, ep=4, sequence_parallel=True, ep_overlap=True)
    assert "--overlap-moe-expert-parallel-comm" in found.arguments
    assert found.environment == [MANY_CONNECTIONS]
    assert any(ONE_CONNECTION in note for note in found.notes) == conflicts


def test_an_overlap_that_cannot_take_effect_has_no_flag():
    found = arguments(MIXTRAL, dp=4, pp=2, ep=4, ep_overlap=True, tp_overlap=True)
    assert not {"--overlap-moe-expert-parallel-comm", "--tp-comm-overlap"} & found


def test_megatrons_default_dropout_is_turned_off_unless_the_job_has_dropout():
    assert {"--attention-dropout 0", "--hidden-dropout 0"} <= arguments(GPT)
    assert not any("dropout" in argument for argument in arguments(GPT, {"dropout": True}))


def test_tp_above_the_kv_heads_and_ep_above_the_replicas():
    case = case_of(job(QWEN_MOE, dp=2, tp=8, ep=16, sequence_parallel=True))
    expected = {"--tensor-model-parallel-size 8", "--expert-model-parallel-size 16", "--expert-tensor-parallel-size 1"}
    assert expected <= set(case.flags.arguments)
    assert not case.refusals


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        (job(MIXTRAL, dp=8, ep=8, dispatcher="deepep"), "--moe-flex-dispatcher-backend deepep"),
        (job(MIXTRAL, {}, {"gpu": "GB200"}, dp=8, ep=8), "--moe-flex-dispatcher-backend hybridep"),
        (job(MIXTRAL, {}, {"gpu": "GB200"}, dp=8), "--moe-token-dispatcher-type alltoall"),
        (job(MIXTRAL, {"precision": "fp16"}, {"gpu": "V100"}), "--no-moe-grouped-gemm"),
        (job(LLAMA_8B, {"cuda_graphs": "partial"}), "--cuda-graph-modules attn mlp"),
        (job(MIXTRAL, {"cuda_graphs": "partial"}), "--cuda-graph-modules attn moe_router moe_preprocess"),
        (job(DEEPSEEK_16B, {"cuda_graphs": "partial"}), "--cuda-graph-modules attn mlp moe_router moe_preprocess"),
        (job(LLAMA_8B, {"cuda_graphs": "full"}), "--cuda-graph-impl full_iteration"),
        (job(DEEPSEEK_16B, {"mtp_layers": 1}), "--mtp-num-layers 1"),
        (job(LLAMA_8B, {"reduce_in_fp32": False}), "--grad-reduce-in-bf16"),
        (job(GPT, {"precision": "fp16", "reduce_in_fp32": True}), "--accumulate-allreduce-grads-in-fp32"),
        (job(MISTRAL, cp=2), "--cp-comm-type all_gather"),
        (job(LLAMA_8B, dp=2, pp=2, order="tp-pp-cp-dp"), "--use-tp-pp-dp-mapping"),
    ],
)
def test_megatrons_flag_for_a_key(tables, expected):
    assert expected in case_of(tables).flags.arguments


def test_a_graph_that_may_drop_tokens_says_so():
    found = flags(MIXTRAL, {"cuda_graphs": "full", "imbalance": 1.5}, dp=8, ep=8)
    assert "--moe-expert-capacity-factor 1.5" in found.arguments
    assert "may be dropped" in found.notes[0]


def test_the_job_can_name_its_framework():
    on_megatron = flags(LLAMA_8B, {"framework": "megatron"}, dp=8, tp=2, zero=3)
    assert "--data-parallel-sharding-strategy optim_grads_params" in on_megatron.arguments
    assert on_megatron.environment == [MANY_CONNECTIONS]
    on_torchtitan = flags(LLAMA_8B, {"framework": "torchtitan"}, dp=8)
    assert "config.parallelism.data_parallel_replicate_degree = 8" in on_torchtitan.arguments


def test_torchtitan_gets_lines_for_a_recipe():
    case = case_of(job(LLAMA_8B, LONG, dp=16, tp=2, cp=2, zero=3, sequence_parallel=True, tp_overlap=True))
    assert (case.flags.framework, case.flags.version, case.flags.environment) == ("torchtitan", "0.4.0", [])
    assert {
        "config.parallelism.data_parallel_shard_degree = 16",
        'config.parallelism.fsdp_reshard_after_forward = "always"',
        "config.parallelism.context_parallel_degree = 2",
        "config.training.num_tokens_per_microbatch_per_dp_rank = 8192",
        "config.training.num_tokens_per_train_step = 1048576",
    } <= set(case.flags.arguments)
    assert "AsyncTensorParallelTransform(" in case.flags.arguments[-1]
    assert "no ring" in case.flags.notes[0]
    assert not case.refusals


def test_torchtitans_uneven_chunks():
    found = arguments(GPT_OSS_20B | {"layers": 26}, dp=2, pp=2, interleave=2, micro_batch=2, zero=3)
    assert {"bounds = [0, 6, 13, 20, 26]", "config.parallelism.num_pp_microbatches = 16"} <= found


@pytest.mark.parametrize("seed", range(10))
def test_torchtitans_lines_are_python(seed):
    ast.parse("\n".join(random_case(seed, "torchtitan").flags.arguments))


@pytest.mark.parametrize(("precision", "lacking"), [("fp16", "fp16"), ("fp8", "FP8 before Blackwell")])
def test_what_torchtitan_cannot_do_in_any_layout_is_a_note(precision, lacking):
    assert flags(LLAMA_8B, {"precision": precision}, dp=8, zero=3).framework == "Megatron-LM"
    (note,) = flags(LLAMA_8B, {"precision": precision, "framework": "torchtitan"}, dp=8, zero=3).notes
    assert note.startswith(f"torchtitan has no setting for {lacking}.")


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("tp = 2", f"export {ONE_CONNECTION}\n\nFlags for Megatron-LM 0.21.0\n--tensor-model-parallel-size 2 \\\n"),
        ("zero = 3", "Recipe lines for torchtitan 0.4.0\n"),
        ("zero = 3", "\nconfig.activation_remat = None\n"),
    ],
)
def test_the_command_shows_the_version_and_the_environment(cli, tmp_path, layout, expected):
    path = tmp_path / "job.toml"
    path.write_text(
        "model = { layers = 8, hidden = 1024, heads = 16, vocab = 51200 }\n"
        "training = { sequence = 2048, global_batch = 64 }\n"
        'cluster = { gpu = "H100", gpus = 2 }\n'
        f"layout = {{ {layout} }}\n"
    )
    assert expected in cli("estimate", path, "--flags").out
