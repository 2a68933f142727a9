"""A layout with ZeRO 2 or 3 as the flags of torchtitan."""

from collections.abc import Iterator

from kerbitat.cluster.job.layout import DEFAULT_ORDER, SHARD_WEIGHTS, Layout
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.layers.training import Training
from kerbitat.cluster.results import Flags
from kerbitat.precision import FP8, FP16


def flags_of(job: Job, layout: Layout) -> Flags:
    arguments = [*_degrees(layout), *_pipeline(job.model.layers, layout), *_training(job.training, layout)]
    return Flags(
        framework="torchtitan", version="", environment=[], arguments=arguments, notes=_notes(job.training, layout)
    )


def _overlaps_tp(layout: Layout) -> bool:
    return layout.tp > 1 and layout.sequence_parallel and layout.tp_overlap


def _degrees(layout: Layout) -> Iterator[str]:
    yield f"--parallelism.data_parallel_shard_degree {layout.dp}"
    reshard = "always" if layout.zero == SHARD_WEIGHTS else "never"
    yield f"--parallelism.fsdp_reshard_after_forward {reshard}"
    if layout.tp > 1:
        yield f"--parallelism.tensor_parallel_degree {layout.tp}"
    if _overlaps_tp(layout):
        yield "--parallelism.enable_async_tensor_parallel"
    if layout.cp > 1:
        yield f"--parallelism.context_parallel_degree {layout.cp}"
        yield "--parallelism.context_parallel_rotate_method alltoall"  # its name for passing keys round a ring
    if layout.ep > 1:
        yield f"--parallelism.expert_parallel_degree {layout.ep}"


def _pipeline(layers: int, layout: Layout) -> Iterator[str]:
    if layout.pp == 1:
        return
    yield f"--parallelism.pipeline_parallel_degree {layout.pp}"
    if layout.interleave > 1:
        yield "--parallelism.pipeline_parallel_schedule Interleaved1F1B"
    else:
        yield "--parallelism.pipeline_parallel_schedule 1F1B"
    yield f"--parallelism.pipeline_parallel_microbatch_size {layout.micro_batch}"


def _training(training: Training, layout: Layout) -> Iterator[str]:
    # A pipeline cuts its local batch into micro-batches. Without one, gradients add up over local batches.
    local_batch = training.global_batch // layout.dp if layout.pp > 1 else layout.micro_batch
    checkpointing = "full" if layout.recompute == "full" else "none"
    yield f"--training.seq_len {training.sequence}"
    yield f"--training.local_batch_size {local_batch}"
    yield f"--training.global_batch_size {training.global_batch}"
    yield f"--activation_checkpoint.mode {checkpointing}"
    if _overlaps_tp(layout) or training.kernels == "fused":
        yield "--compile.enable"


def _notes(training: Training, layout: Layout) -> list[str]:
    without_a_flag = {
        "all-to-all context parallelism": layout.cp > 1 and layout.cp_mode != "ring",
        "recomputing attention alone": layout.recompute == "attention",
        "tensor without sequence parallelism": layout.tp > 1 and not layout.sequence_parallel,
        f"the order {layout.order}": layout.order != DEFAULT_ORDER,
        "unfused attention": training.attention == "unfused",
        "fp16": training.linear_precision is FP16,
    }
    notes = [f"torchtitan has no flag for {feature}." for feature, asked in without_a_flag.items() if asked]
    if training.linear_precision is FP8:
        notes.append("For FP8, add torchtitan's float8 converter to the model.")
    return notes
