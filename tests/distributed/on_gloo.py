"""One of two real ranks on the CPU. Rank 0 prints the collectives of each strategy's third step."""

import json
import sys
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.distributed import strategies

BUILDERS = {
    "ddp": strategies.ddp,
    "no_sync": partial(strategies.ddp, accumulates=2, syncs_each=False),
    "fsdp1": strategies.fsdp1,
    "fsdp2": strategies.fsdp2,
    "tensor": strategies.tensor_parallel,
    "sequence": partial(strategies.tensor_parallel, by_sequence=True),
    "pipeline": strategies.pipeline,
}
KINDS = ("allreduce", "allgather", "reducescatter", "alltoall", "broadcast", "send", "recv")


def bytes_in(argument):
    return sum(leaf.nbytes for leaf in tree_leaves(argument) if isinstance(leaf, torch.Tensor))


class Collectives(TorchDispatchMode):
    """The kind of each, and its largest buffer's bytes."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and not issubclass(kind, torch.nn.Parameter) for kind in types):
            return NotImplemented
        result = op(*args, **kwargs or {})
        kind = next((kind for kind in KINDS if kind in op.name().replace("_", "")), None)
        if kind and op.namespace in ("c10d", "_c10d_functional"):
            self.seen.append([kind, max(map(bytes_in, (*args, result)))])
        return result


def main(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    seen = {}
    for name, build in BUILDERS.items():
        step = build("cpu")
        step()
        step()
        with Collectives() as collectives:
            step()
        seen[name] = collectives.seen
    print(json.dumps(seen))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
