"""A step at another batch size, in another precision, or replayed from a CUDA graph."""

from dataclasses import replace
from functools import cache, cached_property

import numpy as np
from msgspec import structs

from kerbitat.cost import price_calls
from kerbitat.cost.from_kernels import WhatIf
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu
from kerbitat.record import Call, Kernel, Profile
from kerbitat.simulate.constants import fitted
from kerbitat.simulate.engine import COMMUNICATION, COMPUTE
from kerbitat.simulate.host import GRAPH_GAP_US, GRAPH_LAUNCH_US
from kerbitat.simulate.memory.peak import MemoryUse, peak_memory
from kerbitat.simulate.priced import PricedStep
from kerbitat.simulate.scenario import Scenario
from kerbitat.simulate.what_if.batch import Rebatch, recorded_batch, weight_shapes
from kerbitat.simulate.what_if.gradients import BACKWARD, phases_of
from kerbitat.simulate.what_if.precision import Retype, settings_for

_FIXED_US = 2.0  # of a kernel's time does not shrink with the batch
# Log-scale errors of device time, against real runs (docs/choosing.md).
_SIGMA_PER_DOUBLING = 0.035
_SIGMA_OF_PRECISION = 0.13
_HOST_SIGMA = 0.07  # libraries take other paths for other shapes and types


class Change:
    """How the batch and precision asked for differ from the recorded ones. False if they do not."""

    def __init__(self, profile: Profile, scenario: Scenario) -> None:
        self.profile, self.precision = profile, scenario.precision
        self.old = scenario.recorded_batch or (recorded_batch(profile) if scenario.batch else profile.batch)
        self._guessed = not (scenario.recorded_batch or profile.batch)
        self.new = scenario.batch or self.old
        if scenario.batch and not self.old:
            raise InputError("The recording does not show its batch size. State it with --recorded-batch.")
        if self.precision and not any(t.dtype for call in profile.calls for held in call.tensors for t in held):
            raise InputError(
                "Another precision needs the ops' shapes and types. Record with record_shapes=True, or use a dry run."
            )
        self.ratio = self.new / self.old if self.new and self.old else 1.0
        weights = weight_shapes(profile) if self else set()
        self._rebatch = cache(Rebatch(weights, self.old or 1, self.new or 1)) if self.ratio != 1 else None
        self._retype = Retype(profile, weights, self.precision) if self.precision else None
        self.rewrite = cache(self._rewrite)

    def __bool__(self) -> bool:
        return self.ratio != 1 or self.precision is not None

    def _rewrite(self, call: Call) -> Call:
        return self._rebatched(self._retype(call) if self._retype else call)

    def _rebatched(self, call: Call) -> Call:
        return self._rebatch(call) if self._rebatch else call

    def pricing(self, kernels: list[Kernel]) -> WhatIf | None:
        if not self:
            return None
        profile = self.profile
        calls = [self.rewrite(profile.calls[profile.ops[one.op].call]) if one.op >= 0 else None for one in kernels]
        return WhatIf(calls, settings_for(self.precision, profile.settings) if self.precision else profile.settings)

    def applied_to(self, profile: Profile) -> Profile:
        """A dry run as it would have been recorded."""
        if not self:
            return profile
        calls = [self.rewrite(call) for call in profile.calls]
        settings = settings_for(self.precision, profile.settings) if self.precision else profile.settings
        return structs.replace(profile, calls=calls, settings=settings)

    def memory(self, gpu: Gpu, batch_scale: float) -> MemoryUse | None:
        return peak_memory(self._stored, gpu, batch_scale, None if self._stored.allocations else self.precision)

    @cached_property
    def _stored(self) -> Profile:
        """The profile whose memory is that of the new precision, at the recorded batch."""
        profile, retype = self.profile, self._retype
        if retype and profile.allocations:
            calls = [retype(call) for call in profile.calls]
            return structs.replace(profile, calls=calls, allocations=retype.allocations(profile))
        if retype and retype.widens_weights and profile.peak_memory_bytes and profile.resident_bytes:
            peak, resident = profile.peak_memory_bytes, profile.resident_bytes
            return structs.replace(profile, peak_memory_bytes=peak + resident, resident_bytes=2 * resident)
        return profile

    def finish(self, priced: PricedStep) -> PricedStep:
        """Add what rewritten shapes do not carry: kernels without shapes, casts, and the doubt about it all."""
        if not self:
            return priced
        sigma = _SIGMA_PER_DOUBLING * abs(np.log2(self.ratio))
        if self.ratio != 1:
            read = ", as read from the shapes (--recorded-batch corrects it)," if self._guessed else ""
            priced = priced.noting(explanation=f"The batch is changed from {self.old}{read} to {self.new}.")
            if self.profile.origin != "dry":
                priced = self._rebatch_shapeless(priced)
        if self._retype:
            priced = self._recast(priced, self._retype)
            sigma = np.hypot(
                sigma, _SIGMA_OF_PRECISION if self._retype.adds_autocast or self._retype.drops_autocast else 0.03
            )
            how = {"fp32": "plain fp32", "tf32": "fp32 with TF32 matrix products"}.get(
                self.precision or "", f"autocast to {self.precision}"
            )
            priced = priced.noting(
                explanation=f"The precision is changed to {how}, by rewriting the types of the recorded ops."
            )
        host_sigma = np.hypot(priced.host_sigma, _HOST_SIGMA)
        return replace(priced, device_sigma=np.hypot(priced.device_sigma, sigma), host_sigma=host_sigma)

    def _rebatch_shapeless(self, priced: PricedStep) -> PricedStep:
        profile, costs = self.profile, priced.costs
        grows = np.ones(len(priced.op), bool)
        for item, index in enumerate(priced.op.tolist()):
            if index >= 0:
                op = profile.ops[index]
                call = profile.calls[op.call]
                if any(call.tensors):
                    repriced = costs.nbytes[item] > 0 and priced.schedule.lane[item] == COMPUTE
                    grows[item] = not repriced and self._rebatched(call) != call
                else:
                    grows[item] = op.phase != "optimizer"
        grows &= (priced.schedule.lane != COMMUNICATION) & ~np.array(
            ["multi_tensor_apply" in name for name in priced.label]
        )
        fixed_us = np.minimum(costs.time_us, _FIXED_US)
        time_us = np.where(grows, fixed_us + (costs.time_us - fixed_us) * self.ratio, costs.time_us)
        share = float(time_us[0, grows].sum() / time_us[0].sum())
        if share > 0.2:
            priced = priced.noting(
                warning="Many kernels have no shapes: their time is taken to grow in proportion to the batch."
            )
        return replace(priced.with_costs(time_us=time_us), device_sigma=np.hypot(priced.device_sigma, 0.1 * share))

    def _recast(self, priced: PricedStep, retype: Retype) -> PricedStep:
        """Autocast's own casts are charged to the op that needs them, on the device and on the host."""
        profile, costs = self.profile, priced.costs
        casts_of, removes = cache(retype.casts), cache(retype.removes)
        casts: list[Call] = []
        owners, removed = [], np.zeros(len(priced.op), bool)
        seen = {-1}
        for item, index in enumerate(priced.op.tolist()):
            if index >= 0:
                op = profile.ops[index]
                removed[item] = removes(profile.calls[op.call])
                added = [] if index in seen else casts_of(profile.calls[op.call], op.phase)
                seen.add(index)
                casts += map(self._rebatched, added)
                owners += [item] * len(added)
        time_us, launches = costs.time_us * ~removed, costs.launches * ~removed
        if casts:
            np.add.at(time_us.T, owners, price_calls(casts, priced.gpus).time_us.T)
            np.add.at(launches.T, owners, 1.0)
        # Autograd undoes each cast of the forward pass, also those of biases, which no backward op shows.
        host_us, phases = fitted().op_host_us, phases_of(priced)
        undo_us = host_us["tracked"] + host_us["cast_backward"] if (phases == BACKWARD).any() else 0.0
        more = np.bincount(owners, minlength=len(removed)) * (phases != BACKWARD) * (host_us["cast"] + undo_us)
        schedule = priced.schedule.with_host_added(more - removed * host_us["cast"])
        return replace(priced.with_costs(time_us=time_us, launches=launches), schedule=schedule)


def with_cuda_graph(priced: PricedStep) -> PricedStep:
    """One launch replays all kernels. The host keeps only the work that was not launching, such as loading data."""
    schedule, host_us = priced.schedule, priced.idle_us + GRAPH_LAUNCH_US
    inside = [wait for wait in schedule.waits if 0.05 * len(schedule) < wait.before < 0.95 * len(schedule)]
    schedule = replace(
        schedule,
        issue_us=np.full(len(schedule), host_us),
        host_us=host_us,
        gap_us=np.minimum(schedule.gap_us, GRAPH_GAP_US),
        slots=np.zeros(len(schedule)),
        waits=[wait._replace(at_us=0.0) for wait in schedule.waits if wait.before >= 0.95 * len(schedule)],
    )
    warning = (
        f"The host waits for the GPU {len(inside)} time{'s' * (len(inside) > 1)} in the middle of the step, as .item() "
        "does. A CUDA graph cannot hold such a wait: this time assumes that they are removed first."
    )
    return replace(priced, schedule=schedule, device_sigma=np.hypot(priced.device_sigma, 0.03)).noting(
        explanation="The step is taken to be replayed from one CUDA graph, which needs fixed shapes.",
        warning=warning if inside else "",
    )
