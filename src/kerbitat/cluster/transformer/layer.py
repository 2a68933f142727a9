"""A layer as one GPU sees it: the unit that is priced, and that users can write themselves."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from kerbitat.cluster.transformer.kernels import Kernel
from kerbitat.cost import Work

GROUPS = ("tp", "tp_row", "tp_column", "cp", "ep")
HALF_BYTES = 2  # of an activation or a working weight


class Shard(NamedTuple):
    """What one GPU gets of a micro-batch and of each layer."""

    sequence: int  # whole, before context parallelism cuts it
    micro_batch: int = 1
    tp: int = 1
    tp_rows: int = 1
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False
    ring: bool = True  # context parallelism is by ring, not all-to-all
    eager: bool = False

    @property
    def samples(self) -> int:
        return self.micro_batch // self.tp_rows

    @property
    def tokens(self) -> int:
        """The rows of this GPU's matrix products."""
        return self.samples * self.sequence // self.cp

    @property
    def tp_columns(self) -> int:
        """The GPUs that share a layer's heads or units."""
        return self.tp // self.tp_rows

    def between(self, hidden: int) -> tuple[int, int]:
        """The shape of this GPU's activations between two tensor-parallel regions."""
        if self.tp_rows > 1:
            return self.tokens, hidden // self.tp_columns
        return self.tokens // (self.tp if self.sequence_parallel else 1), hidden


class Exchange(Struct, frozen=True, gc=False):
    """A collective inside a layer. `nbytes` is the whole buffer: an all-gather's output, a reduce-scatter's input."""

    collective: str
    group: str  # one of GROUPS
    nbytes: float
    backward: bool = False
    count: float = 1
    overlapped: bool = False  # it runs beside the layer's kernels; `tp_overlap` makes all tensor-parallel ones do so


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
