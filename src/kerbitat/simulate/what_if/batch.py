"""The arguments that a step's ops would have at another batch size.

A recording holds shapes but not which axis is the batch, so that is read from them: whatever is not shaped like a
weight, and has a leading axis that the batch divides, grows along it.
"""

from collections import Counter
from collections.abc import Iterable

from msgspec import structs

from kerbitat.record import Call, Profile, Tensor, Value

Shape = tuple[int, ...]

# The argument that holds a layer's weight, by the op's name. That before it, or else the first, is its input.
_WEIGHT_AT = {
    "conv1d": 1, "conv2d": 1, "conv3d": 1, "convolution": 1, "_convolution": 1, "cudnn_convolution": 1,
    "conv_transpose2d": 1, "convolution_backward": 2, "linear": 1, "embedding": 0, "addmm": 2,
}  # fmt: skip
_MATRICES_AT = {"mm": 0, "addmm": 1, "_addmm_activation": 1, "_scaled_mm": 0}
# Parts of the names of ops whose input leads with the batch, or a multiple of it; and of those where it mostly does.
_SURE = (("conv",), ("im2col",), ("attention",))
_LIKELY = (("layer_norm", "rms_norm", "embedding", "softmax"), ("linear", "addmm", "mm"))
_RECURRENT = ("_cudnn_rnn", "_cudnn_rnn_backward")


def _short(call: Call) -> str:
    return call.name.removeprefix("aten::")


def _tensors(call: Call) -> Iterable[Tensor]:
    return (tensor for held in (*call.tensors, call.outputs) for tensor in held)


def recorded_batch(profile: Profile) -> int | None:
    """The profile's own figure, or else the commonest leading axis among the inputs of its layers."""
    if profile.batch:
        return profile.batch
    states = (call.tensor(4) for call in profile.calls if _short(call) == "_cudnn_rnn")
    if (state := next(states, None)) and len(state.shape) == 3:
        return state.shape[1] or None
    # A model may convolve patches and attend over images, or attend in windows and convolve images.
    sure, likely = (filter(None, (_commonest_batch(profile, ops) for ops in kinds)) for kinds in (_SURE, _LIKELY))
    return min(sure, default=None) or next(likely, None)


def _commonest_batch(profile: Profile, layers: tuple[str, ...]) -> int | None:
    votes: Counter[int] = Counter()
    for call in profile.calls:
        name = _short(call)
        if "backward" not in name and any(part in name for part in layers):
            x = call.tensor(1 if name in ("embedding", "addmm") else 0)
            if x is not None and len(x.shape) > 1 and x.shape[0] > 0:
                votes[x.shape[0]] += 1
    # Windows and heads are folded into the batch in places, never the other way round.
    return min((size for size, count in votes.items() if 4 * count >= max(votes.values())), default=None)


def weight_shapes(profile: Profile) -> set[Shape]:
    phases = {op.call: op.phase for op in reversed(profile.ops)}
    shapes: set[Shape] = set()
    for index, call in enumerate(profile.calls):
        name = _short(call)
        if (
            name.endswith("AccumulateGrad")
            or phases.get(index) == "optimizer"
            or name.startswith(("_foreach_", "_fused_"))
        ):
            shapes.update(tensor.shape for tensor in _tensors(call))
        elif (at := _WEIGHT_AT.get(name, 1 if name == "mm" and phases.get(index) == "forward" else None)) is not None:
            if (weight := call.tensor(at)) and weight.shape:
                shapes.update([weight.shape, weight.shape[:1], weight.shape[-1:]])
        elif "_norm" in name:
            shapes.update(
                tensor.shape for tensor in _tensors(call) if len(tensor.shape) == 1 and "backward" not in name
            )
    return shapes | {shape[::-1] for shape in shapes if len(shape) == 2}


class Rebatch:
    """Rewrites calls from one batch size to another."""

    def __init__(self, weights: set[Shape], old: int, new: int) -> None:
        self._weights, self._old, self._new = weights, old, new

    def __call__(self, call: Call) -> Call:
        name = _short(call)
        if name.startswith(("_foreach_", "_fused_", "_amp_")) or name.endswith("AccumulateGrad"):
            return call
        axes = self._matrix_axes(call, _MATRICES_AT[name]) if name in _MATRICES_AT else {}
        if name in _RECURRENT:
            sequences = {i: held[0].shape for i, held in enumerate(call.tensors) if held and len(held[0].shape) == 3}
            axes = {i: int(shape[1] == self._old) for i, shape in sequences.items()}
        elif name in _WEIGHT_AT and "conv" in name:
            axes = {**dict.fromkeys(range(_WEIGHT_AT[name]), 0), _WEIGHT_AT[name]: None}

        def grown(position: int, tensor: Tensor) -> Tensor:
            return self._grown(tensor, axes[position] if position in axes else self._axis(tensor.shape))

        return Call(
            call.name,
            tuple(tuple(grown(i, tensor) for tensor in held) for i, held in enumerate(call.tensors)),
            tuple(self._sizes(value) for value in call.values) if self._takes_sizes(call) else call.values,
            tuple(grown(-1, tensor) for tensor in call.outputs),
        )

    def _axis(self, shape: Shape) -> int | None:
        if not shape or shape in self._weights:
            return None
        if shape[0] != self._old and len(shape) > 1 and shape[1] == self._old > 1 and len(shape) < 4:
            return 1 if shape[0] > 1 or len(shape) > 2 else None  # sequence first
        if shape[0] % self._old == 0:
            return 0
        return next((axis for axis in range(1, len(shape) - 1) if shape[axis] == self._old), None)

    def _matrix_axes(self, call: Call, at: int) -> dict[int, int | None]:
        """One of M, K and N holds the batch: that which is no side of a weight. Position -1 is the output."""
        a, b = call.tensor(at), call.tensor(at + 1)
        if a is None or b is None or len(a.shape) != 2 or len(b.shape) != 2:
            return {}
        (m, k), n = a.shape, b.shape[1]
        choices: list[tuple[int, Shape, tuple[int | None, ...]]] = [
            (m, (k, n), (0, None, 0)), (k, (m, n), (1, 0, None)), (n, (m, k), (None, 1, 1)),
        ]  # fmt: skip
        possible = [(rest not in self._weights, axes) for size, rest, axes in choices if size % self._old == 0]
        axes = min(possible, key=lambda choice: choice[0])[1] if possible else (None, None, None)
        return dict(zip((at, at + 1, -1), axes, strict=True))

    def _grown(self, tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None or axis >= len(tensor.shape) or tensor.shape[axis] % self._old:
            return tensor
        size, strides = tensor.shape[axis], tensor.strides
        shape = (*tensor.shape[:axis], size // self._old * self._new, *tensor.shape[axis + 1 :])
        if strides and len(strides) == len(shape):
            span = strides[axis] * size
            outer = [i != axis and 0 < span <= stride and (size > 1 or i < axis) for i, stride in enumerate(strides)]
            strides = tuple(s * self._new // self._old if grows else s for s, grows in zip(strides, outer, strict=True))
        return structs.replace(tensor, shape=shape, strides=strides)

    @staticmethod
    def _takes_sizes(call: Call) -> bool:
        name = _short(call)
        return name.endswith(("zeros", "ones", "full", "rand", "randn", "select_backward", "slice_backward"))

    def _sizes(self, value: Value) -> Value:
        if not isinstance(value, tuple) or not all(type(size) is int for size in value):
            return value
        shape = tuple(size for size in value if isinstance(size, int))
        return self._grown(Tensor(shape), self._axis(shape)).shape
