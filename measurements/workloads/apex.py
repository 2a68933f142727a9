"""A step for one GPU, with its gradients summed as apex's DistributedDataParallel does."""

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_parameter_registration_hook

_BUCKET_ELEMENTS = 10_000_000


def data_parallel(build):
    """Each bucket is flattened, summed and copied back on a second stream, while the backward pass goes on."""
    dist.init_process_group("nccl")
    weights = []
    with register_module_parameter_registration_hook(lambda _module, _name, weight: weights.append(weight)):
        step = build()
    stream, bucket = torch.cuda.Stream(), []

    def send():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            flat = torch.cat([gradient.flatten() for gradient in bucket])
            dist.all_reduce(flat)
            pieces = flat.mul_(1 / dist.get_world_size()).split([gradient.numel() for gradient in bucket])
            torch._foreach_copy_(bucket, [piece.view_as(one) for piece, one in zip(pieces, bucket, strict=True)])
        bucket.clear()

    def finish():
        if bucket:
            send()
        torch.cuda.current_stream().wait_stream(stream)
        ready.clear()

    ready = []

    def on_gradient(weight):
        if not ready:
            torch.autograd.Variable._execution_engine.queue_callback(finish)
        ready.append(weight)
        bucket.append(weight.grad)
        if sum(gradient.numel() for gradient in bucket) >= _BUCKET_ELEMENTS:
            send()

    for weight in set(weights):
        weight.register_post_accumulate_grad_hook(on_gradient)
    return step
