"""The specification of a GPU that is about to be calibrated, from what it tells of itself."""

from typing import Any

from msgspec.structs import replace

from kerbitat.gpus import slices
from kerbitat.gpus.lookup import lookup
from kerbitat.gpus.recognition import capped_name, has_properties, variant_name
from kerbitat.gpus.spec import Gpu
from kerbitat.gpus.user.sheets import complete

_ADVERTISED = 1.01  # GB on the box for each GiB that CUDA reports, without ECC
_NO_POWER_LIMIT = "Its power limit could not be read (that needs nvidia-ml-py), so it is taken as {:.0f} W."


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
) -> tuple[Gpu, list[str]]:
    """The GPU, and what the user should know. A known GPU keeps its sheet; peaks of another come from its relatives."""
    is_slice = slices.split_name(name) is not None
    known = (is_slice and lookup(f"{name} ({sms} SMs)")) or lookup(name)
    if known and has_properties(known, compute_capability, sms, memory_bytes):
        unverified = tuple(field for field in known.unverified if field != "memory_bytes")
        gpu = replace(known, memory_bytes=memory_bytes, unverified=unverified, calibration=(), calibrated_for="")
        if is_slice:
            return replace(gpu, aliases=(name,)), [f"This is a MIG slice, so it is kept as {gpu.name}."]
        if (capped := capped_name(gpu, power_limit_w)) == gpu.name:
            return gpu, [] if power_limit_w else [_NO_POWER_LIMIT.format(gpu.tdp_w)]
        note = (
            f"This {gpu.name} is limited to {power_limit_w:.0f} W of its {gpu.tdp_w:.0f} W, so it is kept as {capped}."
        )
        return replace(gpu, name=capped, tdp_w=power_limit_w, aliases=(), id=-1, enum_name=""), [note]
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
    notes = [f"{gpu.name} is not in the catalogue. Its peaks are taken from its relatives; the fit corrects for that."]
    if "tdp_w" in gpu.unverified and not is_slice:
        notes.append(_NO_POWER_LIMIT.format(gpu.tdp_w))
    return gpu, notes
