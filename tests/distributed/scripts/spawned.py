import tiny
import torch
import torch.distributed as dist


def train(rank, world_size):
    dist.init_process_group("nccl", init_method="tcp://127.0.0.1:29511", rank=rank, world_size=world_size)
    torch.cuda.set_device(rank)
    model = torch.nn.parallel.DistributedDataParallel(tiny.model().to(rank), device_ids=[rank])
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(6):
        tokens = tiny.tokens(device=rank)
        tiny.loss(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    torch.multiprocessing.spawn(train, args=(gpus,), nprocs=gpus)
