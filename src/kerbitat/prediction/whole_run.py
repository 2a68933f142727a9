"""All that a profile holds, on the target GPUs: its usual step, and the other stretches of a script's run."""

from dataclasses import replace
from functools import cached_property
from typing import get_args

from msgspec import structs

from kerbitat.cost.costs import Floats
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu
from kerbitat.prediction.breakdown import breakdown_of, mean_breakdown
from kerbitat.prediction.results import Breakdown, StretchTime
from kerbitat.prediction.step_times import StepTimes, times_of, weighted_sum
from kerbitat.record import Profile, Stretch
from kerbitat.record.profile import StretchKind
from kerbitat.simulate.from_trace.baseline import baseline_of
from kerbitat.simulate.memory.footprint import Footprint, Memory
from kerbitat.simulate.memory.peak import storage_peak_bytes
from kerbitat.simulate.priced import PricedStep
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.sources import price_step
from kerbitat.simulate.what_if.batch import recorded_batch
from kerbitat.simulate.what_if.change import Change, with_cuda_graph
from kerbitat.simulate.what_if.parallel import on_several_gpus

_TRAINING: tuple[StretchKind, ...] = ("step", "warm_up", "short_batch")  # These run the same ops as the usual step.
_REPORTED: tuple[StretchKind, ...] = ("setup", "short_batch", "validation", "after_loop")


class Piece:
    """One stretch as the scenario has it. It is priced when its time is first asked for."""

    def __init__(self, stretch: Stretch, gpus: list[Gpu], scenario: Scenario) -> None:
        self.kind, self.every_steps = stretch.kind, stretch.every_steps
        self.profile = stretch.profile
        self.change = Change(stretch.profile, scenario)
        self._gpus, self._scenario = gpus, scenario

    @cached_property
    def priced_and_gradient_bytes(self) -> tuple[PricedStep, float]:
        profile, scenario, change = self.profile, self._scenario, self.change
        priced = change.finish(price_step(profile, self._gpus, scenario, change))
        if scenario.cuda_graphs and self.kind in _TRAINING:
            priced = with_cuda_graph(priced)
        if scenario.host_speed != 1:
            schedule = priced.schedule.with_host_scaled(1 / scenario.host_speed)
            priced = replace(priced, schedule=schedule, idle_us=priced.idle_us / scenario.host_speed)
        kernels = baseline_of(profile, scenario.step, scenario.device).replay.step.kernels if profile.kernels else []
        return on_several_gpus(priced, kernels, scenario)

    @property
    def priced(self) -> PricedStep:
        return self.priced_and_gradient_bytes[0]

    @cached_property
    def times(self) -> StepTimes | None:
        """None if it launches nothing."""
        try:
            return times_of(self.priced)
        except InputError:
            return None


class WholeRun:
    def __init__(self, profile: Profile, gpus: list[Gpu], scenario: Scenario) -> None:
        self.profile, self.gpus = profile, gpus
        self.usual = Piece(Stretch(kind="step", profile=profile), gpus, scenario)
        _, gradient_bytes = self.usual.priced_and_gradient_bytes
        self._recorded_batch = scenario.recorded_batch or (recorded_batch(profile) if profile.stretches else None)
        self._pieces = [self.usual, *(Piece(one, gpus, self._for(one, scenario)) for one in profile.stretches)]
        self._footprints = {piece: Footprint(piece.change, scenario, gradient_bytes) for piece in self._fullest()}

    def _for(self, stretch: Stretch, scenario: Scenario) -> Scenario:
        """Set-up is the same at any batch and precision. The others grow as the usual step does."""
        if stretch.kind == "setup" or not any(call.tensors for call in stretch.profile.calls):
            return structs.replace(scenario, batch=None, precision=None)
        return structs.replace(scenario, recorded_batch=self._recorded_batch)

    def _fullest(self) -> list[Piece]:
        """The pieces that could decide the peak: replaying the allocator for all would take long."""
        if len(self._pieces) == 1:
            return self._pieces
        peaks = {piece: storage_peak_bytes(piece.profile) for piece in self._pieces}
        chosen = [self.usual]
        for kind in get_args(StretchKind):
            fullest = max(self._of_kind(kind), key=peaks.__getitem__, default=None)
            if fullest and peaks[fullest] > (peaks[self.usual] if kind in _TRAINING else 0):
                chosen.append(fullest)
        return chosen

    def _of_kind(self, kind: StretchKind) -> list[Piece]:
        return [piece for piece in self._pieces if piece.kind == kind]

    def _timed(self, kind: StretchKind) -> list[tuple[Piece, StepTimes]]:
        return [(piece, piece.times) for piece in self._of_kind(kind) if piece.profile.weight and piece.times]

    @cached_property
    def steps(self) -> list[Piece]:
        """Those that make up the mean step."""
        return [piece for piece, _ in self._timed("step")]

    def mean_times(self, kind: StretchKind) -> StepTimes | None:
        terms = [(piece.profile.weight, times) for piece, times in self._timed(kind)]
        return weighted_sum(terms) if terms else None

    def script_us(self) -> Floats | None:
        """The GPU work of the whole script, if it was watched to its end."""
        watched = self.profile.watched
        if watched is None or not watched.has_ended or watched.was_hurried:
            return None
        return weighted_sum([(piece.profile.count, piece.times) for piece in self._pieces if piece.times]).step_us

    def memories(self, gpu: Gpu) -> list[tuple[StretchKind, Memory]]:
        """The usual step's first."""
        found = ((piece.kind, footprint.on(gpu)) for piece, footprint in self._footprints.items())
        return [(kind, memory) for kind, memory in found if memory]

    def stretch_times(self, index: int) -> list[StretchTime]:
        peaks = {kind: memory.peak_bytes for kind, memory in self.memories(self.gpus[index])}
        return [
            StretchTime(
                kind=kind,
                time_ms=float(times.step_us[index]) / 1e3,
                every_steps=self._of_kind(kind)[0].every_steps,
                peak_memory_bytes=peaks.get(kind),
            )
            for kind in _REPORTED
            if (times := self.mean_times(kind))
        ]

    def largest_batch(self, gpu: Gpu) -> int | None:
        largest = self._footprints[self.usual].largest_batch(gpu)
        for piece, footprint in self._footprints.items():
            if piece is self.usual or not largest:
                continue
            if piece.kind == "setup":
                memory = footprint.on(gpu)
                largest = 0 if memory and memory.spare_bytes < 0 else largest
            elif (own := footprint.largest_batch(gpu)) is not None:
                largest = min(largest, own)
        return largest

    def breakdown(self, index: int) -> Breakdown:
        return mean_breakdown([(piece.profile.weight, breakdown_of(piece.priced, index)) for piece in self.steps])
