"""From loads to the time of a step. Every fitted constant of this package applies here, and nowhere else."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kerbitat.cluster.step.candidates import FIRST, LAST, MIDDLE, Batch
from kerbitat.cluster.step.passes import CALLS, DEVICE, EXPOSED, HIDDEN, LAUNCHES, MEMORY, kernels_on_device, strain_of
from kerbitat.cluster.step.workload import AGAIN, BACKWARD, FORWARD, Loads
from kerbitat.cluster.transformer.kernels import KINDS
from kerbitat.cluster.transformer.whole_model import BLOCK, EMBEDDING
from kerbitat.cost.costs import Floats, Ints

CONSTANTS_FILE = Path(__file__).parents[1] / "constants.json"
CAUSES = (
    "compute", "memory", "recompute", "host", "tensor_parallel", "context_parallel", "expert_parallel",
    "pipeline_sends", "pipeline_bubble", "data_parallel", "optimizer", "stragglers",
)  # fmt: skip

Constants = Mapping[str, float]


@cache
def fitted() -> Constants:
    constants: Constants = json.loads(CONSTANTS_FILE.read_text(encoding="utf-8"))
    return constants


class Timing(NamedTuple):
    causes_us: Floats  # [N, CAUSES]
    slowest: Ints  # the kind of stage that sets the pace
    sections_us: Floats  # [N, sections, forward and backward] for one micro-batch
    waits_us: Floats  # [N, kinds of stage, forward and backward] for sends and FSDP, in one micro-batch

    @property
    def step_us(self) -> Floats:
        return self.causes_us.sum(-1)


def busy_us(passes: Floats, strain: Floats | float, c: Constants) -> tuple[Floats, Floats, Floats]:
    """The time of passes [..., passes.WIDTH] on the GPU: in arithmetic, in memory, and on each kind of link."""
    alone = passes[..., DEVICE]
    factors, hot = np.array([c[kind] for kind in KINDS]), KINDS.index("flash_attention")
    # Ops are timed in bursts. In a long run a GPU is held to its power limit, the more so the higher its peak.
    # FlashAttention stays too far below the newer GPUs' peaks to reach that limit.
    device = strain ** c["throttling"] * (alone[..., :hot] @ factors[:hot]) + alone[..., hot:] @ factors[hot:]
    device += c["gap_us"] * passes[..., LAUNCHES]
    memory = device * passes[..., MEMORY] / np.maximum(alone.sum(-1), 1e-9)
    # A collective waits for its group's slowest GPU, and one that is hidden still takes SMs and bandwidth.
    links = c["collective"] * passes[..., EXPOSED] + c["hidden_share"] * passes[..., HIDDEN]
    return device - memory, memory, links


def _sections(loads: Loads, c: Constants) -> tuple[Floats, Floats]:
    """[C, sections, the first seven CAUSES], and their sum for the forward and the backward pass."""
    work = loads.work
    compute, memory, links = busy_us(work, loads.strain[:, None, None], c)
    busy = compute + memory + links.sum(-1)
    host = (c["launch_us"] * work[..., LAUNCHES] + c["call_us"] * work[..., CALLS]) / loads.host_speed[:, None, None]
    # The host runs ahead of the GPU, so the slower of the two rules; when they are close, each waits now and then.
    power = 1 + c["sharpness"]
    larger, smaller = np.maximum(busy, host), np.minimum(busy, host)
    wall = larger * (1 + (smaller / np.maximum(larger, 1e-9)) ** power) ** (1 / power)
    once = compute[..., :AGAIN].sum(-1), memory[..., :AGAIN].sum(-1)
    causes = np.stack([*once, (compute + memory)[..., AGAIN], (wall - busy).sum(-1)], axis=-1)
    passes = np.stack([wall[..., FORWARD], wall[..., BACKWARD] + wall[..., AGAIN]], axis=-1)
    return np.concatenate([causes, links.sum(-2)], axis=-1), passes


def _beside(traffic_us: Floats, window_us: Floats, c: Constants) -> Floats:
    """What traffic adds to the step when it may run beside `window_us` of computing."""
    hidden = np.minimum(c["collective"] * traffic_us, window_us)
    return c["collective"] * traffic_us - hidden * (1 - c["hidden_share"] / c["collective"])


def _fsdp_us(loads: Loads, stages_us: Floats, c: Constants) -> Floats:
    """[N, kinds of stage, 2] in each micro-batch. Nothing can hide the first gather, or the last scatter."""
    added, rows = np.zeros_like(stages_us), np.flatnonzero(loads.scatter_us.any(-1))
    holds, units = loads.holds[rows], np.stack([loads.gather_us[rows], loads.scatter_us[rows]], axis=-1)
    bare = np.minimum(holds[..., [EMBEDDING, BLOCK]], 1) @ units[:, [EMBEDDING, BLOCK]]
    traffic = (holds @ units).cumsum(-1)  # the backward pass gathers again
    added[rows] = c["collective"] * bare + _beside(
        traffic - bare, (stages_us * loads.dp_overlap[:, None, None])[rows], c
    )
    return added


def _synchronise_us(loads: Loads, stage_us: Floats, c: Constants) -> Floats:
    """Gradients are reduced beside the last backward pass, and weights gathered beside the first forward one. With
    interleaving, all chunks but one are done some micro-batches before the end."""
    early = np.maximum(1, loads.pp * (1 - 1 / loads.interleave))
    traffic = np.stack([loads.regather_us, loads.reduce_us], axis=-1)
    bare = traffic / loads.buckets[:, None]
    rest = _beside(traffic - bare, stage_us * (early * loads.dp_overlap)[:, None], c)
    return (c["collective"] * bare + rest).sum(-1) + c["collective"] * loads.tied_us


def timing_of(loads: Loads, c: Constants) -> Timing:
    causes, sections = (values[loads.cut] for values in _sections(loads, c))
    rows, m, pp, chunks = np.arange(len(loads.cut)), loads.micro_batches, loads.pp, loads.interleave
    stages = loads.holds @ sections
    fsdp = _fsdp_us(loads, stages, c)
    # Each chunk sends once in each direction. Only an interleaved schedule has other work to do meanwhile.
    window = stages * ((chunks > 1) & (loads.dp_overlap > 0))[:, None, None]
    sends = _beside((chunks * loads.send_us)[:, None, None], window, c)
    each = (stages + fsdp + sends).sum(-1)
    slowest = each.argmax(-1)

    # The slowest stage runs every micro-batch; filling and draining the pipeline costs one on each other stage.
    blocks = loads.holds[..., BLOCK]
    spare = blocks[:, FIRST] + blocks[:, LAST] + (pp - 2) * blocks[:, MIDDLE] - loads.layers
    through = each[:, FIRST] + each[:, LAST] + (pp - 2) * each[:, MIDDLE] - spare * sections[:, BLOCK].sum(-1)
    bubble = np.where(pp > 1, (through - each[rows, slowest]) / chunks, 0)

    parts = np.column_stack(
        [
            m[:, None] * np.einsum("ns,nsc->nc", loads.holds[rows, slowest], causes),
            m * sends[rows, slowest].sum(-1),
            bubble,
            m * fsdp[rows, slowest].sum(-1) + _synchronise_us(loads, stages[rows, slowest], c),
            c["streaming"] * loads.optimizer_us,
        ]
    )
    # A step lasts as long as its slowest GPU, and the largest of n normal draws is near sqrt(2 ln n).
    stragglers = parts.sum(-1) * c["gpu_spread"] * np.sqrt(2 * np.log(loads.gpus))
    return Timing(np.column_stack([parts, stragglers]), slowest, sections, fsdp + sends)


def floor_us(batch: Batch, c: Constants) -> Floats:
    """No step is shorter than its blocks' kernels and their bubble. This is quick, and holds for every placement."""
    x, networks = batch.layouts, batch.networks
    shards, shard = np.unique(batch.shard, return_inverse=True)
    compute, memory, _ = busy_us(kernels_on_device(batch, shards), strain_of(batch.job.cluster.gpu), c)
    passes = (compute + memory) * (networks.section[shards] == BLOCK)[..., None]
    block = passes.sum((1, 2))[:, None] + (passes[..., FORWARD, None] * networks.again[shards]).sum(1)
    fullest = np.maximum(np.maximum(x.first, x.last), x.middle * (x.pp > 2))
    blocks = (batch.micro_batches - 1 / x.interleave) * fullest + batch.job.model.layers / x.interleave
    return blocks * block[shard, x.recompute]
