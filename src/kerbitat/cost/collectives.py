"""The time of NCCL's collectives on two tiers: an NVLink domain or a PCIe node, and the network between them.

As NCCL does, each collective takes the fastest of its algorithms (ring, tree, reduction in the NVLink switch) and
protocols (one for low latency, one for bulk). Groups are taken to run side by side, so a group gets only its own
GPUs' share of a node's network. Congestion and oversubscribed switches are not modelled.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kerbitat.cost.costs import Floats
from kerbitat.errors import InputError
from kerbitat.gpus.spec import Gpu

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "send_recv")
CONSTANTS_FILE = Path(__file__).with_name("collectives.json")

_PCIE_GB_S = {3: 15.75, 4: 31.5, 5: 63.0, 6: 121.0}  # 16 lanes, each way
_NIC_GB_S = {7: 6.25, 8: 25.0, 9: 50.0}  # per GPU in the DGX of each generation
_CARD_NIC_GB_S = 3.125  # chosen: 200 Gb/s for a machine with eight PCIe cards

Constants = Mapping[str, float]


class Curve(NamedTuple):
    """Measured times of one collective on one shape of group, by rising size."""

    op: str
    gpus: int
    per_domain: int
    nbytes: tuple[float, ...]
    time_us: tuple[float, ...]


@dataclass(frozen=True)
class Fabric:
    """The links of a cluster. Bandwidths are for one direction. None means the fitted figure."""

    link: str  # "switch": NVSwitch. "mesh": NVLinks from GPU to GPU. "pcie".
    link_gb_s: float
    domain: int  # GPUs on the fast tier
    gpus_per_node: int
    network_gb_s_per_node: float
    generation: int  # the GPU's major compute capability; from 9 on, the switch can reduce (NVLink SHARP)
    link_latency_us: float | None = None  # of one hop, for a small message
    link_efficiency: float | None = None
    network_latency_us: float | None = None
    network_efficiency: float | None = None
    measured: tuple[Curve, ...] = ()

    @property
    def sigma(self) -> float:
        """The log-scale spread of the error on systems that were left out of fitting."""
        return fitted()["sigma_pcie" if self.link == "pcie" else "sigma"]

    @property
    def measured_efficiency(self) -> float | None:
        """The best share of the network's nominal rate that a large measured ring across domains reached."""
        per_gpu_gb_s = self.network_gb_s_per_node / self.gpus_per_node
        shares = [
            float(c.nbytes[-1] * wire_share(c.op, c.gpus)) / c.time_us[-1] / 1e3 / (c.per_domain * per_gpu_gb_s)
            for c in self.measured
            if c.op in COLLECTIVES[:3] and c.gpus >= 4 * c.per_domain and c.nbytes[-1] >= 2**30
        ]  # on fewer domains, a tree moves less over the network than a ring
        return min(1.0, max(shares)) if shares else None


@cache
def fitted() -> Constants:
    constants: Constants = json.loads(CONSTANTS_FILE.read_text(encoding="utf-8"))
    return constants


def fabric_of(
    gpu: Gpu, gpus_per_node: int | None = None, network_gb_s_per_node: float | None = None, link: str | None = None
) -> Fabric:
    """The machine that this GPU is usually sold in, unless the arguments say otherwise."""
    generation = gpu.compute_capability[0]
    node = gpus_per_node or gpu.gpus_per_node
    nic_gb_s = _CARD_NIC_GB_S if gpu.link == "pcie" else _NIC_GB_S[min(max(generation, 7), 9)]
    network_gb_s = network_gb_s_per_node or node * nic_gb_s
    link = link or gpu.link
    if link == "pcie":
        return Fabric(link, _PCIE_GB_S[min(max(gpu.pcie_gen, 3), 6)], node, node, network_gb_s, generation)
    return Fabric(link, gpu.nvlink_gb_s, gpu.nvlink_domain or node, node, network_gb_s, generation)


def wire_share(op: str, gpus: ArrayLike) -> Floats:
    """The bytes that each GPU sends, for each byte of the whole buffer."""
    if op not in COLLECTIVES:
        raise InputError(f"There is no collective named {op!r}. Choose one of {', '.join(COLLECTIVES)}.")
    n = np.asarray(gpus, dtype=float)
    if op in ("broadcast", "reduce", "send_recv"):
        return np.minimum(n - 1, 1.0)
    return (2 if op == "all_reduce" else 1) * (n - 1) / n


def collective_us(
    op: str,
    nbytes: ArrayLike,
    gpus: ArrayLike,
    fabric: Fabric,
    per_domain: ArrayLike | None = None,
    constants: Constants | None = None,
) -> Floats:
    """The time of `op` among `gpus`, of which `per_domain` share a domain (as many as can, if not given).

    `nbytes` is the whole buffer, as nccl-tests counts it: an all-gather's output and a reduce-scatter's input.
    """
    size, n, k = np.broadcast_arrays(
        *(np.asarray(a, dtype=float) for a in (nbytes, gpus, fabric.domain if per_domain is None else per_domain))
    )
    k = np.clip(k, 1, np.minimum(n, fabric.domain))
    constants = constants or fitted()
    time_us = _Group(n, k, fabric, constants).time_us(op, size)
    for curve in fabric.measured:
        # Between two GPUs, all that matters is whether the message leaves the domain.
        same_tier = (n == k) == (curve.gpus == curve.per_domain)
        same = same_tier if op == "send_recv" else (n == curve.gpus) & (k == curve.per_domain)
        if curve.op == op and same.any():
            time_us = np.where(same, _from_curve(curve, size, fabric, constants), time_us)
    return np.where(n > 1, time_us, 0.0)


def _from_curve(curve: Curve, size: Floats, fabric: Fabric, constants: Constants) -> Floats:
    """Interpolates the measurements. Past their ends the model gives the slope."""
    group = _Group(np.array(float(curve.gpus)), np.array(float(curve.per_domain)), fabric, constants)
    within = np.clip(size, curve.nbytes[0], curve.nbytes[-1])
    measured = np.exp(np.interp(np.log(within), np.log(curve.nbytes), np.log(curve.time_us)))
    return measured * group.time_us(curve.op, size) / group.time_us(curve.op, within)


class _Group:
    """`n` GPUs, `k` to a domain. Rates are in bytes a microsecond."""

    def __init__(self, n: Floats, k: Floats, fabric: Fabric, c: Constants) -> None:
        self.n, self.k, self.fabric, self.c = n, k, fabric, c
        self.domains = np.ceil(n / k)
        self.spans = self.domains > 1
        pcie = fabric.link == "pcie"
        efficiency = fabric.link_efficiency or c["pcie_efficiency" if pcie else "nvlink_efficiency"]
        if pcie:  # beyond one pair, traffic shares the root complex
            usable = np.where(k > 2, c["pcie_shared"], 1.0)
        elif fabric.link == "mesh":  # only the links between the group's own GPUs carry its data
            usable = np.maximum(k - 1, 1) / max(fabric.domain - 1, 1)
        else:  # few GPUs get few channels
            usable = 1 - c["few_channels"] / np.maximum(k, 2) ** 2
        self.link_rate = 1e3 * fabric.link_gb_s * efficiency * usable
        per_gpu_gb_s = fabric.network_gb_s_per_node / fabric.gpus_per_node
        share = fabric.network_efficiency or fabric.measured_efficiency or c["network_efficiency"]
        self.nic_rate = 1e3 * per_gpu_gb_s * share
        era = {9: "hopper", 10: "blackwell"}.get(fabric.generation, "ampere")
        self.ramp_us = c["ramp_us"] * c[f"{era}_ramp"] if fabric.link == "switch" else c["direct_ramp_us"]
        self.link_hop_us = fabric.link_latency_us or c["link_hop_us"]
        self.network_hop_us = fabric.network_latency_us or c["network_hop_us"]

    def time_us(self, op: str, size: Floats) -> Floats:
        wire = size * wire_share(op, self.n)
        if op in ("all_to_all", "send_recv"):
            return self._direct(op, size)
        steps = (2 if op == "all_reduce" else 1) * (self.n - 1)
        crossings = np.where(self.spans, steps / self.k, 0)
        best = self._pipelined(wire, wire, steps - crossings, crossings)
        if op != "all_reduce":
            return best
        # Up and down a binary tree of domains, with a chain inside each.
        tree_bytes = 2 * size / self.c["tree_efficiency"]
        tree = self._pipelined(tree_bytes, tree_bytes, 2 * (self.k - 1), 2 * np.log2(self.domains))
        best = np.minimum(best, np.where(self.spans, tree, np.inf))
        if self.fabric.link == "switch" and self.fabric.generation >= 9:
            # The switch does the sum: each GPU sends its buffer once, and its own share a second time.
            sent = size * (1 + 1 / self.k) / self.c["sharp_efficiency"]
            in_switch = self.c["sharp_latency_us"] + self._ramped(sent / self.link_rate)
            best = np.minimum(best, np.where(self.spans, np.inf, in_switch))
        return best

    def _ramped(self, bulk_us: Floats) -> Floats:
        """NVLink nears its peak slowly: a message is cut into chunks, and pays for both their number and size."""
        return bulk_us + np.sqrt(self.ramp_us * bulk_us)

    def _pipelined(self, on_link: Floats, on_network: Floats, link_hops: Floats, network_hops: Floats) -> Floats:
        c = self.c
        link_us = np.where(self.k > 1, on_link / self.link_rate, 0)
        network_us = np.where(self.spans, on_network / (self.k * self.nic_rate), 0)  # one ring for each GPU's NIC
        hops_us = link_hops * self.link_hop_us + network_hops * self.network_hop_us
        start_us = c["launch_us"] + self.spans * c["network_start_us"]
        # The low-latency protocol spends bandwidth on flags; the bulk one waits on a fence at each hop.
        quick = hops_us + np.maximum(link_us / c["quick_link_share"], network_us / c["quick_network_share"])
        fenced_us = hops_us + link_hops * c["link_fence_us"] + network_hops * c["network_fence_us"]
        bulk = np.hypot(fenced_us, np.maximum(self._ramped(link_us), network_us))
        return start_us + np.minimum(quick, bulk)

    def _direct(self, op: str, size: Floats) -> Floats:
        """Each GPU sends straight to its peers, so no ring spreads the load over a node's NICs."""
        if op == "send_recv":
            on_link, on_network = size * ~self.spans, size * self.spans / self.c["send_efficiency"]
        else:
            on_link, on_network = size * (self.k - 1) / self.n, size * (self.n - self.k) / self.n
        link_us = self._ramped(on_link / (self.link_rate * self.c["direct_efficiency"]))
        hop_us = np.where(self.spans, self.c["network_start_us"] + self.network_hop_us, self.link_hop_us)
        return self.c["launch_us"] + hop_us + np.maximum(link_us, on_network / self.nic_rate)
