"""cuDNN's recurrent layers. Projections of the hidden state are ignored."""

from kerbitat.ops.builtin.matmul import matmul_part
from kerbitat.ops.builtin.steps import copied_bytes, copy
from kerbitat.ops.layouts import is_contiguous, strides
from kerbitat.ops.parts import MatmulSize, Part, Target, features_of, tiled_part
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, Autocast, BatchAxis
from kerbitat.record import Call, Tensor

RNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}  # cuDNN's numbers
_GRU = RNN_MODES["gru"]
_GATES_BY_MODE = dict.fromkeys(RNN_MODES.values(), 1) | {RNN_MODES["lstm"]: 4, _GRU: 3}
_PASSES_OVER_GATES = 4  # chosen: how often a time step reads or writes the values of its gates


def _is_packed(op: Arguments) -> bool:
    sizes = op.value("batch_sizes")
    return isinstance(sizes, tuple) and bool(sizes)


def _chains(op: Arguments) -> int:
    """What runs at once: all layers as a pipeline, or else the two directions of one layer."""
    return 2 if op.value("bidirectional") else op.integer("layers", default=1)


def _recurrent(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    gates = _GATES_BY_MODE[op.integer("mode")]
    hidden = op.integer("hidden_size")
    layers = op.integer("layers")
    directions = 2 if op.value("bidirectional") else 1
    steps = len(op.integers("batch_sizes")) if _is_packed(op) else x.shape[1 if op.value("batch_first") else 0]
    tokens = x.numel // x.shape[-1]
    batch = tokens / steps
    gate_width = gates * hidden
    precision = target.cudnn_precision(x.dtype)

    def matmuls(m: int, k: int, n: int, count: int) -> Part:
        part = matmul_part(Tensor((m, k), x.dtype), Tensor((k, n), x.dtype), precision, target)
        return part._replace(repeats=count * directions)

    # Matmuls with a layer's input, and all weight gradients, are done for the whole sequence at once.
    parts = [matmuls(gate_width, tokens, hidden, layers)] if op.spec.is_backward else []
    for input_width, count in ((x.shape[-1], 1), (hidden * directions, layers - 1)):
        if count and op.spec.is_backward:
            parts.append(matmuls(tokens, gate_width, input_width, count))
            parts.append(matmuls(gate_width, tokens, input_width, count))
        elif count:
            parts.append(matmuls(tokens, input_width, gate_width, count))

    # The hidden state's matmul has to wait for the time step before it.
    features = features_of(
        [f"{gates} gates", precision.feature],
        {"batch": batch, "hidden": hidden, "chains": layers * directions},
        backward=op.spec.is_backward,
    )
    nbytes = gate_width * (hidden + _PASSES_OVER_GATES * batch) * x.itemsize
    step = tiled_part("rnn", features, MatmulSize(1, batch, gate_width, hidden), nbytes, precision, x.itemsize)
    return [*parts, step._replace(launches=2, repeats=steps * layers * directions)]


def _lower(op: Arguments) -> list[Call]:
    """cuDNN takes sequences that are dense, with time as their outermost axis."""
    sequences = [*op.tensors("input"), *(op.tensors("gradient") if op.spec.is_backward else ())]
    if op.value("batch_first") and not _is_packed(op):
        sequences = list(map(_with_time_first, sequences))
    return [*(copy(sequence) for sequence in sequences if not is_contiguous(sequence)), op.call]


def _with_time_first(sequence: Tensor) -> Tensor:
    batch, steps, width = sequence.shape
    batch_stride, step_stride, width_stride = strides(sequence)
    return Tensor((steps, batch, width), sequence.dtype, (step_stride, batch_stride, width_stride))


def _workspace(op: Arguments, target: Target) -> int:
    """The gates at every time step of each chain that runs at once, and what passes between layers.

    This is within 5% of what cuDNN 9.19 asks for to train an LSTM of 4 layers and a bidirectional GRU of 3. Other
    forms were not measured.
    """
    x = op.tensor("input")
    mode = op.integer("mode")
    layers = op.integer("layers")
    gates = _GATES_BY_MODE[mode] * (2 if mode == _GRU else 1)  # A GRU keeps the input's share apart from the state's.
    handed_on = 2 * (layers > 1) if op.value("bidirectional") else layers - 1
    values_per_unit = _chains(op) * gates + handed_on
    tokens = x.numel // x.shape[-1]
    return tokens * op.integer("hidden_size") * values_per_unit * x.itemsize + copied_bytes(op, target)


_OPTIONS = "mode hidden_size _ layers batch_first _ _ bidirectional batch_sizes"
_RNN = {
    "family": "rnn",
    "parts": _recurrent,
    "lowering": _lower,
    "streams": _chains,
    "workspace": _workspace,
    "autocast": Autocast.FLOAT16,
    "batch_axis": BatchAxis.SEQUENCES,
}

define("_cudnn_rnn", arguments=f"input _ _ _ state _ {_OPTIONS}", **_RNN)
define("_cudnn_rnn_backward", arguments=f"input _ _ _ state _ _ gradient _ _ {_OPTIONS}", is_backward=True, **_RNN)
