"""A layer as one GPU sees it: the unit that is priced, and that users can write themselves."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from msgspec import Struct

from kerbitat.cluster.layers.kernels import Kernel
from kerbitat.cost import Work

# The groups of GPUs that a layer's collectives can run in. Rows and columns are those of a 2D tensor-parallel grid.
GROUPS = ("tp", "tp_row", "tp_column", "tp_expert", "cp", "ep")


class Activations(NamedTuple):
    """The shape of a matrix of activations on one GPU."""

    rows: int
    width: int

    @property
    def elements(self) -> int:
        return self.rows * self.width


class Shard(NamedTuple):
    """What one GPU gets of a micro-batch and of each layer."""

    sequence: int  # whole, before context parallelism cuts it
    micro_batch: int = 1
    tp: int = 1
    tp_rows: int = 1  # above 1, the `tp` GPUs form a grid, whose rows share out the samples
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False
    ring: bool = True  # context parallelism is by ring, not all-to-all
    eager: bool = False  # plain PyTorch, with no fused kernels
    keeps_fp8: bool = False  # Linear layers store their inputs in FP8, as Transformer Engine's do and torchao's do not.
    expert_tp: int = 1
    dispatcher: str = "all-to-all"

    # Each of these three has fewer fields set, so that more shards have the layers in common that are built from it.
    @property
    def without_experts(self) -> "Shard":
        return self._replace(ep=1, expert_tp=1, dispatcher=Shard._field_defaults["dispatcher"])

    @property
    def without_attention(self) -> "Shard":
        return self._replace(ring=True)

    @property
    def for_experts(self) -> "Shard":
        """They see only how many tokens this GPU has."""
        rows = self.between(hidden=1).rows
        if self.sequence_parallel or self.tp == 1:
            return self._replace(sequence=rows, micro_batch=1, cp=1, ring=True, tp=1, sequence_parallel=False)
        return self._replace(sequence=rows, micro_batch=1, cp=1, ring=True)

    @property
    def samples(self) -> int:
        return self.micro_batch // self.tp_rows

    @property
    def tokens(self) -> int:
        """The rows of this GPU's matmuls."""
        return self.samples * self.sequence // self.cp

    @property
    def tp_columns(self) -> int:
        """The GPUs that share a layer's heads or units."""
        return self.tp // self.tp_rows

    @property
    def feature_group(self) -> str:
        """The group of those GPUs."""
        return "tp_row" if self.tp_rows > 1 else "tp"

    def between(self, hidden: int) -> Activations:
        """This GPU's activations between two tensor-parallel regions, where the norms and residuals work."""
        if self.tp_rows > 1:
            return Activations(self.tokens, hidden // self.tp_columns)
        if self.sequence_parallel:
            return Activations(self.tokens // self.tp, hidden)
        return Activations(self.tokens, hidden)


class Exchange(Struct, frozen=True, gc=False):
    """A collective inside a layer. `nbytes` is the whole buffer: an all-gather's output, a reduce-scatter's input."""

    collective: str
    group: str  # one of GROUPS
    nbytes: float
    backward: bool = False
    count: float = 1
    overlapped: bool = False  # it runs beside the layer's kernels; `tp_overlap` makes all tensor-parallel ones do so
    copies: int = 1  # of each row in an all-to-all's buffer, of which just one is sent to any GPU or domain


class Layer(Struct, frozen=True, kw_only=True, cache_hash=True):
    """Quantities are for one micro-batch on one GPU."""

    name: str
    forward: Work | Sequence[Work | Kernel]  # each is one kernel
    backward: Work | Sequence[Work | Kernel]
    parameters: int = 0
    stored_bytes: float = 0  # what the forward pass makes that the backward pass needs
    scratch_bytes: float | None = None  # what the backward pass needs besides; None: as much again, for a gradient
    exchanges: Sequence[Exchange] = ()
    expert: bool = False  # its parameters differ between the GPUs of an expert-parallel group
    recomputed: bool = False  # it stores nothing, and its forward pass runs again before the backward pass
    stores: bool = True  # False: it stores nothing, at no cost, as when the backward pass can invert it


def forward_kernels(layer: Layer) -> Sequence[Kernel]:
    """For a layer that has been checked, so that all of a user's Work has become kernels."""
    return cast(Sequence[Kernel], layer.forward)


def backward_kernels(layer: Layer) -> Sequence[Kernel]:
    return cast(Sequence[Kernel], layer.backward)
