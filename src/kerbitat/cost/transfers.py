"""Copies between the host and the GPU."""

from kerbitat.gpus import Gpu
from kerbitat.ops.builtin.copies import Transfer
from kerbitat.record import Kernel

_LATENCY_US = 2.0  # chosen
_PCIE_3_GB_S = 12.5  # 16 lanes carry 15.75 GB/s, of which copies get four fifths. Each generation doubles that.
_PAGEABLE_GB_S = 8.0  # One host thread first copies unpinned memory to a staging buffer. Measured: 7.4 beside an H100.
_BUSY_LINK_SHARE = 0.6  # chosen


def link_gb_s(gpu: Gpu) -> float:
    return _PCIE_3_GB_S * 2.0 ** (gpu.pcie_gen - 3)


def transfer_us(transfer: Transfer, gpu: Gpu) -> float:
    rate_gb_s = link_gb_s(gpu) if transfer.is_pinned else min(_PAGEABLE_GB_S, link_gb_s(gpu))
    return _LATENCY_US + transfer.nbytes / (1e3 * rate_gb_s)


def transfer_ratio(copy: Kernel, measured_us: float, source: Gpu, target: Gpu) -> float:
    """A recorded copy that kept its link busy scales with the link. A slower one was waiting for the host."""
    if copy.kind not in ("h2d", "d2h"):
        return 1.0
    source_link_us = copy.nbytes / (1e3 * link_gb_s(source))
    target_link_us = copy.nbytes / (1e3 * link_gb_s(target))
    if source_link_us > _BUSY_LINK_SHARE * measured_us and not copy.is_pageable:
        return target_link_us / source_link_us
    return max(1.0, target_link_us / measured_us) if target_link_us > source_link_us else 1.0
