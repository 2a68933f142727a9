"""MIG slices, as parts of the GPU that they are cut from."""

import re

from msgspec.structs import replace

from kerbitat.gpus.spec import PEAKS, Gpu

_SLICE = re.compile(r"(.+?)[\s-]*MIG[\s-]*([1-7])g\.(\d{1,3})gb(?:\+\w+)?(?:\s*\((\d{1,3}) SMs\))?", re.IGNORECASE)
# By the whole GPU's SMs, those of a slice of so many units and eighths. Source: outputs of `nvidia-smi mig -lgip`.
_PROFILE_SMS = {
    108: {(1, 1): 14, (1, 2): 14, (2, 2): 28, (3, 4): 42, (4, 4): 56, (7, 8): 98},
    132: {(1, 1): 16, (1, 2): 26, (2, 2): 32, (3, 4): 60, (4, 4): 64, (7, 8): 132},
}


def split_name(name: str) -> tuple[str, int, int, int] | None:
    """Of a slice's name: the whole GPU's name, its units of compute, its GB, and its SMs where the name has them."""
    match = _SLICE.fullmatch(name.strip()[:200])
    return (match[1], int(match[2]), int(match[3]), int(match[4] or 0)) if match else None


def slice_of(whole: Gpu, units: int, memory_gb: int, sms: int) -> Gpu | None:
    """Memory is cut in eighths, each with its share of L2 and bandwidth, and compute in sevenths (quarters on some)."""
    eighths = round(8 * memory_gb / whole.memory_gb)
    if whole.compute_capability < (8, 0) or not 1 <= eighths <= 8 or sms > whole.sms:
        return None
    in_quarters = whole.sms < 98 or whole.compute_capability >= (12, 0)
    even_share = min(whole.sms, whole.sms * units // (4 if in_quarters else 7) // 2 * 2)
    count = sms or _PROFILE_SMS.get(whole.sms, {}).get((units, eighths)) or even_share or 1
    memory, compute = eighths / 8, count / whole.sms
    return replace(
        whole,
        name=f"{whole.name} MIG {units}g.{memory_gb}gb ({count} SMs)",
        sms=count,
        memory_gb=memory_gb,
        memory_bytes=int(whole.memory_bytes * memory * 0.97),  # each slice keeps a reserve of its own
        bandwidth_gb_s=whole.bandwidth_gb_s * memory,
        l2_mb=whole.l2_mb * memory,
        tdp_w=whole.tdp_w * compute,
        nvlink_gb_s=0.0,
        link="pcie",
        nvlink_domain=0,
        **{peak: getattr(whole, peak) * compute for peak in PEAKS},
        id=-1,
        enum_name="",
        aliases=(),
        current=False,
        unverified=("memory_bytes",) if sms else ("sms", "memory_bytes"),
        calibration=(),
        calibrated_for="",
    )
