"""An estimate of the kernels that torch.compile would make, from the way that data flows between a dry run's ops.

Inductor leaves matrix products, convolutions and attention to the libraries, and joins neighbouring ops over the same
elements into one kernel. That kernel reads what comes from outside it and writes what is used outside it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from kerbitat.cost import price_calls
from kerbitat.cost.costs import FALLBACK, Costs
from kerbitat.gpus import Gpu
from kerbitat.notices import UNCODED
from kerbitat.ops import arguments_of, lower, spec_of
from kerbitat.ops.builtin.normalisation import takes_statistics
from kerbitat.ops.builtin.pointwise import FUSED
from kerbitat.ops.layouts import stored_bytes
from kerbitat.ops.spec import Fusion
from kerbitat.record import Call, Op, Profile, Tensor, make_call

_ABSORBED = Call("aten::alias")
_LONGEST_ROW = 16384  # a kernel can reduce a row this long and go on with its result


@dataclass(eq=False)
class _Kernel:
    elements: int
    ops: list[int] = field(default_factory=list)
    reads: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    reduces: bool = False
    passes: int = 1
    open: bool = True  # nothing outside it has used its results yet


@dataclass(eq=False)
class _Value:
    tensor: Tensor
    maker: int
    optional: bool  # an op's further result, which is not made unless something reads it
    readers: list[int] = field(default_factory=list)


def _for_library(call: Call) -> Call:
    op = arguments_of(call)
    return op.spec.when_compiled(op) if op.spec.when_compiled else call


def _is_fusable(call: Call) -> bool:
    return bool(call.outputs) and spec_of(call.name).fusion is not Fusion.LIBRARY


class _Graph:
    def __init__(self, profile: Profile) -> None:
        self.ops, self.kernel_of = profile.ops, dict[int, _Kernel]()
        self.values: list[_Value] = []
        self._latest: dict[int, _Value] = {}

    def add(self, index: int, op: Op, call: Call, fusable: bool) -> None:
        inputs = list(zip(op.reads, (tensor for held in call.tensors for tensor in held), strict=False))
        values = [self._latest[storage] for storage, _ in inputs if storage in self._latest]
        makers = list(dict.fromkeys(self.kernel_of[v.maker] for v in values if v.maker in self.kernel_of))
        kernel = self._join(index, call, makers) if fusable else None
        for value in values:
            value.readers.append(index)
        for maker in makers:
            maker.open &= maker is kernel
        for storage, tensor in inputs if kernel else ():
            made = self._latest.get(storage)
            if kernel and storage >= 0 and (made is None or self.kernel_of.get(made.maker) is not kernel):
                kernel.reads[storage, stored_bytes(tensor)] = tensor
        for position, (storage, tensor) in enumerate(zip(op.writes, call.outputs, strict=False)):
            self._latest[storage] = _Value(tensor, index, optional=position > 0)
            self.values.append(self._latest[storage])

    def _join(self, index: int, call: Call, makers: list[_Kernel]) -> _Kernel:
        role, result, first = spec_of(call.name).fusion, call.outputs[0], call.tensor(0) or call.outputs[0]
        window = role is Fusion.WINDOW
        reduces = role in (Fusion.REDUCTION, Fusion.STATISTICS)
        elements = first.numel if reduces else result.numel

        def fits(maker: _Kernel) -> bool:
            alike = (
                maker.elements == elements
                or role is Fusion.CONCATENATION
                or (maker.reduces and elements < maker.elements)
            )
            return maker.open and alike and not window and self.ops[maker.ops[0]].phase == self.ops[index].phase

        kernel = _Kernel(elements)
        if joined := sorted(filter(fits, makers), key=lambda maker: -len(maker.ops)):
            kernel = joined[0]
            for other in joined[1:]:
                kernel.ops += other.ops
                kernel.reads |= other.reads
                kernel.reduces |= other.reduces
                self.kernel_of |= dict.fromkeys(other.ops, kernel)
        kernel.elements = max(kernel.elements, elements)
        kernel.ops.append(index)
        self.kernel_of[index] = kernel
        if role is Fusion.STATISTICS:  # statistics take a pass of their own
            kernel.passes += takes_statistics(arguments_of(call))
        elif reduces:
            kernel.reduces, along = True, call.value(1)
            last = along in ((-1,), (len(first.shape) - 1,)) and first.shape[-1] <= _LONGEST_ROW
            kernel.open = last or result.numel == first.numel
        return kernel

    def is_written(self, value: _Value) -> bool:
        """The backward pass works out again what only its own fused kernels need."""
        kernel, phase = self.kernel_of[value.maker], self.ops[value.maker].phase
        outside = [reader for reader in value.readers if self.kernel_of.get(reader) is not kernel]
        needed = any(reader not in self.kernel_of or self.ops[reader].phase == phase for reader in outside)
        return needed or (bool(outside) and value.tensor.itemsize == 1) or not (value.readers or value.optional)


def fuse(profile: Profile) -> list[Call]:
    """The call that stands for each op. A fused kernel is put down to the last of its ops."""
    calls = [profile.calls[op.call] for op in profile.ops]
    compiled = {calls[i] for i, op in enumerate(profile.ops) if op.compiled}
    graph, fusable = _Graph(profile), {call: _is_fusable(call) for call in compiled if lower(call)}
    for index, op in enumerate(profile.ops if compiled else ()):
        if op.compiled and calls[index] in fusable:
            graph.add(index, op, calls[index], fusable[calls[index]])
            calls[index] = _ABSORBED if fusable[calls[index]] else _for_library(calls[index])
    writes: dict[_Kernel, list[Tensor]] = {kernel: [] for kernel in graph.kernel_of.values()}
    for value in graph.values:
        if value.maker in graph.kernel_of and graph.is_written(value):
            writes[graph.kernel_of[value.maker]].append(value.tensor)
    for kernel, written in writes.items():
        reads = [*kernel.reads.values()] * kernel.passes
        calls[max(kernel.ops)] = make_call(FUSED, reads, written, kernel.elements, len(kernel.ops), kernel.reduces)
    return calls


def price_dry(profile: Profile, gpus: Sequence[Gpu]) -> Costs:
    """One item for each op of a dry run."""
    calls = fuse(profile)
    costs, shared = price_calls(calls, gpus, profile.settings), []
    guessed = np.flatnonzero(costs.basis == FALLBACK).tolist()
    lines = {calls[i].name: profile.ops[i].line for i in reversed(guessed)}
    for name, count in Counter(calls[i].name for i in guessed).items():
        place = f", at {lines[name]}" if lines[name] else ""
        shared.append(
            f"{name} ({count} call{'s' * (count > 1)}{place}) has no cost rule: it is priced as one pass over its "
            "inputs and outputs, which is too little if it does much arithmetic. kerbitat.register_cost can price it."
        )
    if any(call.name == FUSED for call in calls):
        shared.append("torch.compile's fusion is reflected in the time as an estimate: the compiler was not run.")
    for found in costs.notices:
        found.extend(UNCODED(text=text) for text in shared)
    return costs
