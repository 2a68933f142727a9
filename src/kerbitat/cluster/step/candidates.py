"""Many layouts of one job as arrays, with the layers that they share. An estimate is a batch of one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerbitat.cluster.job.layout import AXES, ORDERS, RECOMPUTE, Layout
from kerbitat.cluster.job.stages import stage_layers
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.step.op_times import OpPrices
from kerbitat.cluster.transformer.layer import Layer, Shard
from kerbitat.cluster.transformer.whole_model import HEAD, SECTIONS, network_of, repeats
from kerbitat.cost.costs import Floats, Ints

Mask = NDArray[np.bool_]
FIRST, MIDDLE, LAST = range(3)  # the kinds of pipeline stage
_AXIS_AT = np.array([[AXES.index(axis) for axis in order.split("-")] for order in ORDERS])


class Layouts(NamedTuple):
    """One array for each key. Choices are indices into their lists, and flags are 0 or 1."""

    dp: Ints
    tp: Ints
    pp: Ints
    cp: Ints
    ep: Ints
    tp_rows: Ints
    micro_batch: Ints
    interleave: Ints
    ring: Ints
    first: Ints  # blocks on each kind of stage
    middle: Ints
    last: Ints
    sequence_parallel: Ints
    tp_overlap: Ints
    dp_overlap: Ints
    zero: Ints
    recompute: Ints
    order: Ints

    def take(self, rows: Ints | Mask) -> "Layouts":
        return Layouts(*(column[rows] for column in self))

    @property
    def fsdp(self) -> Mask:
        return (self.zero >= 2) & (self.dp * self.cp > 1)

    @property
    def sharding(self) -> Ints:
        """The ZeRO stage in effect. One replica has nothing to shard, and in a pipeline FSDP keeps whole weights and
        gradients from the first micro-batch to the last."""
        return np.where(self.pp > 1, np.minimum(self.zero, 1), self.zero) * (self.dp * self.cp > 1)

    def in_domain(self, room: int) -> dict[str, Ints]:
        """How many GPUs of each group share a domain of `room`. The innermost axis takes its place first."""
        sizes, rows = np.stack([getattr(self, axis) for axis in AXES]), np.arange(len(self.dp))
        inside, left = np.ones_like(sizes), np.full_like(self.dp, room)
        for axis in _AXIS_AT[self.order].T:
            inside[axis, rows] = np.gcd(sizes[axis, rows], left)
            left //= inside[axis, rows]
        found = dict(zip(AXES, inside, strict=True))
        row = np.gcd(self.tp // self.tp_rows, found["tp"])
        replicas = found["dp"] * found["cp"]
        return found | {"tp_row": row, "tp_column": found["tp"] // row, "ep": np.gcd(self.ep, replicas)}


def split_of(job: Job, x: Layout) -> tuple[int, ...]:
    """The first columns of Layouts: those that decide whether a layout is valid."""
    degrees = x.dp, x.tp, x.pp, x.cp, x.ep, x.tp_rows, x.micro_batch, x.interleave
    return *degrees, x.cp_mode == "ring", *stage_layers(job.model.layers, x)


def layouts_of(job: Job, layouts: Sequence[Layout]) -> Layouts:
    def row(x: Layout) -> tuple[int, ...]:
        options = x.sequence_parallel, x.tp_overlap, x.dp_overlap, x.zero, RECOMPUTE.index(x.recompute)
        return *split_of(job, x), *options, ORDERS.index(x.order)

    return Layouts(*np.array(list(map(row, layouts)), dtype=np.int64).T)


def distinct(*columns: Ints | Mask) -> tuple[Ints, Ints]:
    """The first row with each combination of values, and each row's index into those."""
    code = np.zeros(len(columns[0]), dtype=np.int64)
    for column in columns:
        radix = int(column.max()) + 1
        if int(code.max()) * radix >= 2**62:
            code = np.unique(code, return_inverse=True)[1]
        code = code * radix + column
    return np.unique(code, return_index=True, return_inverse=True)[1:]


@dataclass(frozen=True)
class Networks:
    """The networks of S shards, each as a row of W slots."""

    shards: list[Shard]
    layers: list[Layer]  # each distinct one once; the first is empty, and pads the rows
    layer: Ints  # [S, W]
    section: Ints  # [S, W]
    again: Mask  # [S, W, ways to recompute]

    def of_slots(self, attribute: str) -> Floats:
        return np.array([getattr(layer, attribute) for layer in self.layers], dtype=float)[self.layer]

    def by_section(self, values: Floats) -> Floats:
        """Sums [S, W, ...] to [S, sections, ...]."""
        return np.einsum("swc,sw...->sc...", np.eye(len(SECTIONS))[self.section], values)

    @cached_property
    def parameters(self) -> Floats:
        """[S, sections, 2]: those that every replica holds, and those of experts."""
        counts, expert = self.of_slots("parameters"), self.of_slots("expert")
        return self.by_section(np.stack([counts * (1 - expert), counts * expert], axis=-1))

    @cached_property
    def table(self) -> Floats:
        """[S]: the parameters of the embedding's table."""
        return self.of_slots("parameters")[:, 0]


def _networks(job: Job, shards: list[Shard]) -> Networks:
    index = {Layer(name="", forward=(), backward=()): 0}
    rows = [
        [
            (index.setdefault(layer, len(index)), section, *repeats(layer, section))
            for section, layers in enumerate(network_of(job, shard))
            for layer in layers
        ]
        for shard in shards
    ]
    width = max(map(len, rows))
    slots = np.array([row + [(0,) * 5] * (width - len(row)) for row in rows], dtype=np.int64)
    return Networks(shards, list(index), slots[..., 0], slots[..., 1], slots[..., 2:] > 0)


@dataclass(frozen=True)
class Batch:
    job: Job
    layouts: Layouts
    networks: Networks
    shard: Ints  # each layout's index into the networks
    prices: OpPrices

    def take(self, rows: Ints | Mask) -> "Batch":
        return replace(self, layouts=self.layouts.take(rows), shard=self.shard[rows])

    @cached_property
    def micro_batches(self) -> Ints:
        return self.job.training.global_batch // (self.layouts.dp * self.layouts.micro_batch)

    @cached_property
    def holds(self) -> Floats:
        """[N, kinds of stage, sections]: how many of each section a stage has. With no stage between the first and
        the last, the middle one repeats the first."""
        x = self.layouts
        alone, one = x.pp == 1, np.ones_like(x.pp)
        first, last = np.stack([one, x.first, alone], axis=-1), np.stack([alone, x.last, one], axis=-1)
        middle = np.where((x.pp > 2)[:, None], np.stack([0 * one, x.middle, 0 * one], axis=-1), first)
        return np.stack([first, middle, last], axis=1).astype(float)

    @cached_property
    def tied_copy(self) -> Floats:
        """The parameters that the last stage holds a second time, since the first has the embedding."""
        return self.networks.table[self.shard] * (self.layouts.pp > 1) * self.job.model.tied

    @cached_property
    def parameters(self) -> Floats:
        """[N, sections, 2], as in Networks."""
        counts = self.networks.parameters[self.shard]
        counts[:, HEAD, 0] += self.tied_copy
        return counts

    @cached_property
    def replicas(self) -> Ints:
        """[N, 2]: the GPUs that hold the same parameters."""
        x = self.layouts
        return np.stack([x.dp * x.cp, x.dp * x.cp // x.ep], axis=-1)


def batch_of(job: Job, x: Layouts, prices: OpPrices | None = None) -> Batch:
    kernels = job.training.kernels
    eager = x.fsdp if kernels is None else np.full(len(x.dp), kernels == "eager")
    split = (x.sequence_parallel > 0) & (x.tp > 1) & (x.tp_rows == 1)
    columns = x.micro_batch, x.tp, x.tp_rows, x.cp, x.ep, split, (x.ring > 0) | (x.cp == 1), eager
    firsts, shard = distinct(*columns)
    rows = zip(*(column[firsts].tolist() for column in columns), strict=True)
    networks = _networks(job, [Shard(job.training.sequence, *row) for row in rows])
    return Batch(job, x, networks, shard, prices or OpPrices(job.cluster.gpu))
