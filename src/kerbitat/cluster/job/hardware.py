"""A job's [cluster] table: the GPUs and the links between them."""

from dataclasses import replace
from os import PathLike
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from kerbitat.common import keys
from kerbitat.common.integers import divisors
from kerbitat.common.keys import Amount, Degree, Share
from kerbitat.common.wording import shown, suggestion
from kerbitat.cost.collectives import COLLECTIVES, Fabric, fabric_of, notices_on_logs, with_logs
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu, Price, find, price_table
from kerbitat.gpus.memory import usable_bytes
from kerbitat.notices import Notice
from kerbitat.readers.nccl_tests import read_nccl_tests
from kerbitat.record.links import LinkTest

# Keys that have the same names in a Fabric.
_AS_IN_FABRIC = ("link_gb_s", "link_latency_us", "link_efficiency", "network_latency_us", "network_efficiency")


class _Table(Struct, kw_only=True):
    """The keys as they are written. None means the figure of the machine that the GPU is usually sold in."""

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


CLUSTER_KEYS = _Table.__struct_fields__


class _Log(Struct, kw_only=True):
    """An entry of `nccl_logs`. The optional keys give what the log itself does not say."""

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
    network_assumed: bool  # the job does not give the network's bandwidth
    notices: list[Notice]

    @property
    def capacity_bytes(self) -> int:
        return usable_bytes(self.gpu, communicates=self.gpus > 1)


def read_cluster(given: object) -> Cluster:
    table = keys.read(_Table, "cluster", given)
    gpu = find(table.gpu)
    fabric = _fabric(table, gpu)
    tests = [test for log in table.nccl_logs for test in _link_tests(log)]
    own_price = None if table.usd_per_gpu_hour is None else {gpu.name: table.usd_per_gpu_hour}
    return Cluster(
        gpu=gpu,
        gpus=table.gpus,
        fabric=with_logs(fabric, tests, gpu),
        per_domain=max(count for count in divisors(table.gpus) if count <= fabric.domain),
        price=price_table(own_price).get(gpu.name),
        host_speed=table.host_speed,
        network_assumed=not (table.network_gb_s_per_node or table.nic_gb_s),
        notices=notices_on_logs(tests, gpu),
    )


def _fabric(table: _Table, gpu: Gpu) -> Fabric:
    fabric = fabric_of(gpu, table.gpus_per_node, table.network_gb_s_per_node, _link(table, gpu))
    overrides = {key: getattr(table, key) for key in _AS_IN_FABRIC}
    overrides["domain"] = table.nvlink_domain
    if table.nics_per_gpu or table.nic_gb_s:
        if table.network_gb_s_per_node:
            raise InputError(
                "cluster gives the network twice. Keep network_gb_s_per_node, or nics_per_gpu and nic_gb_s."
            )
        nic_gb_s = table.nic_gb_s or fabric.network_gb_s_per_node / fabric.gpus_per_node
        nics_per_gpu = table.nics_per_gpu or 1
        overrides["network_gb_s_per_node"] = nic_gb_s * nics_per_gpu * fabric.gpus_per_node
    return replace(fabric, **{key: value for key, value in overrides.items() if value is not None})


def _link(table: _Table, gpu: Gpu) -> str | None:
    link = table.link
    if link is None and table.nvlink_domain:
        link = "switch"
    if link in ("switch", "mesh") and not (gpu.nvlink_gb_s or table.link_gb_s):
        raise InputError(f"The {gpu.name} has no NVLink. Remove cluster.link and nvlink_domain, or give link_gb_s.")
    if link == "pcie" and table.nvlink_domain:
        raise InputError('cluster.nvlink_domain is for NVLink, and link is "pcie". Remove one of the two.')
    return link


def _link_tests(given: object) -> list[LinkTest]:
    """The measurements in one entry of `nccl_logs`, which is a table or just a path."""
    if isinstance(given, str | PathLike):
        given = {"path": given}
    log = keys.read(_Log, "cluster.nccl_logs", given)
    if log.collective is not None and log.collective not in COLLECTIVES:
        advice = suggestion(log.collective, COLLECTIVES)
        raise InputError(f"There is no collective named {shown(log.collective)}. {advice}")
    tests = read_nccl_tests(log.path, log.collective, log.gpus)
    return [test._replace(gpus_per_node=log.gpus_per_node or test.gpus_per_node) for test in tests]
