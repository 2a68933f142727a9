"""From any profile to the work graph of its step."""

from dataclasses import replace

from msgspec import structs

from kerbitat.errors import InputError
from kerbitat.record import Profile
from kerbitat.simulate.from_dry_run import graph_of_dry_run
from kerbitat.simulate.from_trace.lowering import graph_of_trace
from kerbitat.simulate.graph import WorkGraph
from kerbitat.simulate.memory.measured import with_measured_peak
from kerbitat.simulate.shapes import weight_shapes


def graph_of(profile: Profile, step: int | str | None = None, device: int | None = None) -> WorkGraph:
    """Kept with the profile for as long as none of its fields is set anew, so that a further prediction is quick."""
    fields = structs.astuple(profile)
    fields_then, graphs = profile.__dict__.get("graphs", ((), {}))
    if len(fields_then) != len(fields) or any(then is not now for then, now in zip(fields_then, fields, strict=True)):
        graphs = {}
        profile.__dict__["graphs"] = fields, graphs
    if (step, device) not in graphs:
        graphs[step, device] = _lowered(profile, step, device)
    return graphs[step, device]


def _lowered(profile: Profile, step: int | str | None, device: int | None) -> WorkGraph:
    if profile.origin == "dry":
        graph = graph_of_dry_run(profile)
    elif profile.kernels:
        graph = graph_of_trace(profile, step, device)
    elif profile.step_ms:
        graph = WorkGraph(nodes=[], settings=profile.settings)
    else:
        raise InputError(
            "The profile holds no GPU work, so there is nothing to predict. Record the step with `kerbitat profile`, "
            "or give torch.profiler activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]."
        )
    graph = replace(graph, batch=profile.batch, weight_shapes=weight_shapes(profile))
    if profile.allocations or profile.peak_memory_bytes is None:
        return graph
    return with_measured_peak(graph, profile.peak_memory_bytes, profile.resident_bytes)
