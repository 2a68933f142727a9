"""`trtllm-serve`. Its tp counts all GPUs of a stage, and its limits are for one batch of one attention rank."""

from collections.abc import Iterator

from kerbitat.serving.commands import common
from kerbitat.serving.deployment import Deployment
from kerbitat.serving.results import Launch

VERSION = "commit 000f4ba"  # of 2026; its releases on PyPI are stubs, with no source to check

_CONFIG_FILE = "trtllm-config.yaml"


def launch_of(deployment: Deployment) -> Launch:
    layout = deployment.layout
    flags: common.Flags = {
        "--tp_size": common.above_one(layout.gpus_per_stage),
        "--pp_size": common.above_one(layout.pp),
        "--ep_size": common.above_one(layout.ep),
        "--max_seq_len": common.context_limit(deployment),
        "--max_num_tokens": deployment.batched_tokens,
        "--max_batch_size": deployment.max_batch,
        "--config": _CONFIG_FILE,
    }
    return Launch(
        version=VERSION,
        command=common.command_of("trtllm-serve", deployment.job, flags),
        files={_CONFIG_FILE: "".join(f"{line}\n" for line in _config_lines(deployment))},
        notes=list(_notes(deployment)),
    )


def _config_lines(deployment: Deployment) -> Iterator[str]:
    if common.is_fp16(deployment):
        yield "dtype: float16"
    if deployment.layout.dp_attention > 1:
        yield "enable_attention_dp: true"
    if common.longest_prompt(deployment) > deployment.batched_tokens:
        yield "enable_chunked_prefill: true"

    yield "kv_cache_config:"
    yield f"  free_gpu_memory_fraction: {deployment.memory_share}"
    if deployment.formats.has_fp8_cache:
        yield "  dtype: fp8"
    if deployment.job.serving.shared_prefix_tokens:
        yield "  enable_block_reuse: true"

    # By default it captures only some sizes up to 128, and runs every batch between them without a graph.
    yield "cuda_graph_config:"
    yield "  enable_padding: true"
    yield f"  max_batch_size: {min(deployment.max_batch, deployment.graphed_batch)}"


def _notes(deployment: Deployment) -> Iterator[str]:
    layout = deployment.layout
    if layout.tp > 1 and layout.dp_attention > 1:
        yield (
            f"TensorRT-LLM cannot run tp={layout.tp} with dp_attention={layout.dp_attention}: its groups of attention "
            f"have one GPU. The command runs tp=1 and dp_attention={layout.gpus_per_stage}, which is not what was "
            "estimated."
        )
    yield from common.checkpoint_notes(deployment, converts_to_fp8=False)
    if (nodes := common.node_count(deployment)) > 1:
        yield (
            f"A replica spans {nodes} nodes. Start {layout.gpus_per_replica} MPI ranks, one for each GPU, with "
            "trtllm-llmapi-launch before the command."
        )
