"""One stretch of a run, on its way from a profile to its time and memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from msgspec import structs

from kerbitat.errors import InputError
from kerbitat.gpus import Gpu
from kerbitat.prediction.largest_batch import largest_batch
from kerbitat.prediction.step_times import StepTimes, times_of
from kerbitat.record import Stretch
from kerbitat.simulate.expert_loops import with_expert_loops
from kerbitat.simulate.graph import WorkGraph
from kerbitat.simulate.lowering import graph_of
from kerbitat.simulate.memory.measured import with_peak_rescaled
from kerbitat.simulate.memory.peak import StepMemory
from kerbitat.simulate.pricing.pipeline import with_waits_for_other_stages
from kerbitat.simulate.pricing.priced import PricedStep
from kerbitat.simulate.pricing.step import price
from kerbitat.simulate.pricing.timing import price_timing
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.shapes import recorded_batch
from kerbitat.simulate.what_if.passes import apply_scenario


class Piece:
    """Each stage is worked out when it is first asked for."""

    def __init__(self, stretch: Stretch, gpus: list[Gpu], scenario: Scenario, peers: Sequence["Piece"] = ()) -> None:
        """`gpus` are one group of `split_by_grouped_kernels`.

        `peers` are the same stretch on the other stages of a pipeline.
        """
        self.kind = stretch.kind
        self.every_steps = stretch.every_steps
        self.profile = stretch.profile
        self._gpus = gpus
        self._peers = peers
        self._scenario = scenario
        self._memory_by_batch: dict[int, StepMemory] = {}

    @cached_property
    def recorded_batch(self) -> int | None:
        return self._scenario.recorded_batch or recorded_batch(self.profile)

    @property
    def batch_ratio(self) -> float:
        """Of the scenario's batch to the recorded one."""
        wanted = self._scenario.batch
        return wanted / self.recorded_batch if wanted and self.recorded_batch else 1.0

    @property
    def _is_only_timed(self) -> bool:
        return self.profile.origin != "dry" and not self.profile.kernels

    def _graph_for(self, scenario: Scenario) -> WorkGraph:
        graph = graph_of(self.profile, scenario.step, scenario.device)
        if scenario.recorded_batch:
            graph = replace(graph, batch=scenario.recorded_batch)
        elif scenario.batch and not graph.batch:
            graph = replace(graph, batch=self.recorded_batch, is_batch_read=True)
        return apply_scenario(graph, scenario)

    @cached_property
    def graph(self) -> WorkGraph:
        if self._is_only_timed and self.profile.step_ms and (self.batch_ratio != 1 or self._scenario.precision):
            raise InputError(
                "The profile holds a timing but no ops, so its batch and precision cannot be changed. Use a dry run."
            )
        return self._graph_for(self._scenario)

    @cached_property
    def priced(self) -> PricedStep:
        if self._is_only_timed:
            return price_timing(self.profile, self.graph, self._gpus)
        priced = price(with_expert_loops(self.graph, self._gpus[0]), self._gpus, self._scenario)
        if not self._peers:
            return priced
        rank = self.profile.rank or 0
        stages = {peer.profile.rank or 0: peer.priced for peer in self._peers} | {rank: priced}
        return with_waits_for_other_stages(stages, rank)

    @cached_property
    def times(self) -> StepTimes | None:
        """None if it launches nothing."""
        try:
            return times_of(self.priced)
        except InputError:
            return None

    @cached_property
    def memory(self) -> StepMemory:
        return StepMemory(self.graph)

    def largest_batch(self, gpu: Gpu) -> int | None:
        def spare_bytes_at(batch: int) -> int | None:
            use = self._memory_at(batch).on(gpu)
            return use.spare_bytes if use else None

        return largest_batch(spare_bytes_at, self.recorded_batch) if self.recorded_batch else None

    def _memory_at(self, batch: int) -> StepMemory:
        if batch not in self._memory_by_batch:
            self._memory_by_batch[batch] = StepMemory(self._memory_graph_at(batch))
        return self._memory_by_batch[batch]

    def _memory_graph_at(self, batch: int) -> WorkGraph:
        graph = self._graph_at_recorded_batch
        if graph.is_peak_measured and self.recorded_batch:  # Its nodes have no bearing on it, and may be very many.
            return with_peak_rescaled(graph, activations=batch / self.recorded_batch)
        return self._graph_for(structs.replace(self._scenario, batch=batch)) if graph.allocations else graph

    @cached_property
    def _graph_at_recorded_batch(self) -> WorkGraph:
        return self._graph_for(structs.replace(self._scenario, batch=None)) if self._scenario.batch else self.graph
