"""Many layouts of one job, with the layers that they share and what each stage holds. An estimate has just one."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kerbitat.cluster.common.arrays import Mask, group_rows
from kerbitat.cluster.job.layout import Layout
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.step.layer_table import DENSE, LayerTable, layer_table
from kerbitat.cluster.step.layout_arrays import LayoutArrays, arrays_of
from kerbitat.cluster.step.op_times import OpTimes
from kerbitat.cluster.transformer.layer import Shard
from kerbitat.cluster.transformer.whole_model import BLOCK, EMBEDDING, HEAD, SECTIONS
from kerbitat.cost.costs import Floats, Ints

STAGE_KINDS = range(3)
FIRST, MIDDLE, LAST = STAGE_KINDS


@dataclass(frozen=True)
class Candidates:
    job: Job
    layouts: LayoutArrays
    table: LayerTable
    shard: Ints  # [N]: each layout's row in the table
    op_times: OpTimes

    def take(self, rows: Ints | Mask) -> "Candidates":
        return replace(self, layouts=self.layouts.take(rows), shard=self.shard[rows])

    @cached_property
    def micro_batches(self) -> Ints:
        """[N]: those that each pipeline runs in a step."""
        return self.job.training.global_batch // (self.layouts.dp * self.layouts.micro_batch)

    @cached_property
    def section_counts(self) -> Floats:
        """[N, stage kinds, sections]: how many of each section a stage has."""
        layouts = self.layouts
        single_stage = layouts.pp == 1
        counts = np.zeros((layouts.size, len(STAGE_KINDS), len(SECTIONS)))

        counts[:, FIRST, EMBEDDING] = 1
        counts[:, FIRST, BLOCK] = layouts.first_blocks
        counts[:, FIRST, HEAD] = single_stage

        counts[:, LAST, EMBEDDING] = single_stage
        counts[:, LAST, BLOCK] = layouts.last_blocks
        counts[:, LAST, HEAD] = 1

        counts[:, MIDDLE, BLOCK] = layouts.middle_blocks
        # With no stage between the ends, the middle one repeats the first, and so never raises a maximum.
        no_middle = layouts.pp <= 2
        counts[no_middle, MIDDLE] = counts[no_middle, FIRST]
        return counts

    @cached_property
    def tied_parameters(self) -> Floats:
        """[N]: those that the last stage holds a second time, since the first has the embedding."""
        has_copy = (self.layouts.pp > 1) & self.job.model.tied
        return self.table.embedding_parameters[self.shard] * has_copy

    @cached_property
    def parameters(self) -> Floats:
        """[N, sections, DENSE and EXPERT] on one GPU, before ZeRO shards them."""
        counts = self.table.parameters[self.shard]
        counts[:, HEAD, DENSE] += self.tied_parameters
        return counts

    @cached_property
    def replicas(self) -> Ints:
        """[N, DENSE and EXPERT]: the GPUs that hold the same parameters."""
        dense = self.layouts.replicas
        return np.stack([dense, dense // self.layouts.ep], axis=-1)

    @cached_property
    def sharded_parameters(self) -> Floats:
        """[N, sections, DENSE and EXPERT]: one replica's share of `parameters`."""
        return self.parameters / self.replicas[:, None]


def candidates_of(job: Job, layouts: LayoutArrays, op_times: OpTimes | None = None) -> Candidates:
    """Pass `op_times` to keep what is known of ops from one call to the next."""
    columns = _shard_columns(job, layouts)
    alike = group_rows(*columns.values())
    shards = []
    for row in alike.first_row:
        fields = {name: column[row].item() for name, column in columns.items()}
        shards.append(Shard(job.training.sequence, **fields))
    return Candidates(job, layouts, layer_table(job, shards), alike.group_of_row, op_times or OpTimes(job.cluster.gpu))


def single_candidate(job: Job, layout: Layout) -> Candidates:
    return candidates_of(job, arrays_of(job, [layout]))


def _shard_columns(job: Job, layouts: LayoutArrays) -> dict[str, Ints | Mask]:
    """[N] for each field of a Shard. A flag that has no effect is set one way, so that more layouts share a shard."""
    kernels = job.training.kernels
    eager = layouts.fsdp if kernels is None else np.full(layouts.size, kernels == "eager")
    return {
        "micro_batch": layouts.micro_batch,
        "tp": layouts.tp,
        "tp_rows": layouts.tp_rows,
        "cp": layouts.cp,
        "ep": layouts.ep,
        "sequence_parallel": (layouts.sequence_parallel > 0) & (layouts.tp > 1) & (layouts.tp_rows == 1),
        "ring": (layouts.ring > 0) | (layouts.cp == 1),
        "eager": eager,
    }


def sum_by_stage(counts: Floats, values: Floats) -> Floats:
    """[N, stage kinds], from counts [N, stage kinds, sections] and the values [N, sections] of one of each."""
    return np.einsum("nks,ns->nk", counts, values)
