"""The steps that lowerings are made of."""

from collections.abc import Callable

from kerbitat.ops.layouts import has_memory_format, in_memory_format
from kerbitat.ops.parts import Target
from kerbitat.ops.spec import Arguments
from kerbitat.record import Call, Tensor, make_call


def copy(source: Tensor, destination: Tensor | None = None) -> Call:
    return make_call("aten::copy_", destination or Tensor(source.shape, source.dtype), source, False)


def zero(destination: Tensor) -> Call:
    return make_call("aten::fill_", destination, 0)


def nothing(op: Arguments) -> list[Call]:
    return []


def into_zeros(op: Arguments) -> list[Call]:
    """For an op that writes only some of its result."""
    return [*map(zero, op.call.outputs[:1]), op.call]


def on_a_copy(op: Arguments) -> list[Call]:
    """For an op that always works in place, if need be on a copy of its input."""
    return [op.call] if op.is_in_place else [copy(op.tensor("input")), op.call]


def repacked(op: Arguments, names: str, can_take: Callable[[Tensor], bool], channels_last: bool = False) -> list[Call]:
    """Copies of the named arguments whose layout the kernel cannot take, and then the call on those copies."""
    copies = []
    for name in names.split():
        given = op.optional_tensor(name)
        if given and given.numel and not can_take(given):
            packed = in_memory_format(given, channels_last)
            copies.append(copy(given, packed))
            op = op.with_tensor(name, packed)
    return [*copies, op.call]


def in_format(op: Arguments, names: str, channels_last: bool) -> list[Call]:
    return repacked(op, names, lambda tensor: has_memory_format(tensor, channels_last), channels_last)


def copied_bytes(op: Arguments, target: Target) -> int:
    """The workspace of an op whose lowering only repacks its inputs."""
    assert op.spec.lowering is not None
    *copies, _ = op.spec.lowering(op)
    return sum(step.tensors[0][0].nbytes for step in copies)
