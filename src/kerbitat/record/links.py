"""What nccl-tests has measured of a cluster's links."""

from typing import NamedTuple


class LinkTest(NamedTuple):
    """One test's out-of-place times, by rising size."""

    collective: str
    gpus: int
    gpus_per_node: int | None  # None: the log lists no devices
    nbytes: tuple[float, ...]
    time_us: tuple[float, ...]
    device: str = ""  # the driver's name for its GPUs, if the log lists them
