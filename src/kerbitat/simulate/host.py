"""The schedule of a dry run, whose host time follows from the kinds of its ops."""

import numpy as np

from kerbitat.cost.costs import Costs, Floats, Ints
from kerbitat.ops import FAMILIES
from kerbitat.record import Call, Profile
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE, TRANSFER, Schedule, Wait
from kerbitat.simulate.from_trace.steps import ints

LAUNCH_REFERENCE = "H100 SXM"  # the GPU with which the host's costs were measured
GRAPH_LAUNCH_US = 8.0
GRAPH_GAP_US = 0.3
_READS_A_VALUE = frozenset(
    f"aten::{name}"
    for name in ("_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2")
)
_KINDS = (
    ("convolution", "convolution"), ("attention", "attention"), ("_rnn", "rnn"), ("lstm", "rnn"), ("gru", "rnn"),
    ("batch_norm", "batch_norm"), ("_norm", "norm"), ("_to_copy", "cast"), ("mm", "gemm"),
)  # fmt: skip


def host_units(call: Call, mode: str, launches: float) -> dict[str, float]:
    """What an op asks of the host, in units whose times are fitted. Each includes the Python or autograd around it.

    `mode` is "backward", "tracked" for a forward op that autograd records, "compiled", or "".
    """
    name = call.name.removeprefix("aten::")
    if mode == "compiled":
        return {"compiled_launch": launches}
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach")):
        return {"list": 1.0, "listed_tensor": float(sum(map(len, call.tensors)))}
    kinds = (kind for part, kind in _KINDS if part in name and (part != "mm" or name.endswith(part)))
    kind = next(kinds, "launch") if launches else "view"
    if kind == "rnn":
        return {"rnn_launch": launches}
    return {f"{kind}_backward": 1.0} if mode == "backward" else {kind: 1.0, "tracked": float(mode == "tracked")}


def units_by_op(profile: Profile, launches: Floats) -> tuple[list[dict[str, float]], Ints]:
    """The distinct sets of units, and each op's index among them."""
    trains = any(op.phase == "backward" for op in profile.ops)
    modes = {"forward": "tracked" if trains else "", "backward": "backward", "optimizer": ""}
    keys: dict[tuple[int, str, float], int] = {}
    which = [
        keys.setdefault((op.call, "compiled" if op.compiled else modes[op.phase], count), len(keys))
        for op, count in zip(profile.ops, launches.tolist(), strict=True)
    ]
    return [host_units(profile.calls[call], mode, count) for call, mode, count in keys], np.array(which)


def dry_schedule(profile: Profile, costs: Costs) -> Schedule:
    """One item for each op. The first GPU of `costs` says which ops launch, so that every target has the same host."""
    constants, ops, launches = fitted(), profile.ops, costs.launches[0]
    units, which = units_by_op(profile, launches)
    host_us = np.array([sum(constants.op_host_us[unit] * n for unit, n in one.items()) for one in units])[which]
    replayed = ints(ops, "replayed") > 0
    host_us[replayed] = 0.0
    host_us[replayed & ~np.append(False, replayed[:-1])] = GRAPH_LAUNCH_US
    done_us = np.cumsum(host_us)
    # An op of many kernels keeps the GPU busy while the host is still launching the rest.
    head_start_us = np.minimum(host_us, costs.time_us[0]) * (1 - 1 / np.maximum(launches, 1))
    lane = np.full(len(ops), COMPUTE)
    lane[costs.family == FAMILIES.index("transfer")] = TRANSFER
    lane[costs.family == FAMILIES.index("communication")] = COMMUNICATION
    return Schedule(
        issue_us=done_us - head_start_us,
        host_us=float(done_us[-1]),
        gap_us=np.where(replayed, GRAPH_GAP_US, constants.gap_us),
        stream=np.zeros(len(ops), np.int64),
        lane=lane,
        slots=launches * ~replayed,
        waits=_waits(profile, lane == TRANSFER, done_us),
    )


def _waits(profile: Profile, transfers: np.ndarray, done_us: Floats) -> list[Wait]:
    calls = ints(profile.ops, "call")
    reads = np.array([_reads_a_value(call) for call in profile.calls])
    blocking = np.array([call.value(2) is not True for call in profile.calls])  # copy_'s non_blocking
    waiting = np.flatnonzero(reads[calls] | (transfers & blocking[calls])).tolist()
    return [Wait(item + 1, float(done_us[item]), [item]) for item in waiting]


def _reads_a_value(call: Call) -> bool:
    tensor = call.tensor(0)
    return call.name in _READS_A_VALUE and tensor is not None and not tensor.on_host
