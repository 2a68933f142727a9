import sys

import tiny
import torch
import torch.distributed as dist
from torch.distributed import pipelining

dist.init_process_group("nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()
is_interleaved = "Interleaved" in sys.argv[1]
count = ranks * (2 if is_interleaved else 1)
layers = tiny.model(layers=count)
cuts = [0, *range(2, count + 1), None]
parts = {index: layers[cuts[index] : cuts[index + 1]].cuda() for index in range(rank, count, ranks)}
stages = [pipelining.PipelineStage(part, index, count, torch.device("cuda")) for index, part in parts.items()]
schedule = getattr(pipelining, sys.argv[1])(stages if is_interleaved else stages[0], 4, loss_fn=tiny.loss)
optimizer = torch.optim.AdamW(weight for part in parts.values() for weight in part.parameters())
for _ in range(4):
    tokens = tiny.tokens()
    schedule.step(*([tokens] if rank == 0 else []), target=tokens if rank == ranks - 1 else None)
    optimizer.step()
    optimizer.zero_grad()
