"""The backward passes whose gradients several GPUs would exchange."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from kerbitat.errors import InputError
from kerbitat.record.events import Phase
from kerbitat.simulate.graph import Gradient, WorkGraph

_EVEN_PIECES = 64  # chosen: gradients of which only the sum is known are taken to come in so many
_LEAST_SHARE = 0.01  # chosen: of all gradients. With less, a pass has only added to gradients that were there.


class BackwardPass(NamedTuple):
    """Numbers are positions of nodes, in the gradients too."""

    forward: int  # where its forward pass starts
    first: int
    last: int
    gradients: list[Gradient]  # in the order in which they are ready

    @property
    def nbytes(self) -> float:
        return sum(gradient.nbytes for gradient in self.gradients)


def exchanged_passes(graph: WorkGraph) -> list[BackwardPass]:
    """The last backward pass before each optimizer step: those before it only accumulate, as under `no_sync`."""
    gradients = sorted(Gradient(graph.position_of[one.ready], one.nbytes) for one in graph.gradients)
    total_bytes = sum(gradient.nbytes for gradient in gradients)
    candidates = _last_passes([node.phase for node in graph.nodes])
    if not candidates:
        return []
    if not total_bytes:
        raise InputError(
            "The recording does not show the size of the gradients, which several GPUs would exchange. Record it with "
            "`kerbitat profile` or record_shapes=True, or use a dry run."
        )
    passes = [
        one._replace(gradients=[gradient for gradient in gradients if one.first <= gradient.ready <= one.last])
        for one in candidates
    ]
    passes = [one for one in passes if one.nbytes > _LEAST_SHARE * total_bytes]
    return passes or [_with_even_gradients(candidates[-1], total_bytes)]


def _last_passes(phases: list[Phase]) -> list[BackwardPass]:
    passes = []
    pending = None  # the latest, while no optimizer step has followed it
    forward = None
    first = 0
    for phase, run in groupby(phases):
        end = first + len(list(run))
        if phase == "forward" and forward is None:
            forward = first
        elif phase == "backward":
            pending = BackwardPass(first if forward is None else forward, first, end - 1, [])
            forward = None
        elif phase == "optimizer" and pending:
            passes.append(pending)
            pending, forward = None, None
        first = end
    return [*passes, pending] if pending else passes


def _with_even_gradients(one: BackwardPass, total_bytes: float) -> BackwardPass:
    positions = np.linspace(one.first, one.last, _EVEN_PIECES + 1)[1:].astype(int)
    return one._replace(gradients=[Gradient(position, total_bytes / _EVEN_PIECES) for position in positions.tolist()])
