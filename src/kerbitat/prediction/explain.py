"""What limits a step, and what would help, in plain words."""

from kerbitat.prediction.results import Prediction, StretchTime
from kerbitat.record import Watched

_NOTABLE = 0.15  # of the step
_NOTABLE_SETUP_MS = 10_000.0
_STRETCHES = {
    "setup": "set-up",
    "warm_up": "the first steps",
    "short_batch": "a short last batch",
    "validation": "validation",
    "after_loop": "what follows the loop",
}


def _share(part: float) -> str:
    return f"{100 * part:.0f}%"


def duration(ms: float) -> str:
    if ms >= 999.5:
        return f"{ms / 1e3:,.1f} s"
    return f"{ms:.3g} ms" if ms >= 0.1 else f"{1e3 * ms:.2g} µs" if ms < 0.01 else f"{1e3 * ms:.0f} µs"


def explanation(p: Prediction, launches: int, idle_ms: float, host_weight: float, graphed: bool) -> list[str]:
    """`idle_ms` is the host's time outside launching; `host_weight` how far the step follows the host's speed."""
    share = {bound: ms / p.step_ms for bound, ms in p.ms_by_bound.items()}
    lines = []
    if host_weight > 0.85 or (p.bound == "host" and share["host"] > 0.3):
        lines.append(
            f"A faster GPU won't help{'' if host_weight > 0.85 else ' much'}: the host needs {duration(p.host_ms)} for "
            f"the step, and {p.gpu} works for {duration(p.gpu_busy_ms)} of it."
        )
    elif host_weight > 0.2:
        lines.append(
            f"A faster GPU would help little: the host's own work already takes {duration(p.host_ms)} of "
            f"{duration(p.step_ms)}."
        )
    if idle_ms > _NOTABLE * p.step_ms and host_weight > 0.1:
        lines.append(
            f"{duration(idle_ms)} of the host's time launches nothing, as when loading data or computing on the CPU. "
            "More loader workers or prefetching would hide it."
        )
    elif p.bound == "host" and not graphed:
        lines.append(
            f"The host launches {launches:,} kernel{'s' * (launches != 1)}, one every "
            f"{duration(p.host_ms / max(1, launches))}. A larger batch, CUDA graphs, torch.compile or a faster CPU "
            "would help."
        )
    if p.bound == "compute" and host_weight <= 0.2:
        lines.append(
            f"Arithmetic and kernel latency hold {_share(share['compute'])} of the step: more or faster SMs "
            "and tensor cores help most."
        )
    if p.bound == "memory" and host_weight <= 0.2:
        lines.append(
            f"Memory traffic holds {_share(share['memory'])} of the step: more bandwidth, "
            "fused kernels or a narrower type help most."
        )
    if share["transfer"] > _NOTABLE or p.bound == "transfer":
        lines.append(
            f"The GPU waits for copies over PCIe for {_share(share['transfer'])} of the step, which a faster GPU won't "
            "shorten. Pinned memory and copying on a second stream would hide them."
        )
    if share["communication"] > _NOTABLE or p.bound == "communication":
        lines.append(
            f"The GPUs wait for one another for {_share(share['communication'])} of the step, which a faster GPU won't "
            "shorten. Faster links or a larger batch on each GPU would."
        )
    return lines


def explain_run(p: Prediction, watched: Watched | None, kinds_of_step: int) -> list[str]:
    """What a dry run saw of a script beside its step."""
    lines = []
    if watched and kinds_of_step > 1:
        lines.append(f"The steps differ, so this is their mean. {watched.steps:,} were watched.")
    least_ms = {"setup": max(p.step_ms, _NOTABLE_SETUP_MS), "after_loop": p.step_ms}
    notable = [one for one in p.stretches if one.time_ms > least_ms.get(one.kind, 0.0)]
    if notable:
        lines.append(f"Not in the step, nor in the totals: {'; '.join(map(_stretch, notable))}.")
    if p.peak_in != "step":
        lines.append(f"The peak of memory comes in {_STRETCHES[p.peak_in]}, not in the step.")
    if p.script_ms is not None and watched:
        steps = f", with its {watched.steps:,} steps," if watched.steps > 1 else ""
        lines.append(f"The whole script{steps} keeps the GPU for {duration(p.script_ms)}.")
    return lines


def _stretch(one: StretchTime) -> str:
    often = "" if one.every_steps is None else f" every {one.every_steps:,.0f} steps".replace(" 1 steps", " step")
    return f"{_STRETCHES[one.kind]}, {duration(one.time_ms)}{often}"
