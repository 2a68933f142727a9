"""Observations as index tensors, and their predicted times through the product's own physics."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fit.observations import Observation, Run
from kerbitat.cost.model.anchoring import Anchor, anchor_to, anchored_times_us
from kerbitat.cost.model.groups import KERNEL_GROUPS, kernel_groups_of
from kerbitat.cost.model.hardware import PRECISION_INDEX, Sheets, likeness, sheets_of, supply_of, traits_of
from kerbitat.cost.model.network import NETWORKS, corrections_of, feature_matrix, run_network
from kerbitat.cost.model.roofline import Counts, Demand, Limits, OpRooflines, Terms, demand_of, log_terms_of
from kerbitat.cost.model.smooth import Parameters
from kerbitat.cost.model.table import count_matrix
from kerbitat.gpus import Gpu
from kerbitat.ops import Part

Site = tuple[Gpu, str]  # a GPU, and the harness that timed it; "" is a PyTorch step as the product predicts it
Vocabulary = dict[str, dict[str, int]]


def floats(values: object) -> Tensor:
    return torch.as_tensor(np.asarray(values, dtype=np.float32))


def _indices(values: Sequence[int]) -> Tensor:
    return torch.as_tensor(np.asarray(values, dtype=np.int64))


class Sites:
    """Harnesses differ in clocks, libraries and cooling. What is peculiar to one is fitted, and then thrown away."""

    def __init__(self, sites: Sequence[Site], measured_traits: np.ndarray) -> None:
        gpus, self.harnesses = [gpu for gpu, _ in sites], sorted({harness for _, harness in sites} - {""})
        self.index = {site: i for i, site in enumerate(sites)}
        self.sheets = Sheets(*map(floats, sheets_of(gpus)))
        self.kin = floats([[group in kernel_groups_of(gpu) for group in KERNEL_GROUPS] for gpu in gpus])
        self.near = floats(likeness(traits_of(gpus), measured_traits))
        self.harness = floats([[harness == other for other in self.harnesses] for _, harness in sites])

    def own(self, parameters: Parameters) -> Tensor:
        own = (self.near * parameters["measured.factors"]).sum(1)
        if "harness.shared" not in parameters:
            return own
        return (
            own + self.harness @ parameters["harness.shared"] + self.harness.sum(1)[:, None] * parameters["harness.own"]
        )


class Outcome(NamedTuple):
    errors: Tensor  # the logarithm of predicted over measured time
    launches: Tensor
    outputs: Tensor


def _summing(owner: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    return lambda values: values.new_zeros(count).index_add(0, owner, values)


def _keeps_its_kernels(run: Run, gpu: Gpu) -> bool:
    same = run.anchor is not None and run.anchor.gpu.compute_capability == gpu.compute_capability
    return same or run.parts[0].network == "kernel"


class Batch:
    """The ops that were observed come first, and after them their anchors."""

    def __init__(
        self, observations: Sequence[Observation], harness: Callable[[str], str], sites: Sites, names: Vocabulary
    ) -> None:
        runs = [(i, o, run) for i, o in enumerate(observations) for run in o.runs if run.parts]
        ops = [(run.parts, sites.index[o.gpu, harness(o.dataset)]) for _, o, run in runs]
        anchors: dict[tuple[Gpu, tuple[Part, ...], float], int] = {}
        chosen = [anchors.setdefault(run.anchor, len(anchors)) + 1 if run.anchor else 0 for _, _, run in runs]
        self.targets, self.anchors = len(ops), len(anchors)
        self.first_anchor_entry = sum(len(parts) for parts, _ in ops)
        ops += [(parts, sites.index[gpu, ""]) for gpu, parts, _ in anchors]
        entries = [(part, site, op) for op, (parts, site) in enumerate(ops) for part in parts]
        parts = sorted(dict.fromkeys(part for part, _, _ in entries), key=lambda part: NETWORKS.index(part.network))
        rows = {part: row for row, part in enumerate(parts)}
        by_network = {name: [part for part in parts if part.network == name] for name in NETWORKS}
        self.features = {name: floats(feature_matrix(own, names[name])) for name, own in by_network.items() if own}
        self.row = _indices([rows[part] for part, _, _ in entries])
        self.site, self.op = (_indices([entry[i] for entry in entries]) for i in (1, 2))
        self.loads = floats(count_matrix(parts))[self.row]
        self.network = _indices([NETWORKS.index(part.network) for part in parts])[self.row]
        self.precision = _indices([PRECISION_INDEX[part.precision] for part in parts])[self.row]
        self.op_network = _indices([NETWORKS.index(parts[0].network) for parts, _ in ops])
        self.anchor, self.measured = _indices(chosen), floats([time for _, _, time in anchors]).log()
        self.whole = torch.tensor([_keeps_its_kernels(run, o.gpu) for _, o, run in runs])
        self.observation, self.times = _indices([i for i, _, _ in runs]), floats([run.times for _, _, run in runs])
        self.time, self.fixed, self.weight, self.launches = floats(
            [(o.time_us, o.fixed_us, o.weight, o.launches) for o in observations]
        ).T

    def _parts(self, terms: Terms, demand: Demand, entries: slice, first: int, count: int) -> OpRooflines:
        owner = self.op[entries] - first
        return OpRooflines(
            Terms(*(t[entries] for t in terms)), Demand(*(d[entries] for d in demand)), owner, _summing(owner, count)
        )

    def predict(self, parameters: Parameters, sites: Sites) -> Outcome:
        distinct = torch.cat(
            [run_network(parameters, name, features, torch) for name, features in self.features.items()]
        )
        outputs = distinct.index_select(0, self.row)
        table = torch.einsum("gk,knso->gnso", sites.kin, parameters["shifts"]).flatten(0, 1)
        table = table.index_select(0, self.site * len(NETWORKS) + self.network)
        limits = Limits(*parameters["limits"].index_select(0, self.network).T)
        demand = demand_of(Counts(*self.loads.T), corrections_of(outputs, table, torch), limits, torch)
        supply = supply_of(
            parameters, sites.sheets, sites.own(parameters), self.site, self.precision, self.network, torch
        )
        terms, cut = log_terms_of(demand, supply, torch), self.first_anchor_entry
        target = self._parts(terms, demand, slice(cut), 0, self.targets)
        if self.anchors:
            source = self._parts(terms, demand, slice(cut, None), self.targets, self.anchors)
            nudges, factor = anchor_to(
                source, self.measured, parameters["anchor.doubt"][self.op_network[self.targets :]], torch
            )
            *nudges, factor = (torch.cat([x.new_zeros(1), x]).index_select(0, self.anchor) for x in (*nudges, factor))
            carried = parameters["anchor.carried"].index_select(0, self.op_network[: self.targets])
            times = anchored_times_us(
                target, Anchor(nudges, factor), torch.where(self.whole[:, None], 1.0, carried), torch
            )
        else:
            times = target.times_us(torch)
        total = _summing(self.observation, len(self.time))
        predicted = total(sum(times) * self.times) + self.fixed
        return Outcome((predicted / self.time).log(), total(target.sum_by_op(target.demand.launches)), distinct)
