"""A job's [layout] table, and the rules that estimates and searches share."""

from collections.abc import Mapping
from itertools import permutations
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from kerbitat.cluster.common import keys
from kerbitat.cluster.common.keys import Degree, Size, SizeOrZero
from kerbitat.cluster.job.tables import Job
from kerbitat.cluster.transformer.description import closest, divisors
from kerbitat.errors import InputError, LayoutError

AXES = ("tp", "cp", "dp", "pp")
ORDERS = tuple("-".join(order) for order in permutations(AXES))  # the first is Megatron-LM's
RECOMPUTE = ("none", "attention", "full")
CP_MODES = ("ring", "all-to-all")


class Layout(Struct, kw_only=True):
    dp: Degree = 0
    tp: Degree = 1
    pp: Degree = 1
    cp: Degree = 1
    micro_batch: Size = 1
    interleave: Degree = 1
    sequence_parallel: bool = False
    zero: Annotated[int, Meta(ge=0, le=3)] = 0
    recompute: Literal["none", "attention", "full"] = "none"
    tp_overlap: bool = False
    dp_overlap: bool = False
    cp_mode: Literal["ring", "all-to-all"] = "ring"
    ep: Degree = 1
    tp_rows: Degree = 1
    order: str = ORDERS[0]
    first_stage_layers: SizeOrZero | None = None
    last_stage_layers: SizeOrZero | None = None

    def as_table(self) -> dict[str, Any]:
        return {key: value for key, value in structs.asdict(self).items() if value is not None}


def checked(key: str, value: Any) -> Any:
    value = keys.checked(Layout, "layout", key, value)
    if key == "order" and value not in ORDERS:
        raise InputError(f'layout.order is {keys.shown(value)}. Name all four axes, innermost first: "{ORDERS[0]}".')
    return value


def given_keys(job: Job) -> dict[str, Any]:
    return keys.table(job.layout, "layout", Layout.__struct_fields__)


def overlaps_by_default(x: Any) -> Any:
    """DDP and FSDP always overlap their traffic. Megatron-LM does when asked, as recipes that overlap tp do.

    `x` is one layout, or the arrays of many.
    """
    return x.tp_overlap | ((x.zero >= 2) & (x.dp * x.cp > 1)) | (x.tp * x.pp == 1)


def read_layout(job: Job) -> Layout:
    if lists := [key for key, value in given_keys(job).items() if isinstance(value, list | tuple)]:
        raise InputError(f"layout.{lists[0]} is a list. Give one value, or let `kerbitat search` choose from it.")
    given: Mapping[str, Any] = {key: checked(key, value) for key, value in given_keys(job).items()}
    layout = Layout(**given)
    layout.dp = layout.dp or max(1, job.cluster.gpus // (layout.tp * layout.cp * layout.pp))
    if "dp_overlap" not in given:
        layout.dp_overlap = overlaps_by_default(layout)
    if found := problem(job, layout):
        raise LayoutError(found)
    return layout


def problem(job: Job, layout: Layout) -> str | None:
    """Why no framework could run this layout, and what would do instead."""
    for rule in (tensor_problem, context_problem, count_problem, expert_problem, pipeline_problem, batch_problem):
        if found := rule(job, layout):
            return found
    return sequence_problem(job, layout)


def count_problem(job: Job, x: Layout) -> str | None:
    gpus, others = job.cluster.gpus, x.tp * x.cp * x.pp
    if x.dp * others == gpus:
        return None
    if gpus % others == 0:
        fix = f"Try dp={gpus // others}."
    elif gpus % (x.tp * x.cp) == 0:
        fix = f"Try pp={closest(divisors(gpus // (x.tp * x.cp)), x.pp, 2)}, or gpus={x.dp * others}."
    else:
        fix = f"Try gpus={x.dp * others}, or degrees that divide {gpus}."
    return (
        f"dp={x.dp} × tp={x.tp} × cp={x.cp} × pp={x.pp} makes {x.dp * others} GPUs, but the cluster has {gpus}. {fix}"
    )


def tensor_problem(job: Job, x: Layout) -> str | None:
    m = job.model
    if x.tp % x.tp_rows:
        return f"tp_rows={x.tp_rows} does not divide tp={x.tp}. Try {closest(divisors(x.tp), x.tp_rows)}."
    sizes = {"heads": m.heads, "KV heads": m.kv_heads, "MLP units": m.expert_ffn if m.experts else m.ffn}
    sizes["shared MLP units"] = m.shared_ffn
    columns = x.tp // x.tp_rows
    if uneven := [f"{size} {name}" for name, size in sizes.items() if size % columns]:
        valid = [d * x.tp_rows for d in divisors(m.kv_heads) if not any(size % d for size in sizes.values())]
        grid = f", in {x.tp_rows} rows of {columns}," if x.tp_rows > 1 else ""
        return f"tp={x.tp}{grid} does not divide {uneven[0]}. Try {closest(valid, x.tp, 6)}."
    if x.tp_rows > 1 and m.experts:
        return "2D tensor parallelism is not modelled for a mixture of experts. Set tp_rows=1."
    if x.tp_rows > 1 and (m.hidden % x.tp_rows or m.hidden % columns):
        return f"A grid of {x.tp_rows} × {columns} does not divide hidden={m.hidden}. Try tp_rows=1."
    return None


def context_problem(job: Job, x: Layout) -> str | None:
    if x.cp == 1:
        return None
    sequence, kv_heads = job.training.sequence, job.model.kv_heads // (x.tp // x.tp_rows)
    pieces = 2 if job.model.causal and x.cp_mode == "ring" else 1  # an early and a late one, to balance the mask
    if sequence % (pieces * x.cp):
        valid = [d for d in divisors(sequence) if d == 1 or sequence % (pieces * d) == 0]
        return f"cp={x.cp} cannot cut a sequence of {sequence} into {pieces * x.cp} pieces. Try {closest(valid, x.cp)}."
    if x.cp_mode == "all-to-all" and kv_heads % x.cp:
        return (
            f"All-to-all cp={x.cp} does not divide the {kv_heads} KV heads that tp={x.tp} leaves each GPU. "
            f'Try cp={closest(divisors(kv_heads), x.cp)}, or cp_mode="ring".'
        )
    if x.cp_mode == "ring" and job.training.attention != "flash":
        return f'A ring of cp={x.cp} needs flash attention. Set training.attention="flash", or cp_mode="all-to-all".'
    return None


def expert_problem(job: Job, x: Layout) -> str | None:
    experts, replicas = job.model.experts, x.dp * x.cp
    if x.ep > 1 and not experts:
        return f"ep={x.ep} needs a model with experts. Set ep=1, or add model.experts."
    if experts % x.ep or replicas % x.ep:
        valid = closest([d for d in divisors(experts) if replicas % d == 0], x.ep)
        return f"ep={x.ep} must divide both the {experts} experts and dp × cp = {replicas}. Try {valid}."
    return None


def interleaves(layers: int, pp: int) -> list[int]:
    """Interleaved chunks are equal, but for the embedding and the loss, which may each stand in for a block."""
    return [1, *(v for v in range(2, (layers + 2) // pp + 1) if pp > 1 and -layers % (pp * v) <= 2)]


def pipeline_problem(job: Job, x: Layout) -> str | None:
    layers = job.model.layers
    if x.pp > layers:
        valid = closest([d for d in divisors(job.cluster.gpus) if d <= layers], x.pp)
        return f"pp={x.pp} is more than the {layers} layers. Try {valid}."
    if x.interleave > 1 and x.pp == 1:
        return f"interleave={x.interleave} needs a pipeline, and pp=1. Set interleave=1."
    if x.interleave > 1 and x.interleave not in (valid_chunks := interleaves(layers, x.pp)):
        return (
            f"pp={x.pp} × interleave={x.interleave} does not cut {layers} layers into equal chunks. "
            f"Try interleave={closest(valid_chunks, x.interleave)}."
        )
    ends = [count for count in (x.first_stage_layers, x.last_stage_layers) if count is not None]
    if ends and (x.pp == 1 or x.interleave > 1):
        return f"The layers of end stages need pp above 1 and interleave=1, not {x.pp} and {x.interleave}. Remove them."
    rest, sharing = layers - sum(ends), x.pp - len(ends)
    if ends and (rest < sharing or (rest % sharing if sharing else rest)):
        valid = closest(
            [layers - sharing * k for k in range(1, layers + 1) if sharing * k < layers] or [layers],
            max(1, sum(ends)),
            2,
        )
        return (
            f"The end stages take {sum(ends)} of {layers} layers, and {sharing} other stages cannot share the rest "
            f"equally. Give the ends {valid} in all."
        )
    return None


def batch_problem(job: Job, x: Layout) -> str | None:
    batch = job.training.global_batch
    if batch % x.dp:
        near = keys.either(n * x.dp for n in (batch // x.dp, batch // x.dp + 1) if n)
        return f"dp={x.dp} does not divide global_batch={batch}. Try global_batch={near}, or a smaller dp."
    own = batch // x.dp
    if own % x.micro_batch:
        return (
            f"micro_batch={x.micro_batch} does not divide the {own} samples that each of dp={x.dp} gets from "
            f"global_batch={batch}. Try {closest(divisors(own), x.micro_batch)}."
        )
    if x.micro_batch % x.tp_rows:
        return f"tp_rows={x.tp_rows} does not divide micro_batch={x.micro_batch}. Try micro_batch={x.tp_rows}."
    if x.interleave > 1 and own // x.micro_batch % x.pp:
        step = x.dp * x.micro_batch * x.pp
        return (
            f"An interleaved pipeline needs a multiple of pp={x.pp} micro-batches, not {own // x.micro_batch}. "
            f"Try interleave=1, or global_batch={-(-batch // step) * step}."
        )
    return None


def sequence_problem(job: Job, x: Layout) -> str | None:
    tokens = job.training.sequence // x.cp
    if x.sequence_parallel and x.tp_rows == 1 and tokens % x.tp:
        return f"Sequence parallelism cannot split {tokens} tokens over tp={x.tp}. Set sequence_parallel=false."
    return None
