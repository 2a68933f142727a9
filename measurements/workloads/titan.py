"""Llama 3 as torchtitan trains it: FSDP2, with tensor and sequence parallelism, checkpoints, the compiler and FP8."""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

SIZES = {"1b": (16, 2048, 8192, 32), "8b": (32, 4096, 14336, 32), "70b": (80, 8192, 28672, 64)}
VOCABULARY, KV_HEADS = 128256, 8


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _rotated(x, angles):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * angles[None, :, None]).flatten(3).type_as(x)


class Norm(nn.Module):
    """RMSNorm in plain ops: PyTorch had no kernel for it at the time of the published runs."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x) * self.weight


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.head_width, self.repeats = width // heads, heads // KV_HEADS
        self.query, self.out = _linear(width, width), _linear(width, width)
        self.key, self.value = (_linear(width, KV_HEADS * self.head_width) for _ in range(2))

    def forward(self, x, angles):
        query, key, value = (one(x).unflatten(-1, (-1, self.head_width)) for one in (self.query, self.key, self.value))
        query, key = _rotated(query, angles), _rotated(key, angles)
        key, value = (one[:, :, :, None].expand(-1, -1, -1, self.repeats, -1).flatten(2, 3) for one in (key, value))
        mixed = F.scaled_dot_product_attention(*(one.transpose(1, 2) for one in (query, key, value)), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.gate, self.up, self.down = _linear(width, inner), _linear(width, inner), _linear(inner, width)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width, inner, heads):
        super().__init__()
        self.first_norm, self.attention = Norm(width), Attention(width, heads)
        self.second_norm, self.feed_forward = Norm(width), FeedForward(width, inner)

    def forward(self, x, angles):
        x = x + self.attention(self.first_norm(x), angles)
        return x + self.feed_forward(self.second_norm(x))


class Llama(nn.Module):
    def __init__(self, layers, width, inner, heads):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width, inner, heads) for _ in range(layers))
        self.norm, self.head = Norm(width), _linear(width, VOCABULARY)

    def forward(self, tokens, angles):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.norm(x))


def _split_tensors(model, mesh, fp8):
    columns, rows, prepare = parallel.ColwiseParallel, parallel.RowwiseParallel, parallel.PrepareModuleInput
    outer = {
        "embedding": rows(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": parallel.SequenceParallel(),
        "head": columns(input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False),
    }
    parallel.parallelize_module(model, mesh, outer)
    if fp8:  # These gather activations in 8 bits.
        from torchao.float8 import float8_tensor_parallel as in_fp8

        columns, rows = in_fp8.Float8ColwiseParallel, in_fp8.Float8RowwiseParallel
        prepare = in_fp8.PrepareFloat8ModuleInput
    for block in model.blocks:
        plan = {name: parallel.SequenceParallel() for name in ("first_norm", "second_norm")}
        plan["attention"] = prepare(input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None))
        plan["feed_forward"] = prepare(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),))
        plan |= {f"attention.{name}": columns() for name in ("query", "key", "value")}
        plan |= {f"feed_forward.{name}": columns() for name in ("gate", "up")}
        plan |= {name: rows(output_layouts=Shard(1)) for name in ("attention.out", "feed_forward.down")}
        parallel.parallelize_module(block, mesh, plan)


def _by_op():
    """Keeps attention, reduce-scatters, FP8's maxima and every other matmul."""
    aten, counts = torch.ops.aten, Counter()
    kept = {
        aten.mm.default,
        aten.max.default,
        aten._scaled_dot_product_flash_attention.default,
        torch.ops._c10d_functional.reduce_scatter_tensor.default,
    }

    def policy(context, op, *_, **__):
        counts[context.is_recompute] += op is aten.mm.default
        keeps = op in kept and not (op is aten.mm.default and counts[context.is_recompute] % 2 == 0)
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def llama(size, batch, sequence, tp=1, recompute="selective_op", compiled=False, fp8=False, compiles_loss=False):
    """One rank's step. `batch` is that of one replica."""
    if not dist.is_initialized():
        dist.init_process_group("nccl")
    mesh = init_device_mesh("cuda", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    with torch.device("meta"):
        model = Llama(*SIZES[size])
    if fp8:
        from torchao import float8

        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
        float8.convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "head")
    if tp > 1:
        _split_tensors(model, mesh["tp"], fp8)
    shard = partial(fully_shard, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    for index, block in enumerate(model.blocks):
        options = {"context_fn": _by_op} if recompute == "selective_op" else {}
        block = checkpoint_wrapper(block, preserve_rng_state=False, **options)
        model.blocks[index] = torch.compile(block, fullgraph=True) if compiled else block
        shard(model.blocks[index], reshard_after_forward=index < len(model.blocks) - 1)
    shard(model).to_empty(device="cuda")
    with torch.no_grad():
        for weight in model.parameters():
            weight.to_local().normal_(std=0.02)

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    loss = torch.compile(_loss) if compiles_loss and tp == 1 else _loss
    tokens = torch.randint(VOCABULARY, (batch, sequence), device="cuda")
    angles = torch.ones(sequence, model.head.in_features // SIZES[size][-1] // 2, dtype=torch.complex64, device="cuda")

    def step():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION), parallel.loss_parallel() if tp > 1 else nullcontext():
            loss(model(tokens, angles), tokens).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        if fp8:
            float8.precompute_float8_dynamic_scale_for_fsdp(model)
        optimizer.zero_grad()

    return step
