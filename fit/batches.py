"""Observations as index tensors, and their predicted times through the same roofline that kerbitat predicts with."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from fit.datasets import ON_OLD_KERNELS, PYTORCH_STEP, harness_of
from fit.observations import Anchor, Observation, Run
from kerbitat.cost.model import anchoring
from kerbitat.cost.model.groups import KERNEL_GROUPS, kernel_groups_of
from kerbitat.cost.model.hardware import PRECISION_INDEX, Sheets, likeness, sheets_of, supply_of, traits_of
from kerbitat.cost.model.network import NETWORKS, corrections_of, feature_matrix, run_network
from kerbitat.cost.model.roofline import Counts, Demand, Limits, OpRooflines, Terms, demand_of, log_terms_of
from kerbitat.cost.model.smooth import Parameters
from kerbitat.cost.model.table import count_matrix
from kerbitat.gpus import Gpu
from kerbitat.ops import Part

Vocabulary = dict[str, dict[str, int]]  # for each network, the column of each feature

_NO_ANCHOR = 0  # Anchors are numbered from 1.


def floats(values: object) -> Tensor:
    return torch.as_tensor(np.asarray(values, dtype=np.float32))


def _indices(values: Sequence[int]) -> Tensor:
    return torch.as_tensor(np.asarray(values, dtype=np.int64))


class Site(NamedTuple):
    """A GPU, and the harness that timed it."""

    gpu: Gpu
    harness: str
    sms: int = 0  # as in `Observation`

    @property
    def usable_gpu(self) -> Gpu:
        """With fewer SMs, it has less arithmetic, and still all of its power, L2 and bandwidth."""
        if not self.sms:
            return self.gpu
        peaks = [field for field in Gpu.__struct_fields__ if field.endswith("_tflops")]
        smaller = {peak: getattr(self.gpu, peak) * self.sms / self.gpu.sms for peak in peaks}
        return structs.replace(self.gpu, sms=self.sms, **smaller)


def _site_of(observation: Observation) -> Site:
    return Site(observation.gpu, harness_of(observation.dataset), observation.sms)


class Sites:
    """Harnesses differ in clocks, libraries and cooling. What is peculiar to one is fitted, and then thrown away."""

    def __init__(self, observations: Sequence[Observation], measured_traits: np.ndarray) -> None:
        observed = [_site_of(observation) for observation in observations]
        anchors = [run.anchor for observation in observations for run in observation.runs if run.anchor]
        anchored = [Site(anchor.gpu, PYTORCH_STEP) for anchor in anchors]
        sites = list(dict.fromkeys(observed + anchored))
        gpus = [site.gpu for site in sites]

        self.index = {site: number for number, site in enumerate(sites)}
        self.harnesses = sorted({site.harness for site in sites} - {PYTORCH_STEP})
        self.recipes = sorted({observation.recipe for observation in observations} - {""})

        # These have a row for each site.
        self.sheets = Sheets(*map(floats, sheets_of([site.usable_gpu for site in sites])))
        self.in_kernel_group = floats([[group in kernel_groups_of(gpu) for group in KERNEL_GROUPS] for gpu in gpus])
        self.likeness_to_measured = floats(likeness(traits_of(gpus), measured_traits))
        self.uses_harness = floats([[site.harness == harness for harness in self.harnesses] for site in sites])

    def log_factors(self, parameters: Parameters) -> Tensor:
        """[sites, FACTORS]: what sets each site apart from its GPU's spec sheet and groups."""
        of_gpu = (self.likeness_to_measured * parameters["measured.factors"]).sum(1)
        if "harness.shared" not in parameters:
            return of_gpu
        of_harness = self.uses_harness @ parameters["harness.shared"]
        has_harness = self.uses_harness.sum(1)[:, None]
        return of_gpu + of_harness + has_harness * parameters["harness.own"]


class Outcome(NamedTuple):
    log_errors: Tensor  # of each observation: predicted over measured time
    launches: Tensor  # of each observation
    network_outputs: Tensor  # of each distinct part


class _Op(NamedTuple):
    parts: tuple[Part, ...]
    site: int


class _Entry(NamedTuple):
    """One part of one op."""

    part: Part
    site: int
    op: int


class Batch:
    """Observations, flattened into ops and those into entries.

    The ops that were observed, the targets, come first. Their anchors follow.
    """

    def __init__(self, observations: Sequence[Observation], sites: Sites, vocabulary: Vocabulary) -> None:
        self.time_us = floats([observation.time_us for observation in observations])
        self.fixed_us = floats([observation.fixed_us for observation in observations])
        self.weight = floats([observation.weight for observation in observations])
        self.launches = floats([observation.launches for observation in observations])
        self.has_recipe = floats([[one.recipe == recipe for recipe in sites.recipes] for one in observations])

        runs: list[Run] = []
        targets: list[_Op] = []
        observation_of_target = []
        keeps_kernels = []
        for number, observation in enumerate(observations):
            site = sites.index[_site_of(observation)]
            for run in observation.runs:
                if run.parts:
                    runs.append(run)
                    targets.append(_Op(run.parts, site))
                    observation_of_target.append(number)
                    keeps_kernels.append(_keeps_its_kernels(run, observation.gpu))
        self.target_count = len(targets)
        self.observation_of_target = _indices(observation_of_target)
        self.keeps_kernels = torch.tensor(keeps_kernels)
        self.run_count = floats([run.times for run in runs])

        anchors: list[Anchor] = list(dict.fromkeys(run.anchor for run in runs if run.anchor))
        number_of_anchor = {anchor: number for number, anchor in enumerate(anchors, start=1)}
        self.anchor_count = len(anchors)
        self.anchor_of_target = _indices([number_of_anchor[run.anchor] if run.anchor else _NO_ANCHOR for run in runs])
        self.log_anchor_us = floats([anchor.time_us for anchor in anchors]).log()

        sources = [_Op(anchor.parts, sites.index[Site(anchor.gpu, PYTORCH_STEP)]) for anchor in anchors]
        self.first_anchor_entry = sum(len(op.parts) for op in targets)
        self._index_entries(targets + sources, vocabulary)
        is_old = [observations[number].dataset in ON_OLD_KERNELS for number in observation_of_target]
        self.is_old_entry = torch.tensor(is_old + [False] * len(sources))[self.op_of_entry]

    def _index_entries(self, ops: list[_Op], vocabulary: Vocabulary) -> None:
        """A network runs once for each distinct part. Those are sorted by network, so that their outputs line up."""
        entries = [_Entry(part, op.site, number) for number, op in enumerate(ops) for part in op.parts]
        parts = sorted(dict.fromkeys(entry.part for entry in entries), key=_network_number)
        number_of_part = {part: number for number, part in enumerate(parts)}

        self.features_by_network = {}
        for network in NETWORKS:
            if its_parts := [part for part in parts if part.network == network]:
                self.features_by_network[network] = floats(feature_matrix(its_parts, vocabulary[network]))

        self.part_of_entry = _indices([number_of_part[entry.part] for entry in entries])
        self.site_of_entry = _indices([entry.site for entry in entries])
        self.op_of_entry = _indices([entry.op for entry in entries])
        self.counts_of_entry = floats(count_matrix(parts))[self.part_of_entry]
        self.network_of_entry = _indices([_network_number(part) for part in parts])[self.part_of_entry]
        self.precision_of_entry = _indices([PRECISION_INDEX[part.precision] for part in parts])[self.part_of_entry]
        self.network_of_op = _indices([_network_number(op.parts[0]) for op in ops])

    def predict(self, parameters: Parameters, sites: Sites) -> Outcome:
        by_network = self.features_by_network.items()
        outputs = torch.cat([run_network(parameters, network, features, torch) for network, features in by_network])
        demand = self._demand(outputs, parameters, sites)
        supply = supply_of(
            parameters,
            sites.sheets,
            sites.log_factors(parameters),
            self.site_of_entry,
            self.precision_of_entry,
            self.network_of_entry,
            torch,
        )
        log_terms = log_terms_of(demand, supply, torch)

        target_entries = slice(self.first_anchor_entry)
        targets = self._rooflines(log_terms, demand, target_entries, first_op=0, op_count=self.target_count)
        if self.anchor_count:
            anchor_entries = slice(self.first_anchor_entry, None)
            sources = self._rooflines(log_terms, demand, anchor_entries, self.target_count, self.anchor_count)
            terms_us = self._anchored_times_us(targets, sources, parameters)
        else:
            terms_us = targets.times_us(torch)

        sum_by_observation = _sum_by(self.observation_of_target, len(self.time_us))
        predicted_us = sum_by_observation(sum(terms_us) * self.run_count) + self.fixed_us
        log_errors = (predicted_us / self.time_us).log()
        if "harness.recipes" in parameters:
            log_errors = log_errors + self.has_recipe @ parameters["harness.recipes"]
        return Outcome(
            log_errors=log_errors,
            launches=sum_by_observation(targets.sum_by_op(targets.demand.launches)),
            network_outputs=outputs,
        )

    def _demand(self, outputs_of_part: Tensor, parameters: Parameters, sites: Sites) -> Demand:
        outputs = outputs_of_part.index_select(0, self.part_of_entry)
        outputs = torch.where(self.is_old_entry[:, None], outputs.detach(), outputs)

        # A site's shifts are the sum of its kernel groups'. Axes: site, kernel group, network, summary, correction.
        shifts = torch.einsum("gk,knso->gnso", sites.in_kernel_group, parameters["shifts"])
        site_and_network = self.site_of_entry * len(NETWORKS) + self.network_of_entry
        shift_table = shifts.flatten(0, 1).index_select(0, site_and_network)

        limits = Limits(*parameters["limits"].index_select(0, self.network_of_entry).T)
        corrections = corrections_of(outputs, shift_table, torch)
        return demand_of(Counts(*self.counts_of_entry.T), corrections, limits, torch)

    def _rooflines(self, log_terms: Terms, demand: Demand, entries: slice, first_op: int, op_count: int) -> OpRooflines:
        op_of_part = self.op_of_entry[entries] - first_op
        return OpRooflines(
            log_terms=Terms(*(column[entries] for column in log_terms)),
            demand=Demand(*(column[entries] for column in demand)),
            op_of_part=op_of_part,
            sum_by_op=_sum_by(op_of_part, op_count),
        )

    def _anchored_times_us(self, targets: OpRooflines, sources: OpRooflines, parameters: Parameters) -> Terms:
        network_of_target = self.network_of_op[: self.target_count]
        network_of_source = self.network_of_op[self.target_count :]
        sigmas = parameters["anchor.doubt"][network_of_source]
        of_sources = anchoring.anchor_to(sources, self.log_anchor_us, sigmas, torch)
        of_targets = anchoring.Anchor(
            log_term_factors=[self._for_each_target(log_factor) for log_factor in of_sources.log_term_factors],
            log_rest_factor=self._for_each_target(of_sources.log_rest_factor),
        )

        carried = parameters["anchor.carried"].index_select(0, network_of_target)
        carried = torch.where(self.keeps_kernels[:, None], 1.0, carried)
        return anchoring.anchored_times_us(targets, of_targets, carried, torch)

    def _for_each_target(self, log_factor_of_anchor: Tensor) -> Tensor:
        without_anchor = log_factor_of_anchor.new_zeros(1)
        return torch.cat([without_anchor, log_factor_of_anchor]).index_select(0, self.anchor_of_target)


def _network_number(part: Part) -> int:
    return NETWORKS.index(part.network)


def _sum_by(group_of_value: Tensor, group_count: int) -> Callable[[Tensor], Tensor]:
    return lambda values: values.new_zeros(group_count).index_add(0, group_of_value, values)


def _keeps_its_kernels(run: Run, gpu: Gpu) -> bool:
    """Whether the GPU is taken to run the very kernels that the anchor timed."""
    same_architecture = run.anchor is not None and run.anchor.gpu.compute_capability == gpu.compute_capability
    return same_architecture or run.parts[0].network == "kernel"
