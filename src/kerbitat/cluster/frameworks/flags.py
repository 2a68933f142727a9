"""The command-line flags that ask Megatron-LM, or torchtitan for FSDP, for a layout.

They cover the layout, the batch and the precision. The model's shape and the data stay in the user's own recipe.
"""

from collections.abc import Mapping

from kerbitat.cluster.job.layout import ORDERS, Layout
from kerbitat.cluster.job.stages import layers_by_stage, stage_layers
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.results import Flags


def flags_of(job: Job, x: Layout) -> Flags:
    flags = _torchtitan(job, x) if x.zero >= 2 and x.dp * x.cp > 1 else _megatron(job, x)
    if x.tp_rows > 1:
        flags.notes.append(f"{flags.framework} has no 2D tensor parallelism: these flags ask for 1D.")
    if job.training.recomputed or job.training.unstored or job.model.block:
        flags.notes.append("The job's own layers and marks have no flags.")
    return flags


def _written(values: Mapping[str, object]) -> list[str]:
    """True makes a bare flag, and False leaves it out."""
    return [
        f"--{name}" if value is True else f"--{name} {value}" for name, value in values.items() if value is not False
    ]


def _megatron(job: Job, x: Layout) -> Flags:
    training, layers, notes = job.training, job.model.layers, []
    first, middle, last = stage_layers(layers, x)
    counts = layers_by_stage(layers, x)
    ragged = len(set(counts[1:-1])) > 1
    uneven = x.interleave == 1 and len(set(counts)) > 1 and not ragged
    split = x.sequence_parallel and x.tp > 1
    if x.order not in (ORDERS[0], "tp-cp-pp-dp"):
        notes.append(
            f'No flag gives this placement: pass order="{x.order.replace("dp", "ep-dp")}" to initialize_model_parallel.'
        )
    values = {
        "tensor-model-parallel-size": x.tp,
        "pipeline-model-parallel-size": x.pp,
        "num-layers-per-virtual-pipeline-stage": x.interleave > 1 and middle // x.interleave,
        "account-for-embedding-in-pipeline-split": x.interleave > 1 and first < middle,
        "account-for-loss-in-pipeline-split": x.interleave > 1 and last < middle,
        "no-overlap-p2p-communication": x.interleave > 1 and not x.dp_overlap,
        "decoder-first-pipeline-num-layers": uneven and first,
        "decoder-last-pipeline-num-layers": uneven and last,
        "pipeline-model-parallel-layout": ragged and f"'E{'|'.join(f't*{count}' for count in counts)}L'",
        "context-parallel-size": x.cp > 1 and x.cp,
        "cp-comm-type": x.cp > 1 and ("p2p" if x.cp_mode == "ring" else "a2a"),
        "expert-model-parallel-size": x.ep > 1 and x.ep,
        "moe-token-dispatcher-type": job.model.experts > 0 and "alltoall",
        "moe-grouped-gemm": job.model.experts > 0,
        "use-tp-pp-dp-mapping": x.order == "tp-cp-pp-dp",
        "sequence-parallel": split,
        "tp-comm-overlap": split and x.tp_overlap,
        "use-distributed-optimizer": x.zero >= 1,
        "overlap-grad-reduce": x.dp_overlap,
        "overlap-param-gather": x.dp_overlap and x.zero >= 1,
        "recompute-granularity": {"none": False, "attention": "selective", "full": "full"}[x.recompute],
        "recompute-method": x.recompute == "full" and "uniform",
        "recompute-num-layers": x.recompute == "full" and 1,
        "seq-length": training.sequence,
        "micro-batch-size": x.micro_batch,
        "global-batch-size": training.global_batch,
        training.half: True,
        "fp8-format": training.precision == "fp8" and "hybrid",
        "fp8-param-gather": training.precision == "fp8" and x.zero >= 1,
        "grad-reduce-in-bf16": training.half == "bf16" and not training.reduce_in_fp32,
        "attention-backend": training.attention == "unfused" and "unfused",
    }
    return Flags(framework="Megatron-LM", arguments=_written(values), notes=notes)


def _torchtitan(job: Job, x: Layout) -> Flags:
    training, piped = job.training, x.pp > 1
    first, middle, last = stage_layers(job.model.layers, x)
    overlapped = x.tp > 1 and x.sequence_parallel and x.tp_overlap
    parallelism = {
        "data_parallel_shard_degree": x.dp,
        "fsdp_reshard_after_forward": "always" if x.zero == 3 else "never",
        "tensor_parallel_degree": x.tp > 1 and x.tp,
        "enable_async_tensor_parallel": overlapped,
        "context_parallel_degree": x.cp > 1 and x.cp,
        "context_parallel_rotate_method": x.cp > 1 and "alltoall",  # its name for passing keys round a ring
        "expert_parallel_degree": x.ep > 1 and x.ep,
        "pipeline_parallel_degree": piped and x.pp,
        "pipeline_parallel_schedule": piped and ("Interleaved1F1B" if x.interleave > 1 else "1F1B"),
        "pipeline_parallel_layers_per_stage": x.interleave > 1 and middle // x.interleave,
        "pipeline_parallel_first_stage_less_layers": piped and max(0, middle - first),
        "pipeline_parallel_last_stage_less_layers": piped and max(0, middle - last),
        "pipeline_parallel_microbatch_size": piped and x.micro_batch,
    }
    values = {f"parallelism.{name}": value for name, value in parallelism.items()} | {
        "training.seq_len": training.sequence,
        "training.local_batch_size": training.global_batch // x.dp if piped else x.micro_batch,
        "training.global_batch_size": training.global_batch,
        "activation_checkpoint.mode": "full" if x.recompute == "full" else "none",
        "compile.enable": overlapped or training.kernels == "fused",
    }
    lacking = {
        "all-to-all context parallelism": x.cp > 1 and x.cp_mode != "ring",
        "recomputing attention alone": x.recompute == "attention",
        "tensor without sequence parallelism": x.tp > 1 and not x.sequence_parallel,
        f"the order {x.order}": x.order != ORDERS[0],
        "unfused attention": training.attention == "unfused",
        "fp16": training.precision == "fp16",
    }
    notes = [f"torchtitan has no flag for {what}." for what, asked in lacking.items() if asked]
    if training.precision == "fp8":
        notes.append("For FP8, add torchtitan's float8 converter to the model.")
    return Flags(framework="torchtitan", arguments=_written(values), notes=notes)
