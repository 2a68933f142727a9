"""The arguments that an op would have at another batch size.

A trace holds shapes but not how data flows, so the batch's axis is read from each shape by itself: whatever is not
shaped like a weight, and has a leading axis that the batch divides, grows along it.
"""

from collections.abc import Set
from typing import NamedTuple

from kerbitat.ops import arguments_of
from kerbitat.ops.spec import Arguments, BatchAxis
from kerbitat.record import Call, Tensor, Value
from kerbitat.simulate.shapes import Shape
from kerbitat.simulate.what_if.batch.growth import Growth

Axes = dict[int, int | None]  # the batch's axis, by the position of an argument; None: it has none
_OUTPUTS = -1  # their position
_IMAGE_RANK = 4  # A tensor of fewer dimensions may have its sequence first.


class _MatmulAxes(NamedTuple):
    """The batch's axis in each matrix of [m, k] @ [k, n] = [m, n]."""

    input: int | None
    other: int | None
    output: int | None


_IN_M = _MatmulAxes(0, None, 0)
_IN_K = _MatmulAxes(1, 0, None)
_IN_N = _MatmulAxes(None, 1, 1)
_NOWHERE = _MatmulAxes(None, None, None)


class Rebatch:
    """Rewrites calls from one batch size to another."""

    def __init__(self, weight_shapes: Set[Shape], growth: Growth) -> None:
        self._weight_shapes = weight_shapes
        self._growth = growth
        self._old = growth.old

    def __call__(self, call: Call) -> Call:
        op = arguments_of(call)
        if op.spec.batch_axis is BatchAxis.NONE:
            return call
        known_axes = self._known_axes(op)

        def grown(position: int, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(self._grown(one, known_axes.get(position, self._axis_in(one.shape))) for one in tensors)

        tensors = tuple(grown(position, held) for position, held in enumerate(call.tensors))
        outputs = grown(_OUTPUTS, call.outputs)
        values = tuple(map(self._grown_sizes, call.values)) if op.spec.takes_sizes else call.values
        return Call(call.name, tensors, values, outputs)

    def _known_axes(self, op: Arguments) -> Axes:
        """Those that follow from what the op is."""
        if op.spec.batch_axis is BatchAxis.MATMUL:
            return self._matmul_axes(op)
        if op.spec.batch_axis is BatchAxis.IMAGES:
            weight = op.position("weight")
            return {**dict.fromkeys(range(weight), 0), weight: None}
        if op.spec.batch_axis is BatchAxis.SEQUENCES:
            shapes = {position: held[0].shape for position, held in enumerate(op.call.tensors) if held}
            return {position: int(shape[1] == self._old) for position, shape in shapes.items() if len(shape) == 3}
        return {}

    def _matmul_axes(self, op: Arguments) -> Axes:
        """One of m, k and n holds the batch: that which is no side of a weight."""
        left, right = op.optional_tensor("input"), op.optional_tensor("other")
        if left is None or right is None or len(left.shape) != 2 or len(right.shape) != 2:
            return {}
        m, k = left.shape
        _, n = right.shape
        candidates = [(_IN_M, m, (k, n)), (_IN_K, k, (m, n)), (_IN_N, n, (m, k))]
        possible = {axes: rest for axes, size, rest in candidates if size % self._old == 0}
        beside_a_weight = [axes for axes, rest in possible.items() if rest in self._weight_shapes]
        axes = [*beside_a_weight, *possible, _NOWHERE][0]
        return {op.position("input"): axes.input, op.position("other"): axes.other, _OUTPUTS: axes.output}

    def _axis_in(self, shape: Shape) -> int | None:
        if not shape or shape in self._weight_shapes:
            return None
        is_second = 1 < len(shape) < _IMAGE_RANK and shape[0] != self._old and shape[1] == self._old > 1
        if is_second:
            is_one_row = len(shape) == 2 and shape[0] <= 1
            return None if is_one_row else 1
        if shape[0] % self._old == 0:
            return 0
        inner_axes = range(1, len(shape) - 1)
        return next((axis for axis in inner_axes if shape[axis] == self._old), None)

    def _grown(self, tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None or axis >= len(tensor.shape) or tensor.shape[axis] % self._old:
            return tensor
        return self._growth.of_tensor(tensor, axis)

    def _grown_sizes(self, value: Value) -> Value:
        if not isinstance(value, tuple):
            return value
        shape = tuple(size for size in value if type(size) is int)
        if len(shape) != len(value):
            return value
        return self._grown(Tensor(shape), self._axis_in(shape)).shape
