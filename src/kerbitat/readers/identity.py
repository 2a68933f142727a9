"""Which GPU of the catalogue made a recording."""

import re

from kerbitat import gpus
from kerbitat.notices import Notice, NoticeKind, Weight, texts
from kerbitat.record import Device, Profile
from kerbitat.record.selection import drop_notices

_ARCHITECTURES = {"maxwell": 5, "pascal": 6, "volta": 7, "turing": 7, "ampere": 8}
_ARCHITECTURE = re.compile(rf"({'|'.join(_ARCHITECTURES)})_|(?<![a-z])sm_?(\d\d?)\d(?!\d)", re.IGNORECASE)

_UNNAMED = NoticeKind(
    "recorded_gpu_unnamed",
    Weight.MAJOR,
    "The recording does not say which GPU made it. To predict from it, name it with --gpu (gpu= in Python).",
)
_INFERRED = NoticeKind(
    "recorded_gpu_inferred",
    Weight.MAJOR,
    "The recording does not name its GPU. Its {sms} SMs and its architecture suggest {taken_as}{others}, so that is "
    "assumed. If it was another, name it with --gpu (gpu= in Python).",
)
_OVERRIDDEN = NoticeKind(
    "recorded_gpu_overridden",
    Weight.MINOR,
    "The recording says that it was made on {recorded_gpu}; it is taken as {taken_as}, as asked.",
)


def name_gpu(profile: Profile, stated: str | gpus.Gpu | None) -> None:
    """Sets `profile.gpu` to the catalogue's name, or "", and warns of any guess. The user's word comes first."""
    device = profile.device or Device()
    found, notices = _recorded_gpu(profile, device)
    # A saved profile holds the warnings of the day it was imported. One of version 1 has their texts and no codes.
    repeated = texts([*notices, _UNNAMED()])
    drop_notices(profile, lambda notice: notice.code in (_UNNAMED.code, _INFERRED.code) or notice.text in repeated)
    if stated is None:
        profile.gpu = found.name if found else ""
        profile.warn(*notices)
        return
    profile.gpu = gpus.find(stated).name
    if found and not notices and found.name != profile.gpu:
        profile.warn(_OVERRIDDEN(recorded_gpu=found.name, taken_as=profile.gpu))


def _recorded_gpu(profile: Profile, device: Device) -> tuple[gpus.Gpu | None, list[Notice]]:
    if device.name:
        return gpus.identify(
            device.name, device.compute_capability, device.sms, device.memory_bytes, device.power_limit_w
        )
    alike = _alike(profile, device)
    if not alike:
        return None, [_UNNAMED()]
    gpu, others = alike[0], ", ".join(other.name for other in alike[1:])
    return gpu, [_INFERRED(sms=device.sms, taken_as=gpu.name, others=f" (or {others})" if others else "")]


def _alike(profile: Profile, device: Device) -> list[gpus.Gpu]:
    """The GPUs that the recorded properties allow, the likeliest first."""
    major = device.compute_capability[0] or _newest_architecture(profile)
    alike = [
        gpu
        for gpu in gpus.catalogue()
        if gpu.sms == device.sms
        and gpu.compute_capability[0] == major
        and device.compute_capability in ((0, 0), gpu.compute_capability)
    ]

    def distance(gpu: gpus.Gpu) -> tuple[float, bool]:
        told = ((device.memory_bytes, gpu.memory_bytes), (device.bandwidth_gb_s, gpu.bandwidth_gb_s))
        mismatch = sum(abs(recorded / listed - 1) for recorded, listed in told if recorded)
        return round(mismatch, 1), "SXM" not in gpu.name  # most traces come from servers

    return sorted(alike, key=distance)


def _newest_architecture(profile: Profile) -> int:
    """Libraries name kernels for the architecture they were tuned on, which is never newer than the GPU."""
    tags = {tag for name in {kernel.name for kernel in profile.kernels} for tag in _ARCHITECTURE.findall(name)}
    return max((_ARCHITECTURES[word.lower()] if word else int(major) for word, major in tags), default=0)
