"""The groups of GPUs that share parameters of the cost model."""

from typing import get_args

from kerbitat.gpus import Gpu, architecture
from kerbitat.gpus.architecture import architectures
from kerbitat.gpus.spec import Board

KERNEL_GROUPS = tuple(dict.fromkeys(group for one in architectures() for group in one.kernel_groups))
GROUPS = (*KERNEL_GROUPS, *get_args(Board))


def kernel_groups_of(gpu: Gpu) -> tuple[str, ...]:
    return architecture(gpu.compute_capability).kernel_groups


def groups_of(gpu: Gpu) -> tuple[str, ...]:
    """Boards with stacked memory are all for servers, so only the others are told apart by their board."""
    if architecture(gpu.compute_capability).stacked_memory:
        return kernel_groups_of(gpu)
    return (*kernel_groups_of(gpu), gpu.board)
