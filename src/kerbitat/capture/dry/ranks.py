"""The job that a dry run is one rank of."""

from typing import NamedTuple

USUAL_GPUS_PER_NODE = 8


class Ranks(NamedTuple):
    world_size: int = 1
    gpus_per_node: int = USUAL_GPUS_PER_NODE
    rank: int = 0

    @property
    def on_this_node(self) -> int:
        return min(self.world_size, self.gpus_per_node)

    @property
    def local_rank(self) -> int:
        return self.rank % self.gpus_per_node


ALONE = Ranks()
