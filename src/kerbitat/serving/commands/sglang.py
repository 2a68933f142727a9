"""`sglang serve`. Its tp counts all GPUs of a stage, and its limits are totals over the groups of attention."""

from collections.abc import Iterator

from kerbitat.serving.commands import common
from kerbitat.serving.deployment import Deployment
from kerbitat.serving.results import Launch

VERSION = "1.0.1"

_TOKENS_AFTER_PROMPT = 6  # that it wants left in the context, however short the output is
_PAGE_TOKENS = 64  # of several of its attention backends

# Of what its own default leaves outside the static share, the part that does not depend on the model.
_RESERVED_BYTES = 512 * 2**20
_RESERVED_BYTES_PER_TOKEN = 1.5 * 2**20


def launch_of(deployment: Deployment) -> Launch:
    """Prefix caching and chunked prefill are on unless a flag turns them off."""
    layout = deployment.layout
    requests_per_group = deployment.max_batch * layout.pp  # a batch in each stage
    graphed = deployment.graphed_batch
    flags: common.Flags = {
        "--tp-size": common.above_one(layout.gpus_per_stage),
        "--attn-dp-size": common.above_one(layout.dp_attention),
        "--pp-size": common.above_one(layout.pp),
        "--ep-size": common.above_one(layout.ep),
        "--dtype": "float16" if common.is_fp16(deployment) else None,
        "--quantization": "fp8" if common.needs_fp8_conversion(deployment) else None,
        "--kv-cache-dtype": "fp8_e4m3" if deployment.formats.has_fp8_cache else None,
        "--context-length": common.context_limit(deployment, common.longest_prompt(deployment) + _TOKENS_AFTER_PROMPT),
        "--chunked-prefill-size": deployment.batched_tokens * layout.dp_attention,
        "--max-running-requests": requests_per_group * layout.dp_attention,
        "--mem-fraction-static": deployment.memory_share,
        # Once it is given a limit on requests, its default is to capture every batch up to that.
        "--cuda-graph-max-bs-decode": graphed if graphed < requests_per_group else None,
    }
    command = common.command_of("sglang serve --model-path", deployment.job, flags)
    return Launch(version=VERSION, command=command, files={}, notes=list(_notes(deployment)))


def _notes(deployment: Deployment) -> Iterator[str]:
    yield from common.checkpoint_notes(deployment, converts_to_fp8=True)

    step_tokens = deployment.batched_tokens * deployment.layout.dp_attention
    left_bytes = (1 - deployment.memory_share) * deployment.cluster.gpu.memory_bytes
    if left_bytes < _RESERVED_BYTES + _RESERVED_BYTES_PER_TOKEN * step_tokens:
        yield (
            f"--mem-fraction-static {deployment.memory_share} leaves less for activations than SGLang would by "
            "itself. If it runs out of memory, lower serving.memory_share."
        )
    if deployment.batched_tokens % _PAGE_TOKENS:
        yield (
            f"SGLang needs a step's tokens to fill whole pages, which have {_PAGE_TOKENS} with some attention "
            f"backends. If it refuses, make serving.max_batched_tokens a multiple of {_PAGE_TOKENS}."
        )
    if (nodes := common.node_count(deployment)) > 1:
        yield (
            f"A replica spans {nodes} nodes. Run the command on each with --nnodes {nodes} --node-rank RANK "
            "--dist-init-addr FIRST_NODE:PORT."
        )
