"""`Profile` and its versioned file."""

from kerbitat.record.calls import DTYPE_BYTES, Call, Tensor, Value, make_call
from kerbitat.record.events import Allocation, Device, Group, Host, HostCall, Kernel, Op, Region, Settings
from kerbitat.record.profile import Loading, Profile, Stretch, Watched

__all__ = [
    "DTYPE_BYTES", "Allocation", "Call", "Device", "Group", "Host", "HostCall", "Kernel", "Loading", "Op", "Profile",
    "Region", "Settings", "Stretch", "Tensor", "Value", "Watched", "make_call",
]  # fmt: skip
