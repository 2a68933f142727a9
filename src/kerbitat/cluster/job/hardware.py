"""A job's [cluster] table: the GPUs and the links between them."""

from dataclasses import replace
from os import PathLike
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kerbitat.cluster.common import keys
from kerbitat.cluster.common.keys import Amount, Degree, Share
from kerbitat.cluster.transformer.description import divisors
from kerbitat.cost.collectives import COLLECTIVES, Curve, Fabric, fabric_of
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu, Price, find, price_table
from kerbitat.readers.nccl_tests import read_nccl_tests

_RESERVED_BYTES = 3 << 29  # the CUDA context, loaded kernels and NCCL's buffers: a guess, not a measurement
_AS_IN_FABRIC = ("link_gb_s", "link_latency_us", "link_efficiency", "network_latency_us", "network_efficiency")


class _Table(Struct, kw_only=True):
    gpu: str
    gpus: Degree
    gpus_per_node: Degree | None = None
    network_gb_s_per_node: Amount | None = None
    nics_per_gpu: Amount | None = None
    nic_gb_s: Amount | None = None
    network_latency_us: Amount | None = None
    network_efficiency: Share | None = None
    link: Literal["switch", "mesh", "pcie"] | None = None
    nvlink_domain: Degree | None = None
    link_gb_s: Amount | None = None
    link_latency_us: Amount | None = None
    link_efficiency: Share | None = None
    nccl_logs: tuple[Any, ...] = ()
    usd_per_gpu_hour: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    host_speed: Amount = 1.0


class _Log(Struct, kw_only=True):
    path: str
    collective: str | None = None
    gpus: Degree | None = None
    gpus_per_node: Degree | None = None


class Cluster(Struct, frozen=True, kw_only=True):
    gpu: Gpu
    gpus: int
    fabric: Fabric
    per_domain: int  # GPUs that the job uses in each NVLink domain or PCIe node: 64 of an NVL72, for 512 GPUs
    price: Price | None
    host_speed: float
    network_assumed: bool

    @property
    def capacity_bytes(self) -> int:
        return max(0, self.gpu.memory_bytes - _RESERVED_BYTES)


def read_cluster(given: object) -> Cluster:
    table = keys.read(_Table, "cluster", given)
    gpu = find(table.gpu)
    fabric = _fabric(table, gpu)
    own_price = None if table.usd_per_gpu_hour is None else {gpu.name: table.usd_per_gpu_hour}
    return Cluster(
        gpu=gpu,
        gpus=table.gpus,
        fabric=replace(fabric, measured=tuple(curve for log in table.nccl_logs for curve in _curves(log, fabric))),
        per_domain=max(d for d in divisors(table.gpus) if d <= fabric.domain),
        price=price_table(own_price).get(gpu.name),
        host_speed=table.host_speed,
        network_assumed=not (table.network_gb_s_per_node or table.nic_gb_s),
    )


def _fabric(table: _Table, gpu: Gpu) -> Fabric:
    link = table.link or ("switch" if table.nvlink_domain else None)
    if link in ("switch", "mesh") and not (gpu.nvlink_gb_s or table.link_gb_s):
        raise InputError(f"The {gpu.name} has no NVLink. Remove cluster.link and nvlink_domain, or give link_gb_s.")
    if link == "pcie" and table.nvlink_domain:
        raise InputError('cluster.nvlink_domain is for NVLink, and link is "pcie". Remove one of the two.')
    fabric = fabric_of(gpu, table.gpus_per_node, table.network_gb_s_per_node, link)
    changes: dict[str, Any] = {key: getattr(table, key) for key in _AS_IN_FABRIC} | {"domain": table.nvlink_domain}
    if table.nics_per_gpu or table.nic_gb_s:
        if table.network_gb_s_per_node:
            raise InputError(
                "cluster gives the network twice. Keep network_gb_s_per_node, or nics_per_gpu and nic_gb_s."
            )
        nic_gb_s = table.nic_gb_s or fabric.network_gb_s_per_node / fabric.gpus_per_node
        changes["network_gb_s_per_node"] = nic_gb_s * (table.nics_per_gpu or 1) * fabric.gpus_per_node
    return replace(fabric, **{key: value for key, value in changes.items() if value is not None})


def _curves(given: object, fabric: Fabric) -> list[Curve]:
    log = keys.read(_Log, "cluster.nccl_logs", {"path": given} if isinstance(given, str | PathLike) else given)
    if log.collective is not None and log.collective not in COLLECTIVES:
        raise InputError(
            f"There is no collective named {keys.shown(log.collective)}. {keys.nearest(log.collective, COLLECTIVES)}"
        )
    curves = []
    for run in read_nccl_tests(log.path, log.collective, log.gpus):
        per_node = log.gpus_per_node or run.gpus_per_node or fabric.gpus_per_node
        nodes_in_domain = max(1, fabric.domain // fabric.gpus_per_node)
        per_domain = min(run.gpus, fabric.domain, per_node * nodes_in_domain)
        curves.append(Curve(run.collective, run.gpus, per_domain, run.nbytes, run.time_us))
    return curves
