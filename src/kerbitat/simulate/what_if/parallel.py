"""One GPU's step on several, by DDP or FSDP, and recorded collectives on the target's links."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kerbitat.cost.collectives import COLLECTIVES, Fabric, collective_us, fabric_of
from kerbitat.cost.costs import Floats
from kerbitat.record import Kernel
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE
from kerbitat.simulate.priced import PricedStep, uniform_costs, with_items
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.what_if.gradients import OPTIMIZER, Pass, exchanged_passes, phases_of

_BUCKET_BYTES, _FIRST_BUCKET_BYTES = 25 * 2**20, 2**20  # DistributedDataParallel's defaults
FSDP_UNITS = 24  # a model is taken to be wrapped in this many equal blocks
_COPY_EFFICIENCY = 0.75  # of DRAM's peak


class Exchange(NamedTuple):
    collective: str
    nbytes: float
    after: int  # the item that it waits for; -1: none
    needed_by: int  # the item that waits for it, which may be one past the last


def on_several_gpus(priced: PricedStep, kernels: list[Kernel], scenario: Scenario) -> tuple[PricedStep, float]:
    """The step with its communication, and the bytes of gradients that were sharded or exchanged for it."""
    recorded = np.flatnonzero(priced.schedule.lane == COMMUNICATION).tolist() if kernels else []
    if scenario.gpus == 1 and not recorded:
        return priced, 0.0
    fabrics = [fabric_of(gpu, scenario.gpus_per_node, scenario.network_gb_s_per_node) for gpu in priced.gpus]
    if recorded:
        return _repriced(priced, {item: kernels[item] for item in recorded}, fabrics, scenario), 0.0
    passes = exchanged_passes(priced)
    if not passes:
        return priced.noting(
            explanation=f"No backward pass was found, so each of the {scenario.gpus} GPUs runs the step alone."
        ), 0.0
    sharded = scenario.parallel == "fsdp"
    exchanges = [exchange for one in passes for exchange in (_fsdp if sharded else _ddp)(one)]
    priced = _with_copies(_shard_optimizer(priced, scenario.gpus) if sharded else priced, exchanges)
    time_us = np.zeros((len(fabrics), len(exchanges)))
    for collective in {exchange.collective for exchange in exchanges}:
        which = [i for i, exchange in enumerate(exchanges) if exchange.collective == collective]
        sizes = [exchanges[i].nbytes for i in which]
        time_us[:, which] = [collective_us(collective, sizes, scenario.gpus, fabric) for fabric in fabrics]
    nbytes = float(sum(one.nbytes.sum() for one in passes))
    how = "FSDP gathers each block's weights and scatters its gradients" if sharded else "DDP sums the gradients"
    priced = _doubted(_inserted(priced, exchanges, time_us), time_us.sum(axis=1), fabrics).noting(
        explanation=f"Each of the {scenario.gpus} GPUs runs the whole batch. {how} "
        f"({nbytes / 1e6:,.0f} MB) while the GPUs compute."
    )
    return priced, nbytes


def _buckets(one: Pass, first_bytes: float, later_bytes: float) -> list[tuple[int, float]]:
    buckets: list[tuple[int, float]] = []
    held = 0.0
    for ready, nbytes in zip(one.ready.tolist(), one.nbytes.tolist(), strict=True):
        held += nbytes
        if held >= (later_bytes if buckets else first_bytes):
            buckets.append((ready, held))
            held = 0.0
    return [*buckets, (one.last, held)] if held else buckets


def _ddp(one: Pass) -> list[Exchange]:
    return [
        Exchange("all_reduce", nbytes, ready, one.last + 1)
        for ready, nbytes in _buckets(one, _FIRST_BUCKET_BYTES, _BUCKET_BYTES)
    ]


def _fsdp(one: Pass) -> list[Exchange]:
    """Each block's weights are fetched while the block before it computes, in the forward and the backward pass."""
    unit_bytes = max(one.nbytes.sum() / FSDP_UNITS, _FIRST_BUCKET_BYTES)
    units = _buckets(one, unit_bytes, unit_bytes)
    backward = [one.first, *(min(ready + 1, one.last) for ready, _ in units[:-1])]
    # The forward pass meets the blocks in reverse, each for the same share of its items.
    remaining = [(one.last - ready) / (one.last + 1 - one.first) for ready, _ in reversed(units)]
    forward = [one.forward + int(share * (one.first - one.forward)) for share in remaining]
    starts, sizes = [*forward, *backward], [nbytes for _, nbytes in (*reversed(units), *units)]
    gathers = [
        Exchange("all_gather", nbytes, previous - 1, start)
        for nbytes, previous, start in zip(sizes, [one.forward, *starts], starts, strict=False)
    ]
    return gathers + [Exchange("reduce_scatter", nbytes, ready, one.last + 1) for ready, nbytes in units]


def _shard_optimizer(priced: PricedStep, gpus: int) -> PricedStep:
    return priced.with_costs(time_us=priced.costs.time_us / np.where(phases_of(priced) == OPTIMIZER, gpus, 1))


def _with_copies(priced: PricedStep, exchanges: list[Exchange]) -> PricedStep:
    """Tensors are copied into a collective's buffer or out of it; under DDP both."""
    passes = [4 if exchange.collective == "all_reduce" else 2 for exchange in exchanges]
    items = [max(0, exchange.after) for exchange in exchanges]
    moved = np.bincount(items, np.multiply(passes, [exchange.nbytes for exchange in exchanges]), len(priced.schedule))
    bytes_per_us = np.array([[1e3 * _COPY_EFFICIENCY * gpu.bandwidth_gb_s] for gpu in priced.gpus])
    return priced.with_costs(time_us=priced.costs.time_us + moved / bytes_per_us)


def _inserted(priced: PricedStep, exchanges: list[Exchange], time_us: Floats) -> PricedStep:
    old, order = priced.schedule, sorted(range(len(exchanges)), key=lambda i: exchanges[i].after)
    exchanges = [exchanges[i] for i in order]
    before = np.array([exchange.after + 1 for exchange in exchanges])
    moved = (np.arange(len(old) + 1) + np.searchsorted(before, np.arange(len(old) + 1), side="right")).tolist()
    after = {moved[item]: [moved[other] for other in awaited] for item, awaited in old.after.items()}
    for number, exchange in enumerate(exchanges):
        item = exchange.after + 1 + number
        if exchange.after >= 0:
            after[item] = [moved[exchange.after]]
        if exchange.after < exchange.needed_by < len(old):
            after.setdefault(moved[exchange.needed_by], []).append(item)
    waits = [wait._replace(before=moved[wait.before], items=[moved[item] for item in wait.items]) for wait in old.waits]
    schedule = replace(
        old,
        issue_us=np.insert(old.issue_us, before, np.append(0.0, old.issue_us)[before]),
        gap_us=np.insert(old.gap_us, before, 0.0),
        stream=np.insert(old.stream, before, old.stream.max() + 1),
        lane=np.insert(old.lane, before, COMMUNICATION),
        slots=np.insert(old.slots, before, 1.0),
        after=after,
        waits=waits,
    )
    names = [f"nccl:{exchange.collective}" for exchange in exchanges]
    return replace(
        priced,
        schedule=schedule,
        costs=with_items(priced.costs, before, uniform_costs(time_us[:, order], "communication", "modelled")),
        op=np.insert(priced.op, before, -1),
        label=np.insert(np.array(priced.label, object), before, names).tolist(),
        recorded_us=None if priced.recorded_us is None else np.insert(priced.recorded_us, before, 0.0),
    )


def _repriced(priced: PricedStep, kernels: dict[int, Kernel], fabrics: list[Fabric], scenario: Scenario) -> PricedStep:
    """What a recorded collective took beyond its transfer was a wait for other ranks, which scales like compute."""
    assert priced.source is not None and priced.recorded_us is not None
    items, time_us, computes = np.array(list(kernels)), priced.costs.time_us.copy(), priced.schedule.lane == COMPUTE
    world = max(2, priced.profile.world_size, *(kernel.group_size for kernel in kernels.values()))
    groups = np.array([kernel.group_size or world for kernel in kernels.values()])
    regrouped = np.where(groups == world, scenario.gpus, groups) if scenario.gpus > 1 else groups
    sizes = np.array([kernel.nbytes or _BUCKET_BYTES for kernel in kernels.values()], float)
    names = np.array(
        [kernel.collective if kernel.collective in COLLECTIVES else "all_reduce" for kernel in kernels.values()]
    )

    def transfer_us(fabric: Fabric, gpus: np.ndarray) -> Floats:
        found = np.zeros(len(items))
        for name in set(names.tolist()):
            found[names == name] = collective_us(name, sizes[names == name], gpus[names == name], fabric)
        return np.maximum(found, 1.0)

    recorded_us, here_us = priced.recorded_us[items], transfer_us(fabric_of(priced.source), groups)
    moving_us = np.where(
        [kernel.nbytes > 0 for kernel in kernels.values()], np.minimum(recorded_us, here_us), recorded_us
    )
    slowdown = (time_us[:, computes].sum(axis=1) + 1e-9) / (priced.recorded_us[computes].sum() + 1e-9)
    for index, fabric in enumerate(fabrics):
        time_us[index, items] = (
            moving_us * transfer_us(fabric, regrouped) / here_us + (recorded_us - moving_us) * slowdown[index]
        )
    changed_us = np.abs(time_us[:, items] - recorded_us).sum(axis=1)
    return _doubted(priced.with_costs(time_us=time_us), changed_us, fabrics).noting(
        explanation=f"The {len(items):,} recorded collectives are repriced for "
        f"{scenario.gpus if scenario.gpus > 1 else world} "
        "GPUs on the links that the target is usually sold with.",
        warning="The recording is already distributed, and keeps its own kind of parallelism."
        if scenario.gpus > 1
        else "",
    )


def _doubted(priced: PricedStep, modelled_us: Floats, fabrics: list[Fabric]) -> PricedStep:
    share = np.minimum(1.0, modelled_us / priced.costs.time_us.sum(axis=1))
    return replace(priced, device_sigma=np.hypot(priced.device_sigma, share * [fabric.sigma for fabric in fabrics]))
