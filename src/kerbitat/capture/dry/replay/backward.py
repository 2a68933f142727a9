"""Finds each observed pass's share of a backward pass.

Autograd runs the newest node that is ready, so the nodes of one pass run one after the other. That share can be
replayed if gradients enter it only at the pass's results, and leave only for its inputs and for weights that nothing
else in the graph uses.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from kerbitat.capture.dry import private
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.replay.calls import gradient_state
from kerbitat.capture.dry.replay.observation import Backward, Observation, layout_of
from kerbitat.capture.dry.replay.spans import Mark, Span


@contextmanager
def follow_backward(run: Dispatcher, roots: Sequence[torch.Tensor], observations: list[Observation]) -> Iterator[None]:
    with private.no_function_modes():
        reached = _outputs_reached(roots, observations)
    states = {one: gradient_state([weight() for weight in one.weights]) for one in reached}
    mark = Mark(run)
    node_log: list[tuple[int, int]] = []
    run.tape.node_log = node_log
    try:
        yield
    finally:
        run.tape.node_log = None
    for observation, outputs in reached.items():
        own = next((index for index, node in node_log if node in observation.nodes), None)
        if own is None or observation.backward is not None:
            observation.is_spoiled = True
            continue
        older = (index for index, node in node_log if index > own and 0 <= node < observation.nodes.start)
        span = mark.part(own, next(older, len(run.tape.ops)))
        with private.no_function_modes():
            observation.backward = _described(run, observation, span, states[observation], frozenset(outputs))


def _outputs_reached(roots: Sequence[torch.Tensor], observations: list[Observation]) -> dict[Observation, set[int]]:
    """Walk the graph. An observation that is entered or left anywhere else is spoiled."""

    def owner_of(node: Any) -> Observation | None:
        number = private.node_number(node)
        return next((one for one in observations if number in one.nodes), None)

    reached: dict[Observation, set[int]] = defaultdict(set)
    users_of_weight: dict[int, set[Observation | None]] = defaultdict(set)
    pending: list[tuple[Any, ...]] = [(None, root.grad_fn, root.output_nr) for root in roots]
    visited = set()
    while pending:
        user, node, result = pending.pop()
        if node is None:
            continue
        if hasattr(node, "variable"):
            users_of_weight[id(node.variable)].add(user)
            continue
        owner, edge = owner_of(node), (private.node_number(node), result)
        if user is not None and user is not owner and edge not in user.input_edges:
            user.is_spoiled = True
        if owner is not None and owner is not user:
            owner.is_spoiled |= edge not in owner.output_edges
            reached[owner].add(owner.output_edges.get(edge, -1))
        if node not in visited:
            visited.add(node)
            pending += [(owner, *following) for following in node.next_functions]
            for weight in getattr(getattr(node, "playing", None), "weights", ()):
                users_of_weight[id(weight)].add(None)
    own_weights = {one: {id(weight()) for weight in one.weights} for one in reached}
    for weight, users in users_of_weight.items():
        for user in filter(None, users):
            user.is_spoiled |= len(users) > 1 or weight not in own_weights.get(user, ())
    return reached


def _described(
    run: Dispatcher, observation: Observation, span: Span, state: bytes, outputs: frozenset[int]
) -> Backward | None:
    survivors, unexplained = set(span.survivors), dict.fromkeys(span.survivors)
    new_gradients, input_gradients = {}, {}
    for position, reference in enumerate(observation.weights):
        weight = reference()
        if weight is not None and weight.grad is not None and not state[position]:
            block = run.ledger.find(weight.grad)
            if block is None or block not in survivors:
                observation.is_spoiled = True
                return None
            new_gradients[position] = layout_of(weight.grad, block)
            unexplained.pop(block, None)
    for position, nbytes in observation.input_bytes.items():
        if block := next((block for block in unexplained if block.nbytes == nbytes), None):
            input_gradients[position] = block
            del unexplained[block]
    observation.is_spoiled |= bool(unexplained) or len(input_gradients) < len(observation.input_bytes)
    return Backward((state, outputs), span, new_gradients, input_gradients)
