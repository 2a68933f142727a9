"""All that a step's time depends on, as arrays that hold no fitted constant of this package.

Fitting works these out once for each measured run, and joins runs of different jobs into one set of arrays.
"""

from typing import NamedTuple

import numpy as np

from kerbitat.cluster.step.candidates import Batch, Mask, distinct
from kerbitat.cluster.step.memory import GRADIENT_BYTES
from kerbitat.cluster.step.passes import passes_of, strain_of
from kerbitat.cluster.transformer.kernels import sweep
from kerbitat.cluster.transformer.layer import HALF_BYTES
from kerbitat.cluster.transformer.whole_model import SECTIONS
from kerbitat.cost.collectives import collective_us, wire_share
from kerbitat.cost.costs import Floats, Ints

FORWARD, BACKWARD, AGAIN = range(3)
# For each parameter that a GPU updates: the gradient's norm and clipping (12), Adam (28) and the 16-bit copy (6).
_UPDATE_BYTES = 46


class Loads(NamedTuple):
    """Arrays are [N] unless marked, and times are in microseconds."""

    work: Floats  # [C, sections, passes, passes.WIDTH] for one micro-batch
    host_speed: Floats  # [C]
    strain: Floats  # [C], as `passes.strain_of`
    cut: Ints  # each layout's index into `work`
    gpus: Ints
    layers: Ints
    pp: Ints
    interleave: Ints
    micro_batches: Ints
    dp_overlap: Ints
    holds: Floats  # [N, kinds of stage, sections]
    gather_us: Floats  # [N, sections] of FSDP, for each pass
    scatter_us: Floats  # [N, sections] of FSDP, for each micro-batch
    reduce_us: Floats  # of a stage's gradients, once a step
    regather_us: Floats  # of its updated weights
    buckets: Floats  # that these two are cut into
    tied_us: Floats  # for the two ends to sum the gradients of the embedding that they share
    send_us: Floats  # of a micro-batch, from one stage to the next
    optimizer_us: Floats
    dp_bytes: Floats  # [N, kinds of stage] sent in a step
    pp_bytes: Floats  # of one send


def loads_of(batch: Batch) -> Loads:
    x, job, networks = batch.layouts, batch.job, batch.networks
    inside = x.in_domain(job.cluster.per_domain)
    firsts, cut = distinct(batch.shard, inside["tp"], inside["cp"], inside["ep"], x.tp_overlap, x.sequence_parallel)
    cuts = batch.take(firsts)
    values = passes_of(cuts)
    member = np.eye(len(SECTIONS))[networks.section[cuts.shard]].transpose(0, 2, 1)  # [cuts, sections, slots]
    again = networks.again[cuts.shard]
    ways = range(again.shape[-1])
    forward, backward = member @ values[:, :, FORWARD], member @ values[:, :, BACKWARD]
    repeated = [(member * again[:, None, :, way]) @ values[:, :, FORWARD] for way in ways]
    work = np.concatenate([np.stack([forward, backward, one], axis=2) for one in repeated])
    same = np.ones_like(x.dp)
    return Loads(
        work=work,
        host_speed=np.full(len(work), job.cluster.host_speed),
        strain=np.full(len(work), strain_of(job.cluster.gpu)),
        cut=cut + x.recompute * len(firsts),
        gpus=x.dp * x.tp * x.cp * x.pp,
        layers=same * job.model.layers,
        pp=x.pp,
        interleave=x.interleave,
        micro_batches=batch.micro_batches,
        dp_overlap=x.dp_overlap,
        **_between_stages_and_replicas(batch),
    )


def _between_stages_and_replicas(batch: Batch) -> dict[str, Floats]:
    """None of this depends on recomputation or on the number of chunks, so many layouts share it."""
    x = batch.layouts
    options = x.zero, x.order, x.dp_overlap, x.sequence_parallel
    firsts, index = distinct(batch.shard, x.dp, x.pp, x.first, x.middle, x.last, *options)
    some = batch.take(firsts)
    inside = some.layouts.in_domain(batch.job.cluster.per_domain)
    found = (
        {"holds": some.holds, "optimizer_us": _optimizer_us(some)}
        | _data_parallel(some, inside)
        | _pipeline(some, inside)
    )
    return {name: values[index] for name, values in found.items()}


def _gradient_bytes(batch: Batch) -> int:
    return GRADIENT_BYTES if batch.job.training.reduce_in_fp32 else HALF_BYTES


def _data_parallel(batch: Batch, inside: dict[str, Ints]) -> dict[str, Floats]:
    x, gradient_bytes, replicas = batch.layouts, _gradient_bytes(batch), batch.replicas
    zero, near = x.sharding, inside["dp"] * inside["cp"]
    together = np.stack([near, near // inside["ep"]], axis=-1)

    def time_us(collective: str, nbytes: Floats, rows: Mask) -> Floats:
        """`nbytes` is [N, any, 2]. Experts' parameters go round a smaller group than the others."""
        times = np.zeros_like(nbytes)
        row, _, kind = found = np.nonzero(rows[:, None, None] & (nbytes > 0))
        if len(row):
            group = replicas[row, kind], batch.job.cluster.fabric, together[row, kind]
            times[found] = collective_us(collective, nbytes[found], *group)
        return times.sum(-1)

    staged = batch.holds @ batch.parameters  # [N, kinds of stage, 2]
    fullest = staged[np.arange(len(staged)), staged.sum(-1).argmax(-1)]
    # To overlap them, Megatron-LM cuts gradients into buckets of 40M parameters, or 1M for each replica.
    buckets = np.where(x.dp_overlap, np.ceil(fullest.sum(-1) / np.maximum(40e6, 1e6 * replicas[:, 0])), 1).clip(1)
    bucket = (fullest / buckets[:, None])[:, None]
    reduce_us = time_us("all_reduce", bucket * gradient_bytes, zero == 0)
    reduce_us += time_us("reduce_scatter", bucket * gradient_bytes, zero == 1)
    m = batch.micro_batches
    each = np.choose(
        zero,
        [
            2 * gradient_bytes,
            gradient_bytes + HALF_BYTES,
            m * gradient_bytes + HALF_BYTES,
            m * (gradient_bytes + 2 * HALF_BYTES),
        ],
    )
    return {
        "gather_us": time_us("all_gather", batch.parameters * HALF_BYTES, zero == 3),
        "scatter_us": time_us("reduce_scatter", batch.parameters * gradient_bytes, zero >= 2),
        "reduce_us": buckets * reduce_us[:, 0],
        "regather_us": buckets * time_us("all_gather", bucket * HALF_BYTES, (zero == 1) | (zero == 2))[:, 0],
        "buckets": buckets,
        "dp_bytes": each[:, None] * (staged * wire_share("all_gather", replicas)[:, None]).sum(-1),
    }


def _pipeline(batch: Batch, inside: dict[str, Ints]) -> dict[str, Floats]:
    x, job = batch.layouts, batch.job
    fabric, pair = job.cluster.fabric, np.minimum(x.pp, 2)
    together = np.where(inside["pp"] == x.pp, 2, 1)  # the slowest link sets the pace
    # Each GPU sends its share. Without sequence parallelism the next stage then gathers the shares again.
    whole = x.micro_batch * (job.training.sequence // x.cp) * float(job.model.hidden * HALF_BYTES)
    gathering = np.where((x.pp > 1) & (x.sequence_parallel == 0) & (x.tp_rows == 1), x.tp, 1)
    send_us = collective_us("send_recv", whole / x.tp, pair, fabric, together)
    tied_us = collective_us("all_reduce", batch.tied_copy * _gradient_bytes(batch), pair, fabric, together)
    return {
        "send_us": send_us + collective_us("all_gather", whole, gathering, fabric, inside["tp"]),
        "tied_us": tied_us * job.model.tied,
        "pp_bytes": whole / x.tp * (x.pp > 1),
    }


def _optimizer_us(batch: Batch) -> Floats:
    """Tensor lists this long run at the rate of one large sweep."""
    time_us, _, _, swept = batch.prices.of([sweep(2**28, 8).call])
    zero = batch.layouts.sharding[:, None, None]
    shared = batch.parameters / batch.replicas[:, None]
    updated, cleared = np.where(zero >= 1, shared, batch.parameters), np.where(zero >= 2, shared, batch.parameters)
    nbytes = np.einsum("nks,ns->nk", batch.holds, (_UPDATE_BYTES * updated + GRADIENT_BYTES * cleared).sum(-1))
    return nbytes.max(-1) * time_us / swept
