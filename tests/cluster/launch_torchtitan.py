"""Runs printed lines at the end of one of torchtitan's own recipes, and has it parallelize the model, with no GPU.

The model is on the meta device. The stand-ins are a fake process group, an empty package in place of DeepEP, and the
claim that CUDA graphs are supported.
"""

import importlib
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.config import ConfigLoader
from torchtitan.distributed import ParallelismContext
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.distributed.parallelism_context import DistributedTopology
from torchtitan.models.common.linear.async_linear import AsyncColumnParallelLinear, AsyncRowParallelLinear
from torchtitan.models.common.moe.token_dispatcher import DeepEPTokenDispatcher, HybridEPTokenDispatcher

from tests.cluster.launches import DEEPSEEK_16B, GPT_OSS_20B, LLAMA_1B, LLAMA_8B, QWEN_MOE, Launch

# A model, its family in torchtitan, its flavor there, and a recipe of that family to start from.
RECIPES = [
    (LLAMA_8B, "llama3", "8B", "llama3_debugmodel"),
    (LLAMA_1B, "llama3", "1B", "llama3_debugmodel"),
    (QWEN_MOE, "qwen3", "30B-A3B", "qwen3_debugmodel"),
    (DEEPSEEK_16B, "deepseek_v3", "16B", "deepseek_v3_debugmodel"),
    (GPT_OSS_20B, "gpt_oss", "20b", "gpt_oss_debugmodel"),
]
DISPATCHERS = {"deepep": DeepEPTokenDispatcher, "hybridep": HybridEPTokenDispatcher}
MOST_DOCUMENTS = 128  # which the notes ask the user to set for CUDA graphs


def launch(case):
    """Needs a process group as large as the job's cluster."""
    _clear_sharding_prop_cache()  # It would hand back the meshes of an earlier launch.
    with (
        patch(f"{__name__}.recipe", lambda: _recipe(case), create=True),
        patch("torchtitan.distributed.cuda_graph.cuda_graphs_supported", return_value=True),
    ):
        config = ConfigLoader().load(["--module", __name__, "--config", "recipe"])
    topology = DistributedTopology(world_size=case.job.cluster.gpus)
    with patch("torchtitan.distributed.parallelism_context.device_type", "cpu"):
        context = ParallelismContext.from_config(config.parallelism, topology, dump_folder="")
        context.build_mesh()
    sys.modules["deep_ep"] = SimpleNamespace(ElasticBuffer=object)
    try:
        _parallelize(config, context)
    finally:
        del sys.modules["deep_ep"]
    return _understood(config, context)


def _recipe(case):
    family, flavor, name = next(recipe for model, *recipe in RECIPES if model == case.tables["model"])
    config = getattr(importlib.import_module(f"torchtitan_recipes.tests.models.{family}"), name)()
    config.dataloader.max_num_documents = MOST_DOCUMENTS
    build = importlib.import_module(f"torchtitan.models.{family}").build_model_config
    names = {"config": config, "build_model_config": build, "flavor": flavor}
    exec("\n".join(case.flags.arguments), names)
    return names["config"]


def _parallelize(config, context):
    with context.activate_spmd(), torch.device("meta"):
        model = config.model.build()
    settings = {
        "parallelism_context": context,
        "training": config.training,
        "parallelism": config.parallelism,
        "activation_remat": config.activation_remat,
        "local_compile_regions": [],
        "dump_folder": "",
    }
    if context.pp_enabled:
        loss = config.loss.build()
        model.pipeline(device=torch.device("cpu"), model_config=config.model, loss_fn=loss, **settings)
    else:
        model.parallelize(**settings)


def _understood(config, context):
    parallelism = config.parallelism
    every_block = [f"layers.{number}" for number in range(len(config.model.layers))]
    chunks = parallelism.pipeline_parallel_module_fqns_per_model_part or [every_block]
    assert [name for chunk in chunks for name in chunk if name.startswith("layers.")] == every_block
    meshes = {axis: context.get_optional_mesh(axis) for axis in ("tp", "cp", "dp", "pp")}
    return Launch(
        ranks={axis: [0] if mesh is None else mesh.mesh.tolist() for axis, mesh in meshes.items()},
        ep=context.ep,
        expert_tp=1,
        blocks_by_chunk=[sum(name in every_block for name in chunk) for chunk in chunks],
        micro_batch_tokens=config.training.num_tokens_per_microbatch_per_dp_rank,
        step_tokens=config.training.num_tokens_per_train_step,
        sequence_parallel=context.tp > 1 and parallelism.enable_sequence_parallel,
        recompute=_recompute(config.activation_remat),
        zero=_zero(parallelism, context),
        dispatcher=next((name for name, kind in DISPATCHERS.items() if _has(config, kind)), "all-to-all"),
        tp_overlap=_has(config, AsyncColumnParallelLinear) or _has(config, AsyncRowParallelLinear),
        ep_overlap=False,
        mtp_layers=len(getattr(config.model, "mtp_layers", ())),
    )


def _has(config, module):
    return any(config.model.traverse(module.Config))


def _recompute(policy):
    if policy is None:
        return "none"
    return "full" if isinstance(policy, FullActivationRematConfig) else "attention"


def _zero(parallelism, context):
    if context.dp_shard * context.cp == 1:
        return 0
    if parallelism.fsdp_reshard_after_forward == "always":
        return 3
    return 1 if context.pp_enabled else 2
