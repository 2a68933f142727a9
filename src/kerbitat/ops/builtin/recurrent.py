"""cuDNN's recurrent layers. Projections of the hidden state are ignored."""

from kerbitat.ops.builtin.matmul import matmul_part
from kerbitat.ops.parts import MatmulSize, Part, Target, features_of, tiled_part
from kerbitat.ops.registry import define
from kerbitat.ops.spec import Arguments, Autocast, BatchAxis
from kerbitat.record import Tensor

_GATES_BY_MODE = {0: 1, 1: 1, 2: 4, 3: 3}  # cuDNN's modes: ReLU, tanh, LSTM, GRU
_PASSES_OVER_GATES = 4  # chosen: how often a time step reads or writes the values of its gates


def _recurrent(op: Arguments, target: Target) -> list[Part]:
    x = op.tensor("input")
    gates = _GATES_BY_MODE[op.integer("mode")]
    hidden = op.integer("hidden_size")
    layers = op.integer("layers")
    directions = 2 if op.value("bidirectional") else 1
    packed_sizes = op.value("batch_sizes")
    is_packed = isinstance(packed_sizes, tuple) and bool(packed_sizes)
    steps = len(op.integers("batch_sizes")) if is_packed else x.shape[1 if op.value("batch_first") else 0]
    tokens = x.numel // x.shape[-1]
    batch = tokens / steps
    gate_width = gates * hidden
    precision = target.cudnn_precision(x.dtype)

    def matmuls(m: int, k: int, n: int, count: int) -> Part:
        part = matmul_part(Tensor((m, k), x.dtype), Tensor((k, n), x.dtype), precision)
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


_OPTIONS = "mode hidden_size _ layers batch_first _ _ bidirectional batch_sizes"
_RNN = {
    "family": "rnn",
    "parts": _recurrent,
    "host": "rnn",
    "autocast": Autocast.FLOAT16,
    "batch_axis": BatchAxis.SEQUENCES,
}

define("_cudnn_rnn", arguments=f"input _ _ _ state _ {_OPTIONS}", **_RNN)
define("_cudnn_rnn_backward", arguments=f"input _ _ _ state _ _ _ _ _ {_OPTIONS}", is_backward=True, **_RNN)
