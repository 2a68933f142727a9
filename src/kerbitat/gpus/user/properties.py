"""The specification of a GPU that is about to be calibrated, from what it tells of itself."""

from typing import Any

from msgspec.structs import replace

from kerbitat.gpus import slices
from kerbitat.gpus.lookup import lookup
from kerbitat.gpus.recognition import capped_name, has_properties, variant_name
from kerbitat.gpus.spec import Gpu
from kerbitat.gpus.user.sheets import complete
from kerbitat.notices import Notice, NoticeKind, Weight

_ADVERTISED = 1.01  # GB on the box for each GiB that CUDA reports, without ECC

_NO_POWER_LIMIT = NoticeKind(
    "power_limit_unread",
    Weight.MINOR,
    "Its power limit could not be read (that needs nvidia-ml-py), so it is taken as {tdp_w:.0f} W.",
)
_SLICE = NoticeKind("calibrated_slice", Weight.REMARK, "This is a MIG slice, so it is kept as {kept_as}.")
_CAPPED = NoticeKind(
    "calibrated_at_power_limit",
    Weight.REMARK,
    "This {card} is limited to {power_limit_w:.0f} W of its {tdp_w:.0f} W, so it is kept as {kept_as}.",
)
_NEW = NoticeKind(
    "calibrated_new_gpu",
    Weight.REMARK,
    "{card} is not in the catalogue. Its peaks are taken from its relatives; the fit corrects for that.",
)


def from_properties(
    *,
    name: str,
    compute_capability: tuple[int, int],
    sms: int,
    memory_bytes: int,
    l2_bytes: int,
    clock_mhz: float,
    bandwidth_gb_s: float,
    power_limit_w: float,
) -> tuple[Gpu, list[Notice]]:
    """The GPU, and what the user should know. A known GPU keeps its sheet; peaks of another come from its relatives."""
    is_slice = slices.split_name(name) is not None
    known = (is_slice and lookup(f"{name} ({sms} SMs)")) or lookup(name)
    if known and has_properties(known, compute_capability, sms, memory_bytes):
        unverified = tuple(field for field in known.unverified if field != "memory_bytes")
        gpu = replace(known, memory_bytes=memory_bytes, unverified=unverified, calibration=(), calibrated_for="")
        if is_slice:
            return replace(gpu, aliases=(name,)), [_SLICE(kept_as=gpu.name)]
        if (capped := capped_name(gpu, power_limit_w)) == gpu.name:
            return gpu, [] if power_limit_w else [_NO_POWER_LIMIT(tdp_w=gpu.tdp_w)]
        notice = _CAPPED(card=gpu.name, power_limit_w=power_limit_w, tdp_w=gpu.tdp_w, kept_as=capped)
        return replace(gpu, name=capped, tdp_w=power_limit_w, aliases=(), id=-1, enum_name=""), [notice]
    given: dict[str, Any] = {
        "name": variant_name(name, sms, memory_bytes) if known else name.removeprefix("NVIDIA "),
        "compute_capability": compute_capability,
        "sms": sms,
        "boost_mhz": clock_mhz,
        "memory_gb": max(round(memory_bytes / 2**30 * _ADVERTISED), 1),
        "memory_bytes": memory_bytes,
        "bandwidth_gb_s": round(bandwidth_gb_s),
        "l2_mb": l2_bytes / 2**20,
        "sources": ("the GPU's own properties",),
    }
    if power_limit_w and not is_slice:  # a slice would tell the whole board's
        given["tdp_w"] = power_limit_w
    gpu = complete(given, f"What {name} tells of itself")
    notices = [_NEW(card=gpu.name)]
    if "tdp_w" in gpu.unverified and not is_slice:
        notices.append(_NO_POWER_LIMIT(tdp_w=gpu.tdp_w))
    return gpu, notices
