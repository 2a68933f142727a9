"""One rank of a distributed job. Each builder takes a model by its name in `MODELS`, and a batch for that rank."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed import fsdp, pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import parallel

from measurements.workloads import parts

BF16 = torch.bfloat16


class Model(NamedTuple):
    module: nn.Module
    blocks: list[nn.Module]
    loss: Callable[[nn.Module], torch.Tensor]  # of the module, once that is wrapped


def _of_tokens(module, blocks, batch, length):
    ids = torch.randint(30000, (batch, length), device="cuda")
    return Model(module, list(blocks), lambda wrapped: wrapped(input_ids=ids, labels=ids).loss)


def _decoder(kind, batch, length=1024, **sizes):
    module = parts.causal_lm(kind, parts.LLAMA_1B | {"tie_word_embeddings": False} | sizes, torch.float32)
    return _of_tokens(module, module.model.layers, batch, length)


def _bert(batch, length=512):
    from transformers import BertConfig, BertForMaskedLM

    module = BertForMaskedLM(BertConfig(tie_word_embeddings=False)).cuda()
    del module.cls.predictions.bias  # Untied, it is never used.
    return _of_tokens(module, module.bert.encoder.layer, batch, length)


def _t5(batch, length=512):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(d_model=1024, d_ff=4096, num_heads=16, num_layers=8, decoder_start_token_id=0, use_cache=False)
    module = T5ForConditionalGeneration(config).cuda()
    return _of_tokens(module, [*module.encoder.block, *module.decoder.block], batch, length)


def _gpt(batch, length=1024):
    with torch.device("cuda"):
        module, ids = parts.GPT(12, 1536, 12, length), torch.randint(50000, (batch, length))
    return Model(module, list(module.blocks), lambda wrapped: wrapped(ids))


def _of_images(name, blocks_of, batch, dtype="float32"):
    import torchvision

    module = torchvision.models.get_model(name).cuda()
    images = torch.randn(batch, 3, 224, 224, device="cuda", dtype=getattr(torch, dtype))
    labels = torch.randint(1000, (batch,), device="cuda")
    return Model(module, list(blocks_of(module)), lambda wrapped: F.cross_entropy(wrapped(images), labels))


MODELS = {
    "llama": partial(_decoder, "llama"),
    "qwen2": partial(_decoder, "qwen2", hidden_size=1536, num_attention_heads=12, num_key_value_heads=4),
    "bert": _bert,
    "t5": _t5,
    "gpt": _gpt,
    "vit": partial(_of_images, "vit_l_16", lambda module: module.encoder.layers),
    "resnet": partial(_of_images, "resnet50", lambda module: ()),
}


def _mesh(**sizes):
    """A size of 0 takes the remaining ranks."""
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    rest = dist.get_world_size() // max(1, *sizes.values())
    return init_device_mesh("cuda", tuple(size or rest for size in sizes.values()), mesh_dim_names=tuple(sizes))


def _checkpoint(model):
    apply_activation_checkpointing(model.module, check_fn=lambda module: module in model.blocks)


def ddp(model, accumulate=1, compiled=False, **size):
    _mesh(dp=0)
    module, _, loss = MODELS[model](**size)
    wrapped = nn.parallel.DistributedDataParallel(module)
    if dist.get_backend() == "fake":  # whose futures hold nothing
        wrapped.register_comm_hook(None, noop_hook)
    run = torch.compile(wrapped) if compiled else wrapped
    optimizer = parts.adamw(module)

    def step():
        for left in reversed(range(accumulate)):
            with wrapped.no_sync() if left else nullcontext():
                with torch.autocast("cuda", BF16):
                    value = loss(run)
                value.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def fsdp1(model, strategy="FULL_SHARD", checkpoint=False, **size):
    _mesh(dp=0)
    built = MODELS[model](**size)
    wrapped = fsdp.FullyShardedDataParallel(
        built.module,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        auto_wrap_policy=ModuleWrapPolicy([type(built.blocks[0])]),
        mixed_precision=fsdp.MixedPrecision(BF16, BF16),
        device_id=torch.device("cuda"),
        use_orig_params=True,
    )
    if checkpoint:
        _checkpoint(built)
    return parts.train(partial(built.loss, wrapped), parts.adamw(wrapped))


def _shard(model, mesh):
    for module in (*model.blocks, model.module):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(BF16, torch.float32))


def fsdp2(model, replicas=1, checkpoint=False, optimizer=None, **size):
    mesh = _mesh(replicas=replicas, shards=0)
    built = MODELS[model](**size)
    if checkpoint:
        _checkpoint(built)
    _shard(built, mesh if replicas > 1 else mesh["shards"])
    return parts.train(partial(built.loss, built.module), parts.adamw(built.module, **optimizer or {}), clip=True)


_COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "intermediate.dense", "up")
_ROWS = ("o_proj", "down_proj", "down")


def _style_of(name):
    if name.endswith(_COLUMNS):
        return parallel.ColwiseParallel()
    return parallel.RowwiseParallel() if name.endswith(_ROWS) or name == "output.dense" else None


def tensor_parallel(model, tp, optimizer=None, **size):
    """Of its linear layers that can be split as they are, and FSDP2 over the remaining ranks."""
    mesh = _mesh(dp=0, tp=tp)
    built = MODELS[model](**size)
    for block in built.blocks:
        plan = {name: style for name, _ in block.named_modules() if (style := _style_of(name))}
        parallel.parallelize_module(block, mesh["tp"], plan)
    is_sharded = mesh["dp"].size() > 1
    if is_sharded:
        _shard(built, mesh["dp"])
    adamw = parts.adamw(built.module, **optimizer or {"foreach": False})
    return parts.train(partial(built.loss, built.module), adamw, None if is_sharded else BF16)


def zero(model, stage, **size):
    import deepspeed

    _mesh(dp=0)
    module, _, loss = MODELS[model](**size)
    config = {
        "train_micro_batch_size_per_gpu": size["batch"],
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "torch_adam": True}},
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=module, model_parameters=module.parameters(), config=config)

    def step():
        engine.backward(loss(engine))
        engine.step()

    return step


def pipeline(schedule, batch, microbatches, length=1024, width=2048, blocks=4, vocabulary=50304):
    """A GPT with `blocks` on each rank. Each stage is told its shapes, since a fake group delivers none."""
    _mesh(pp=0)
    rank, stages = dist.get_rank(), dist.get_world_size()
    is_first, is_last = rank == 0, rank == stages - 1
    with torch.device("cuda"):
        layers = [parts.Block(width, width // 128, parts.causal_attention) for _ in range(blocks)]
        layers = [nn.Embedding(vocabulary, width), *layers] if is_first else layers
        layers = [*layers, nn.Linear(width, vocabulary, bias=False)] if is_last else layers
        module, ids = nn.Sequential(*layers).to(BF16), torch.randint(vocabulary, (batch * microbatches, length))

    def hidden(features):
        return torch.empty(batch, length, features, dtype=BF16, device="meta", requires_grad=True)

    taken = ids[:batch].to("meta") if is_first else hidden(width)
    given = hidden(vocabulary if is_last else width)
    stage = pipelining.PipelineStage(module, rank, stages, torch.device("cuda"), taken, given)
    run = getattr(pipelining, schedule)(stage, microbatches, loss_fn=_token_loss)
    optimizer = parts.adamw(module, fused=True)

    def step():
        run.step(*[ids][:is_first], target=ids if is_last else None)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _token_loss(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


class _Expert(nn.Module):
    """One on each rank, to which every rank sends as many tokens."""

    def __init__(self, layer, group):
        super().__init__()
        self.layer, self.group = layer, group
        self.router = nn.Linear(layer.in_features, group.size(), device="cuda")

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, choices = self.router(rows).softmax(-1).max(-1)
        order = choices.argsort()
        routed = functional.all_to_all_single_autograd(rows[order], None, None, self.group)
        returned = functional.all_to_all_single_autograd(self.layer(routed), None, None, self.group)
        return (returned[order.argsort()] * weights[:, None]).unflatten(0, x.shape[:2])


def experts(**size):
    group = _mesh(ep=0).get_group()
    module, blocks, loss = _gpt(**size)
    for block in blocks:
        block.up = _Expert(block.up, group)
    return parts.train(partial(loss, module), parts.adamw(module, fused=True), BF16)
