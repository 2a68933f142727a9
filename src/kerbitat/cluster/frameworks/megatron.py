"""A layout as the flags of Megatron-LM."""

from collections.abc import Iterator

from kerbitat.cluster.job.layout import DEFAULT_ORDER, SHARD_OPTIMIZER, Layout
from kerbitat.cluster.job.stages import blocks_by_chunk
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.layers.training import Training
from kerbitat.cluster.results import Flags
from kerbitat.precision import BF16, FP8

_DP_OUTERMOST = "tp-cp-pp-dp"  # the one order beside the default that has a flag


def flags_of(job: Job, layout: Layout) -> Flags:
    arguments = [
        f"--tensor-model-parallel-size {layout.tp}",
        f"--pipeline-model-parallel-size {layout.pp}",
        *_stages(job, layout),
        *_other_degrees(job, layout),
        *_sharding_and_overlap(layout),
        *_recomputation(layout),
        f"--seq-length {job.training.sequence}",
        f"--micro-batch-size {layout.micro_batch}",
        f"--global-batch-size {job.training.global_batch}",
        *_precision_and_kernels(job.training, layout),
    ]
    notes = []
    if layout.order not in (DEFAULT_ORDER, _DP_OUTERMOST):
        order = layout.order.replace("dp", "ep-dp")
        notes.append(f'No flag gives this placement: pass order="{order}" to initialize_model_parallel.')
    return Flags(framework="Megatron-LM", version="", environment=[], arguments=arguments, notes=notes)


def _stages(job: Job, layout: Layout) -> Iterator[str]:
    counts = blocks_by_chunk(job, layout)
    if layout.interleave > 1 or len(set(counts)) > 1:
        stages = "|".join(f"t*{count}" for count in counts)
        yield f"--pipeline-model-parallel-layout 'E{stages}L'"


def _other_degrees(job: Job, layout: Layout) -> Iterator[str]:
    if layout.cp > 1:
        yield f"--context-parallel-size {layout.cp}"
        yield "--cp-comm-type p2p" if layout.cp_mode == "ring" else "--cp-comm-type a2a"
    if layout.ep > 1:
        yield f"--expert-model-parallel-size {layout.ep}"
    if job.model.experts:
        yield "--moe-token-dispatcher-type alltoall"
        yield "--moe-grouped-gemm"
    if layout.order == _DP_OUTERMOST:
        yield "--use-tp-pp-dp-mapping"


def _sharding_and_overlap(layout: Layout) -> Iterator[str]:
    if layout.sequence_parallel and layout.tp > 1:
        yield "--sequence-parallel"
        if layout.tp_overlap:
            yield "--tp-comm-overlap"
    if layout.zero >= SHARD_OPTIMIZER:
        yield "--use-distributed-optimizer"
    if layout.dp_overlap:
        yield "--overlap-grad-reduce"
        if layout.zero >= SHARD_OPTIMIZER:
            yield "--overlap-param-gather"


def _recomputation(layout: Layout) -> Iterator[str]:
    if layout.recompute == "attention":
        yield "--recompute-granularity selective"
    if layout.recompute == "full":
        yield "--recompute-granularity full"
        yield "--recompute-method uniform"
        yield "--recompute-num-layers 1"


def _precision_and_kernels(training: Training, layout: Layout) -> Iterator[str]:
    yield f"--{training.half.name}"
    if training.linear_precision is FP8:
        yield "--fp8-format hybrid"
        if layout.zero >= SHARD_OPTIMIZER:
            yield "--fp8-param-gather"
    if training.half is BF16 and not training.reduce_in_fp32:
        yield "--grad-reduce-in-bf16"
    if training.attention == "unfused":
        yield "--attention-backend unfused"
