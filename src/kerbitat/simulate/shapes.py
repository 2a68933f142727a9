"""What a recording's shapes say of its batch and its weights. Nothing in a trace marks either."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from kerbitat.ops import arguments_of, spec_of
from kerbitat.ops.spec import BatchAxis, ShowsBatch
from kerbitat.record import Call, Profile, Tensor
from kerbitat.record.events import Phase

Shape = tuple[int, ...]

_SURE = (ShowsBatch.CONVOLUTION, ShowsBatch.PATCHES, ShowsBatch.ATTENTION)
_LIKELY = (ShowsBatch.TOKENS, ShowsBatch.ROWS)
_COMMON_ENOUGH = 0.25  # chosen: of the votes for the commonest size


def tensors_of(call: Call) -> Iterator[Tensor]:
    """Its inputs, then its outputs."""
    for held in (*call.tensors, call.outputs):
        yield from held


def inputs_of(call: Call) -> list[Tensor]:
    """In the order of `Op.reads`."""
    return [tensor for held in call.tensors for tensor in held]


def with_tensors(call: Call, tensors: Iterable[Tensor]) -> Call:
    """They stand for its own, in the order of `tensors_of`."""
    remaining = iter(tensors)
    inputs = tuple(tuple(islice(remaining, len(held))) for held in call.tensors)
    return Call(call.name, inputs, call.values, tuple(remaining))


def recorded_batch(profile: Profile) -> int | None:
    """The profile's own figure, or else the commonest leading axis among the inputs of its layers."""
    if profile.batch:
        return profile.batch
    for op in map(arguments_of, profile.calls):
        if op.spec.batch_axis is BatchAxis.SEQUENCES:
            state = op.optional_tensor("state")
            if state and len(state.shape) == 3:
                _, batch, _ = state.shape
                return batch or None
    # A model may convolve patches and attend over images, or attend in windows and convolve images.
    sure = [size for kind in _SURE if (size := _commonest_batch(profile, kind))]
    if sure:
        return min(sure)
    likely = (_commonest_batch(profile, kind) for kind in _LIKELY)
    return next(filter(None, likely), None)


def _commonest_batch(profile: Profile, kind: ShowsBatch) -> int | None:
    votes: Counter[int] = Counter()
    for op in map(arguments_of, profile.calls):
        tensor = op.optional_tensor("input") if op.spec.shows_batch is kind else None
        if tensor and len(tensor.shape) > 1 and tensor.shape[0] > 0:
            votes[tensor.shape[0]] += 1
    # Windows and heads are folded into the batch in places, never the other way round.
    common = [size for size, count in votes.items() if count >= _COMMON_ENOUGH * max(votes.values())]
    return min(common, default=None)


def weights_in(call: Call, phase: Phase) -> list[Tensor]:
    """The layer's weights among its arguments. In backward, a bare matmul's second operand may be anything."""
    op = arguments_of(call)
    if op.spec.batch_axis is BatchAxis.MATMUL and phase != "forward" and not op.has("bias"):
        return []
    found = map(op.optional_tensor, op.spec.weights.split())
    return [weight for weight in found if weight and weight.shape]


def weight_shapes(profile: Profile) -> frozenset[Shape]:
    """Those of the weights, of their transposes, and of the biases that go with them."""
    phases = {op.call: op.phase for op in reversed(profile.ops)}
    shapes: set[Shape] = set()
    for index, call in enumerate(profile.calls):
        phase = phases.get(index, "backward")
        if phase == "optimizer" or spec_of(call.name).batch_axis is BatchAxis.NONE:
            shapes.update(tensor.shape for tensor in tensors_of(call))
            continue
        for weight in weights_in(call, phase):
            shapes.update([weight.shape, weight.shape[:1], weight.shape[-1:]])
    transposes = {shape[::-1] for shape in shapes if len(shape) == 2}
    return frozenset(shapes | transposes)
