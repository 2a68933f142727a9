"""What each layer's passes ask of a GPU and its links, before any fitted constant of this package applies."""

from collections.abc import Sequence

import numpy as np

from kerbitat.cluster.step.candidates import Batch
from kerbitat.cluster.step.op_times import OpPrices
from kerbitat.cluster.transformer.kernels import ARITHMETIC, KINDS
from kerbitat.cluster.transformer.layer import GROUPS, Layer
from kerbitat.cluster.transformer.whole_model import kernels_of
from kerbitat.cost.collectives import COLLECTIVES, collective_us, wire_share
from kerbitat.cost.costs import Floats, Ints
from kerbitat.gpus import Gpu
from kerbitat.record import Call

LINKS = ("tp", "cp", "ep")
_LINK_OF = np.array([LINKS.index(group[:2]) for group in GROUPS])

# The last axis of a pass. Times are in microseconds.
DEVICE = slice(0, len(KINDS))
MEMORY, LAUNCHES, FLOPS, MOVED, CALLS = range(DEVICE.stop, DEVICE.stop + 5)
EXPOSED, HIDDEN, SENT = (
    slice(start, start + len(LINKS)) for start in range(CALLS + 1, CALLS + 1 + 3 * len(LINKS), len(LINKS))
)
WIDTH = SENT.stop


def strain_of(gpu: Gpu) -> float:
    """Peak 16-bit TFLOP/s for each watt, kept within the range of the GPUs whose long runs are published."""
    return min(max(gpu.fp16_tflops / gpu.tdp_w, 0.75), 2.25)


def _used(batch: Batch, shards: Ints) -> tuple[list[Layer], Ints]:
    """The distinct layers of some shards, and each slot's index into them."""
    slots = batch.networks.layer[shards]
    used, inverse = np.unique(slots, return_inverse=True)
    return [batch.networks.layers[i] for i in used], inverse.reshape(slots.shape)


def kernels_on_device(batch: Batch, shards: Ints) -> Floats:
    """[shards, slots, forward and backward, WIDTH], with no communication."""
    layers, slots = _used(batch, shards)
    return _on_device(layers, batch.prices)[slots]


def passes_of(batch: Batch) -> Floats:
    """[N, slots, forward and backward, WIDTH]."""
    values, (layers, slots) = kernels_on_device(batch, batch.shard), _used(batch, batch.shard)
    _add_exchanges(values, _exchange_table(layers)[slots], batch)
    return values


def _on_device(layers: Sequence[Layer], prices: OpPrices) -> Floats:
    index: dict[Call, int] = {}
    rows = [
        (2 * position + backward, index.setdefault(kernel.call, len(index)), KINDS.index(kernel.kind), kernel.runs)
        for position, layer in enumerate(layers)
        for backward, kernels in enumerate(kernels_of(layer))
        for kernel in kernels
    ]
    table = np.array(rows)
    (owner, call, kind), runs = table[:, :3].astype(int).T, table[:, 3]
    time_us, memory_share, flops, nbytes = prices.of(list(index))[:, call]
    # A kernel with no arithmetic to speak of is all data movement, whether DRAM or its SMs set the pace.
    memory_us = time_us * np.where(kind < len(ARITHMETIC), memory_share, 1.0)
    values = np.zeros((2 * len(layers), WIDTH))
    for column, amount in ((kind, time_us), (MEMORY, memory_us), (LAUNCHES, 1), (FLOPS, flops), (MOVED, nbytes)):
        np.add.at(values, (owner, column), runs * amount)
    return values.reshape(len(layers), 2, WIDTH)


def _exchange_table(layers: Sequence[Layer]) -> Floats:
    """[layers, exchanges, 6], padded with exchanges whose count is 0."""
    table = np.zeros((len(layers), max(len(layer.exchanges) for layer in layers), 6))
    for position, layer in enumerate(layers):
        for i, e in enumerate(layer.exchanges):
            kinds = COLLECTIVES.index(e.collective), GROUPS.index(e.group)
            table[position, i] = e.count, e.nbytes, *kinds, bool(e.backward), bool(e.overlapped)
    return table


def _add_exchanges(values: Floats, table: Floats, batch: Batch) -> None:
    x, cluster = batch.layouts, batch.job.cluster
    layout, slot, _ = found = np.nonzero(table[..., 0])
    count, nbytes = table[found][:, :2].T
    collective, group, backward, overlapped = table[found][:, 2:].astype(int).T
    inside = x.in_domain(cluster.per_domain)
    gpus = np.stack([x.tp, x.tp // x.tp_rows, x.tp_rows, x.cp, x.ep])[group, layout]
    together = np.stack([inside[name] for name in GROUPS])[group, layout]
    time_us, sent = np.zeros((2, len(count)))
    for code in np.unique(collective):
        name, own = COLLECTIVES[code], collective == code
        time_us[own] = count[own] * collective_us(name, nbytes[own], gpus[own], cluster.fabric, together[own])
        sent[own] = count[own] * nbytes[own] * wire_share(name, gpus[own])
    link = _LINK_OF[group]
    # Frameworks can overlap a gather or a scatter with its product, but not an all-reduce.
    asked = (x.tp_overlap > 0) & ((x.sequence_parallel > 0) | (x.tp_rows > 1))
    beside = (overlapped > 0) | (asked[layout] & (link == LINKS.index("tp")))
    np.add.at(values, (layout, slot, backward, np.where(beside, HIDDEN.start, EXPOSED.start) + link), time_us)
    np.add.at(values, (layout, slot, backward, SENT.start + link), sent)
    np.add.at(values[..., CALLS], (layout, slot, backward), count * (gpus > 1))
    # Only as much is hidden as the layer's own kernels last.
    offered = values[..., HIDDEN].sum(-1, keepdims=True)
    beyond = np.maximum(0, 1 - values[..., DEVICE].sum(-1, keepdims=True) / np.maximum(offered, 1e-9))
    values[..., EXPOSED] += values[..., HIDDEN] * beyond
    values[..., HIDDEN] *= 1 - beyond
