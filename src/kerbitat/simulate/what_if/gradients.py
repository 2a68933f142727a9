"""How large a step's gradients are, and when in its backward pass each is ready."""

from typing import NamedTuple

import numpy as np

from kerbitat.cost.costs import Floats, Ints
from kerbitat.errors import InputError
from kerbitat.record import Profile
from kerbitat.simulate.priced import PricedStep

PHASES = ("forward", "backward", "optimizer")
BACKWARD, OPTIMIZER = 1, 2
_EVEN_PIECES = 64


class Pass(NamedTuple):
    """A backward pass whose gradients are exchanged. Numbers are those of items."""

    forward: int  # where its forward pass starts
    first: int
    last: int
    ready: Ints  # for each gradient, the item after which it is complete; ascending
    nbytes: Floats


def phases_of(priced: PricedStep) -> Ints:
    """Each item's index in PHASES. One that no op launched belongs with the item before."""
    ops = priced.profile.ops
    own = np.array([PHASES.index(ops[index].phase) if index >= 0 else 0 for index in priced.op.tolist()])
    return own[np.maximum.accumulate(np.where(priced.op >= 0, np.arange(len(own)), 0))]


def exchanged_passes(priced: PricedStep) -> list[Pass]:
    """The last backward pass before each optimizer step: those before it only accumulate, as under `no_sync`."""
    phase = phases_of(priced)
    edges = np.diff((phase == BACKWARD).astype(int), prepend=0, append=0)
    firsts, ends = np.flatnonzero(edges > 0).tolist(), np.flatnonzero(edges < 0).tolist()
    ops, nbytes = _gradients(priced.profile)
    # The op that stores a gradient launches nothing, so the gradient is ready with the last item before it.
    ready = np.searchsorted(np.maximum.accumulate(priced.op), ops, side="right") - 1
    inside = (ops >= priced.op[priced.op >= 0].min(initial=len(priced.profile.ops))) & (ops <= _last_op(priced))
    passes = []
    for first, end, following, previous in zip(firsts, ends, [*firsts[1:], len(phase)], [0, *ends], strict=False):
        if following < len(phase) and not (phase[end:following] == OPTIMIZER).any():
            continue
        forward = previous + int(np.argmax(phase[previous : first + 1] != OPTIMIZER))
        mine = inside & (ready >= first) & (ready < end)
        if mine.any() and (priced.profile.origin != "dry" or nbytes[mine].sum() > 0.5 * nbytes.sum() / len(firsts)):
            passes.append(Pass(forward, first, end - 1, ready[mine], nbytes[mine]))
        elif not passes and following == len(phase):
            total = nbytes.sum() if priced.profile.origin == "dry" else _optimized_bytes(priced)
            spread = np.linspace(first, end - 1, _EVEN_PIECES + 1)[1:].astype(int)
            passes.append(Pass(forward, first, end - 1, spread, np.full(_EVEN_PIECES, total / _EVEN_PIECES)))
    if firsts and not sum(one.nbytes.sum() for one in passes):
        raise InputError(
            "The recording does not show the size of the gradients, which several GPUs would exchange. Record it with "
            "`kerbitat profile` or record_shapes=True, or use a dry run."
        )
    return passes


def _last_op(priced: PricedStep) -> int:
    """The end of the step's last backward pass, which may lie some ops after its last launch."""
    ops, index = priced.profile.ops, int(priced.op.max())
    while index + 1 < len(ops) and ops[index + 1].phase == "backward":
        index += 1
    return index


def _gradients(profile: Profile) -> tuple[Ints, Floats]:
    """The op at which each gradient appears, and its size."""
    if profile.origin == "dry":
        found = sorted(
            (one.first_op, one.nbytes)
            for one in profile.allocations
            if one.category == "gradients" and (one.last_op < 0 or one.first_op >= 0)
        )
    else:
        stored = {
            i: call.tensor(0) for i, call in enumerate(profile.calls) if call.name == "torch::autograd::AccumulateGrad"
        }
        found = [(index, tensor.nbytes) for index, op in enumerate(profile.ops) if (tensor := stored.get(op.call))]
    return np.array([op for op, _ in found], np.int64), np.array([nbytes for _, nbytes in found], float)


def _optimized_bytes(priced: PricedStep) -> float:
    """A compiled backward pass may hide its gradients, but the optimizer still goes over each parameter."""
    profile = priced.profile
    totals: dict[str, float] = {}
    for index in set(priced.op[priced.op >= 0].tolist()):
        call = profile.calls[profile.ops[index].call]
        if profile.ops[index].phase == "optimizer" and call.tensors:
            totals[call.name] = totals.get(call.name, 0.0) + sum(tensor.nbytes for tensor in call.tensors[0])
    return float(np.median(list(totals.values()))) if totals else 0.0
