"""What a process needs of a GPU's memory beside its tensors."""

from kerbitat.gpus.spec import Gpu

MIB = 1 << 20
# Measured: on an H200 the context took 738 MiB, in the mean over 15 processes that each ran a model.
_CONTEXT_BYTES = 340 * MIB  # the driver, and the libraries' code
_CONTEXT_BYTES_PER_SM = 3 * MIB  # the stacks of its threads
_NCCL_GROUP_BYTES = 384 * MIB  # chosen: NCCL's buffers for each process group
_FEWEST_GROUPS = 2  # A job sets up that of all its ranks, beside those that its step uses.
_FRAGMENTATION = 0.04  # chosen: what PyTorch's allocator usually holds beyond the tensors' own peak


def usable_bytes(gpu: Gpu, communicates: bool = False, groups: int = 0) -> int:
    """What is left for PyTorch's allocator."""
    nccl_bytes = _NCCL_GROUP_BYTES * max(_FEWEST_GROUPS, groups + 1) if communicates else 0
    reserve = _CONTEXT_BYTES + _CONTEXT_BYTES_PER_SM * gpu.sms + nccl_bytes
    return max(0, gpu.memory_bytes - reserve)


def with_fragmentation(peak_bytes: float) -> int:
    """For a peak that is known only as a number, so that the allocator cannot be simulated."""
    return round(peak_bytes * (1 + _FRAGMENTATION))
