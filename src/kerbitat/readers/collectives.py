"""Which collective a kernel runs, and on how many bytes."""

from typing import NamedTuple

from kerbitat.readers.spans import Spans
from kerbitat.record import HostCall, Kernel, Region
from kerbitat.record.collectives import collective_of_kernel


class Collective(NamedTuple):
    """What the host said as it launched one."""

    span: Region
    name: str
    nbytes: int
    group_size: int = 0  # 0: not told, and nbytes is then the size of the input


def label_collectives(kernels: list[Kernel], host_calls: list[HostCall], told: list[Collective]) -> None:
    """Labels the kernels that communicate and carry no metadata of their own."""
    names = set(filter(collective_of_kernel, {kernel.name for kernel in kernels}))
    bare = [kernel for kernel in kernels if kernel.name in names and not kernel.collective] if names else []
    for kernel in bare:
        kernel.collective = collective_of_kernel(kernel.name)
    launched = [kernel for kernel in bare if kernel.launch >= 0]
    launches = Spans([host_calls[kernel.launch] for kernel in launched])
    for with_group in (False, True):  # the fuller account comes last, and wins
        chosen = sorted((c for c in told if bool(c.group_size) == with_group), key=lambda c: c.span.start_us)
        for kernel, index in zip(launched, Spans([c.span for c in chosen]).around(launches).tolist(), strict=True):
            if index >= 0:
                _, kernel.collective, kernel.nbytes, kernel.group_size = chosen[index]


def assume_whole_world(kernels: list[Kernel], world_size: int) -> None:
    """A collective whose group is not recorded is taken to span all ranks."""
    for kernel in kernels:
        if kernel.collective and not kernel.group_size:
            kernel.group_size = world_size
            if kernel.collective == "all_gather":  # only its input was recorded
                kernel.nbytes *= world_size
