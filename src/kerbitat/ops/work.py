"""Ops that users price themselves, by the total of their work."""

from collections.abc import Callable
from math import isfinite

from msgspec import Struct

from kerbitat.errors import InputError
from kerbitat.ops.builtin.matmul import matmul_part
from kerbitat.ops.builtin.pointwise import ADD, pointwise_part
from kerbitat.ops.parts import Part, Target
from kerbitat.ops.spec import FAMILIES
from kerbitat.precision import FP32, PRECISIONS
from kerbitat.record import Call, Tensor

_MATMUL_FLOPS_PER_BYTE = 8  # chosen: work with more than this runs like a matmul
_ALIGNED_SIDE = 8
_BYTES_PER_ADDED_ELEMENT = 8  # one float32 read and one written


class Work(Struct, frozen=True, kw_only=True):
    """What one call does. `nbytes` counts each input and output once; a multiply-add is two `flops`."""

    flops: float = 0.0
    nbytes: float = 0.0
    precision: str = "fp32"  # fp32 and fp64 run on the vector units, and the others on tensor cores
    family: str = "other"


USERS_COSTS: dict[str, Callable[[Call], Work]] = {}


def register_cost(name: str, cost: Callable[[Call], Work]) -> None:
    """Price the op called `name`, such as "mylib::fused_mlp", by the work that `cost` finds in its arguments."""
    if not isinstance(name, str) or not callable(cost):
        raise InputError('register_cost takes an op\'s name and a function: register_cost("mylib::op", cost).')
    USERS_COSTS[name] = cost


def _is_amount(size: float) -> bool:
    try:
        return isfinite(size) and size >= 0
    except TypeError:  # such as None, from an argument that was not recorded
        return False


def users_work(call: Call) -> Work | None:
    """Of a call whose op is in USERS_COSTS. None if it was recorded without its arguments."""
    if not call.tensors:
        return None
    work = USERS_COSTS[call.name](call)
    if not isinstance(work, Work) or not all(map(_is_amount, (work.flops, work.nbytes))):
        raise InputError(
            f"The cost registered for {call.name} returned {work!r}. Return kerbitat.Work(flops=, nbytes=)."
        )
    for field, known in (("precision", tuple(PRECISIONS)), ("family", FAMILIES)):
        if getattr(work, field) not in known:
            raise InputError(f"The cost registered for {call.name} has an unknown {field}. Use {', '.join(known)}.")
    return work


def part_of_work(work: Work, target: Target) -> Part:
    """Work known only by its totals runs like a square matmul, or like an addition if it has little arithmetic."""
    if work.flops > _MATMUL_FLOPS_PER_BYTE * work.nbytes:
        precision = PRECISIONS[work.precision]
        exact_side = (work.flops / 2) ** (1 / 3)
        side = _ALIGNED_SIDE * max(1, round(exact_side / _ALIGNED_SIDE))
        square = Tensor((side, side), precision.dtype)
        part = matmul_part(square, square, target.gpu.runs_as(precision), target)
    else:
        elements = max(1, int(work.nbytes / _BYTES_PER_ADDED_ELEMENT))
        part = pointwise_part(ADD, [Tensor((elements,), FP32.dtype)])
    return part._replace(flops=work.flops, nbytes=work.nbytes)
