"""The small neural networks that correct a part's counts. They see only the part, and never a GPU."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kerbitat.cost.model.smooth import Array, Parameters, sigmoid, soft_clip
from kerbitat.ops import LIBRARY_FAMILIES, Part

# One for each library's family, and: cuDNN's changes of layout, pointwise kernels, kernels along rows, and kernels
# that are known only by their name.
NETWORKS = (*LIBRARY_FAMILIES, "layout", "pointwise", "rows", "kernel")
SUMMARY_SIZE = 8  # further outputs, with which a network describes a part to the architectures' shifts
_LARGEST_OUTPUT = 6.0  # chosen


class Corrections(NamedTuple):
    """A network's first outputs. Zero leaves the first guess as it is. `roofline.demand_of` says what each does."""

    math: Array
    sm: Array
    dram: Array
    latency: Array
    waves: Array
    blocks: Array
    cold: Array
    reread: Array
    working_set: Array
    launches: Array


CORRECTIONS = len(Corrections._fields)
SHIFTED = 4  # An architecture shifts this many of the first corrections.


def feature_matrix(parts: Sequence[Part], column_of: Mapping[str, int]) -> Array:
    """[parts, features]. A feature that the network was not fitted on is dropped."""
    spare_column = len(column_of)
    rows = np.repeat(np.arange(len(parts)), [len(part.features) for part in parts])
    columns = [column_of.get(name, spare_column) for part in parts for name, _ in part.features]
    matrix = np.zeros((len(parts), spare_column + 1), dtype=np.float32)
    matrix[rows, columns] = [value for part in parts for _, value in part.features]
    return matrix[:, :spare_column]


def run_network(parameters: Parameters, network: str, features: Array, xp: Any) -> Array:
    """[parts, CORRECTIONS + SUMMARY_SIZE], from a perceptron with two hidden layers."""

    def own(name: str) -> Array:
        return parameters[f"{network}.{name}"]

    # Past the sizes that it was fitted on, a correction stays as it was at their edge.
    within_range = xp.minimum(xp.maximum(features, own("low")), own("high"))
    hidden = (within_range - own("mean")) / own("scale")
    for layer in ("1", "2"):
        hidden = hidden @ own(f"w{layer}") + own(f"b{layer}")
        hidden = hidden * sigmoid(hidden, xp)
    return soft_clip(hidden @ own("w3") + own("b3"), _LARGEST_OUTPUT, xp)


def corrections_of(outputs: Array, shift_table: Array, xp: Any) -> Corrections:
    """Each part's corrections on one architecture.

    `shift_table` is [parts, 1 + SUMMARY_SIZE, SHIFTED]: that architecture's constant shifts for the part's network,
    and then its shifts for each number of the summary.
    """
    summary = xp.tanh(outputs[:, CORRECTIONS:])
    shifts = shift_table[:, 0] + (summary[:, :, None] * shift_table[:, 1:]).sum(1)
    shifted = [outputs[:, column] + shifts[:, column] for column in range(SHIFTED)]
    return Corrections(*shifted, *(outputs[:, column] for column in range(SHIFTED, CORRECTIONS)))
