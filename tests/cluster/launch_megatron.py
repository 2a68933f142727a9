"""Gives printed flags to Megatron-LM's own parser and checks, with no GPU.

The stand-ins are the GPU's compute capability, a fake process group, and the version of Transformer Engine.
"""

import os
import shlex
import sys
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from unittest.mock import patch

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_args, validate_args
from packaging.version import Version

from tests.cluster.launches import Launch

TRANSFORMER_ENGINE = Version("2.21.0")
# The part of a user's recipe that is not the model's shape. The fusions need Transformer Engine itself.
REST_OF_RECIPE = "--mock-data --tokenizer-type NullTokenizer --train-iters 10 --lr 1e-4 --no-rope-fusion"
REST_OF_RECIPE += " --eval-iters 0 --eval-interval 10"


def launch(case):
    """Needs a process group as large as the job's cluster."""
    flags = case.flags
    words = shlex.split(" ".join([*_shape(case.job), REST_OF_RECIPE, *flags.arguments]))
    environment = dict(variable.split("=") for variable in flags.environment)
    environment["WORLD_SIZE"] = str(case.job.cluster.gpus)
    capability = case.job.cluster.gpu.compute_capability
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, environment, clear=True))
        stack.enter_context(patch.object(sys, "argv", ["pretrain_gpt.py", *words]))
        stack.enter_context(patch("torch.cuda.get_device_capability", return_value=capability))
        properties = SimpleNamespace(major=capability[0], minor=capability[1])
        stack.enter_context(patch("torch.cuda.get_device_properties", return_value=properties))
        stack.enter_context(patch("megatron.core.utils.get_te_version", return_value=TRANSFORMER_ENGINE))
        stack.callback(parallel_state.destroy_model_parallel)

        args = validate_args(parse_args())
        container = pretrain_cfg_container_from_args(args)
        container.finalize()
        config = container.model.transformer
        _make_groups(config, container.dist.use_tp_pp_dp_mapping)
        if config.num_moe_experts:
            _enter_expert_layer(config)
        return _understood(args, config)


def _shape(job):
    model = job.model
    yield f"--num-layers {model.layers} --hidden-size {model.hidden} --ffn-hidden-size {model.ffn}"
    yield f"--num-attention-heads {model.heads} --kv-channels {model.head_dim} --vocab-size {model.vocab}"
    yield f"--max-position-embeddings {job.training.sequence}"
    switches = {
        "--swiglu": model.gated,
        "--disable-bias-linear": not model.bias,
        "--untie-embeddings-and-output-weights": not model.tied,
        "--position-embedding-type rope": model.rotary,
        "--normalization RMSNorm": model.norm == "rms",
        "--softmax-type learnable": model.sinks,
        f"--group-query-attention --num-query-groups {model.kv_heads}": model.kv_heads < model.heads,
        f"--multi-latent-attention --kv-lora-rank {model.kv_rank}": model.kv_rank,
        f"--window-size {model.window},0": model.window,
        f"--moe-shared-expert-intermediate-size {model.shared_ffn}": model.shared_ffn,
    }
    yield from (switch for switch, is_on in switches.items() if is_on)
    if model.experts:
        yield f"--num-experts {model.experts} --moe-router-topk {model.experts_per_token}"
        yield f"--moe-ffn-hidden-size {model.expert_ffn}"
        yield f"--moe-layer-freq [{','.join(str(int(block.has_experts)) for block in model.blocks)}]"


def _make_groups(config, dp_outermost):
    parallel_state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        config.virtual_pipeline_model_parallel_size,
        context_parallel_size=config.context_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        order="tp-cp-ep-pp-dp" if dp_outermost else "tp-cp-ep-dp-pp",
        create_gloo_process_groups=False,
    )


class _ChecksPassed(Exception):
    pass


def _enter_expert_layer(config):
    """Its forward pass starts with a check of the layout, and is stopped right after that."""

    def stop():
        raise _ChecksPassed

    group = parallel_state.get_tensor_model_parallel_group()
    layer = SimpleNamespace(training=True, config=config, attn_tp_group=group, select_token_dispatcher=stop)
    with suppress(_ChecksPassed):
        MoELayer.forward(layer, hidden_states=None)


def _understood(args, config):
    groups = {
        "tp": parallel_state.get_tensor_model_parallel_group(),
        "cp": parallel_state.get_context_parallel_group(),
        "dp": parallel_state.get_data_parallel_group(),
        "pp": parallel_state.get_pipeline_model_parallel_group(),
    }
    interleave = config.virtual_pipeline_model_parallel_size
    turns = range(interleave) if interleave else [None]
    stages = range(config.pipeline_model_parallel_size)
    is_flex = config.moe_token_dispatcher_type == "flex"
    return Launch(
        ranks={axis: torch.distributed.get_process_group_ranks(group) for axis, group in groups.items()},
        ep=config.expert_model_parallel_size,
        expert_tp=config.expert_tensor_parallel_size if config.num_moe_experts else 1,
        blocks_by_chunk=[_blocks_in(config, turn, stage) for turn in turns for stage in stages],
        micro_batch_tokens=args.micro_batch_size * args.seq_length,
        step_tokens=args.global_batch_size * args.seq_length,
        sequence_parallel=config.sequence_parallel,
        recompute={None: "none", "selective": "attention", "full": "full"}[config.recompute_granularity],
        zero=_zero(args),
        dispatcher=config.moe_flex_dispatcher_backend if is_flex else "all-to-all",
        tp_overlap=config.tp_comm_overlap,
        ep_overlap=config.overlap_moe_expert_parallel_comm,
        mtp_layers=config.mtp_num_layers or 0,
    )


def _blocks_in(config, turn, stage):
    with patch.object(parallel_state, "get_pipeline_model_parallel_rank", return_value=stage):
        return get_num_layers_to_build(config, turn, stage)


def _zero(args):
    if args.data_parallel_size * args.context_parallel_size == 1:
        return 0
    if args.use_megatron_fsdp:
        return {"optim_grads": 2, "optim_grads_params": 3}[args.data_parallel_sharding_strategy]
    return int(args.use_distributed_optimizer)
