"""The foreach and fused ops of optimizers, which work on whole lists of tensors."""

from math import ceil
from typing import NamedTuple

from kerbitat.ops.builtin.pointwise import Arithmetic
from kerbitat.ops.builtin.steps import nothing
from kerbitat.ops.parts import Part, Target, features_of, streaming_part
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, BatchAxis, NoShapesError

CPU_OPTIMIZER = "kerbitat::cpu_optimizer"  # Its argument is the number of weights that a whole machine updates.

# From MultiTensorApply.cuh. The last is about the mean of its limits for one to five lists.
_CHUNK_ELEMENTS = 65536
_CHUNKS_PER_LAUNCH = 320
_TENSORS_PER_LAUNCH = 130


class _ListFunction(NamedTuple):
    arithmetic: Arithmetic
    lists_written: int
    reads_first_list: bool
    is_fused_optimizer: bool


def _over_lists(op: Arguments, target: Target) -> list[Part]:
    function: _ListFunction = op.spec.variant
    first = op.tensors("first_list")
    if not first:
        raise NoShapesError
    elements = sum(tensor.numel for tensor in first)
    if not elements:
        return []

    lists = [held for held in op.call.tensors if sum(tensor.numel for tensor in held) == elements]
    read_lists = lists if function.reads_first_list else lists[1:]
    read_bytes = sum(tensor.nbytes for held in read_lists for tensor in held)
    nbytes = read_bytes + function.lists_written * sum(tensor.nbytes for tensor in first)

    chunks = sum(ceil(tensor.numel / _CHUNK_ELEMENTS) for tensor in first)
    launches = max(ceil(chunks / _CHUNKS_PER_LAUNCH), ceil(len(first) * len(lists) / _TENSORS_PER_LAUNCH))
    features = features_of(
        ["lists", function.arithmetic, *(["fused"] if function.is_fused_optimizer else [])],
        {"elements": elements / launches, "itemsize": first[0].itemsize, "bytes_each": nbytes / elements},
        uniform=True,
        rank=1,
        inputs=len(lists),
        in_place=op.is_in_place,
    )
    part = streaming_part("pointwise", features, nbytes / launches, chunks / launches)
    return [part._replace(flops=elements / launches, repeats=launches)]


def _list_ops(
    names: str, arithmetic: Arithmetic, lists_written: int = 1, reads_first_list: bool = True, is_fused: bool = False
) -> None:
    define(
        names,
        arguments="first_list",
        variant=_ListFunction(arithmetic, lists_written, reads_first_list, is_fused),
        family="optimizer",
        parts=_over_lists,
        host="list",
        batch_axis=BatchAxis.NONE,
    )


def _foreach(functions: str) -> str:
    return " ".join(f"_foreach_{function}" for function in functions.split())


_list_ops(
    _foreach("abs add addcmul ceil clamp_max clamp_min floor frac lerp maximum minimum mul neg round sign sub trunc"),
    "plain",
)
_list_ops(_foreach("addcdiv clone div exp pow powsum reciprocal rsqrt sigmoid sqrt"), "dividing")
_list_ops(
    _foreach("acos asin atan cos cosh erf erfc expm1 lgamma log log10 log1p log2 sin sinh tan tanh"), "transcendental"
)
_list_ops(_foreach("norm max"), "dividing", lists_written=0)
_list_ops(_foreach("copy"), "dividing", reads_first_list=False)
_list_ops(_foreach("zero"), "writing", reads_first_list=False)
_list_ops("_amp_foreach_non_finite_check_and_unscale", "dividing")
# These write back all of their lists but the gradients.
_list_ops("_fused_adam _fused_adamw", "dividing", lists_written=3, is_fused=True)
_list_ops("_fused_sgd _fused_adagrad", "dividing", lists_written=2, is_fused=True)
define(CPU_OPTIMIZER, arguments="weights", lowering=nothing)
