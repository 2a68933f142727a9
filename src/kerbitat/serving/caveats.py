"""What the reader of a serving estimate should know: its warnings, and the defaults that it took."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from kerbitat.common.wording import GIB
from kerbitat.errors import LayoutError
from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.serving.deployment import Deployment
from kerbitat.serving.formats import formats_of
from kerbitat.serving.layouts import replica_layouts
from kerbitat.serving.running import Run, lane_count
from kerbitat.serving.steady import Lane
from kerbitat.serving.uncertainty import unchecked_features

_NEAR_CAPACITY = 0.85  # chosen
_MOSTLY_IDLE = 0.1  # chosen
_OFTEN_PREEMPTED = 0.05  # chosen: preemptions for each request
_NARROWER_WEIGHTS = ("fp8", "int4")

DOES_NOT_FIT = NoticeKind(
    "serving_does_not_fit",
    Weight.CRITICAL,
    "{shortfall} The times are for one request at a time, as if there were room.",
)
BEYOND_CONTEXT = NoticeKind(
    "serving_beyond_context",
    Weight.CRITICAL,
    "A request of {tokens:,} tokens is longer than the {most:,} that the model's config allows, so the engine "
    "refuses it. Shorten it, or give the config a rope_scaling.",
)
IDLE_FLEET = NoticeKind(
    "serving_mostly_idle",
    Weight.MAJOR,
    "The {replicas:,} replicas work at {share:.1%} of their capacity. Fewer, under looser limits, would cost far less.",
)
ABOVE_CAPACITY = NoticeKind(
    "serving_above_capacity",
    Weight.CRITICAL,
    "{rate:g} requests a second are more than the {capacity:.3g} that this can finish, so the queue grows without end. "
    "That takes {replicas:,} replicas.",
)
NEAR_CAPACITY = NoticeKind(
    "serving_near_capacity",
    Weight.MAJOR,
    "The rate is {share:.0%} of the capacity, so a slightly slower engine would have a far longer queue.",
)
QUEUED = NoticeKind(
    "serving_queued",
    Weight.MAJOR,
    "Only about {running:,} of the {concurrency:,} requests run at once, for want of {limit}. The others wait.",
)
PREEMPTED = NoticeKind(
    "serving_preempted",
    Weight.MAJOR,
    "The KV cache runs full, and requests are computed again: {each:.2g} times each. An FP8 cache holds twice as many.",
)
EMULATED = NoticeKind(
    "serving_emulated_fp8",
    Weight.MINOR,
    "The {model} has no FP8 arithmetic, so the weights are unpacked to 16 bits. That saves memory, but no arithmetic.",
)
PCIE_VARIES = NoticeKind(
    "serving_pcie_varies",
    Weight.MAJOR,
    "Collectives over PCIe vary tenfold between servers. Give nccl_logs from yours.",
)
UNCHECKED = NoticeKind(
    "serving_unchecked", Weight.MAJOR, "No published run checks {feature}: the range is wider, and a guess."
)


def notices_of(deployment: Deployment, lane: Lane, run: Run, capacity_per_s: float) -> list[Notice]:
    cluster = deployment.cluster
    notices = list(cluster.notices)
    if deployment.fits:
        notices += _about_load(deployment, lane, run, capacity_per_s)
    else:
        notices.append(DOES_NOT_FIT(shortfall=shortfall_of(deployment)))
    if 0 < deployment.model.max_context < deployment.job.lengths.longest:
        notices.append(BEYOND_CONTEXT(tokens=deployment.job.lengths.longest, most=deployment.model.max_context))
    if deployment.formats.is_emulated:
        notices.append(EMULATED(model=cluster.gpu.name))
    if cluster.fabric.link == "pcie" and deployment.layout.gpus_per_stage > 1 and not cluster.fabric.measured:
        notices.append(PCIE_VARIES())
    return notices + [UNCHECKED(feature=feature) for feature in unchecked_features(deployment)]


def _about_load(deployment: Deployment, lane: Lane, run: Run, capacity_per_s: float) -> Iterator[Notice]:
    serving = deployment.job.serving
    share = (serving.request_rate or 0) / capacity_per_s
    if serving.request_rate and share >= 1:
        replicas = int(share * deployment.layout.replicas) + 1
        yield ABOVE_CAPACITY(rate=serving.request_rate, capacity=capacity_per_s, replicas=replicas)
    elif share > _NEAR_CAPACITY:
        yield NEAR_CAPACITY(share=share)
    elif 0 < share < _MOSTLY_IDLE and deployment.layout.replicas > 1:
        yield IDLE_FLEET(replicas=deployment.layout.replicas, share=share)
    running = lane.largest_batch * lane_count(deployment)
    if serving.concurrency and serving.concurrency > running:
        limit = "a larger max_batch" if lane.largest_batch == lane.rules.batch else "room in the KV cache"
        yield QUEUED(running=running, concurrency=serving.concurrency, limit=limit)
    preempted = run.schedule.preemptions / len(run.load.inputs)
    if preempted > _OFTEN_PREEMPTED and serving.has_load:
        yield PREEMPTED(each=preempted)


def shortfall_of(deployment: Deployment) -> str:
    """Why it does not fit, and what would."""
    longest = deployment.job.lengths.longest
    request_gib = deployment.kv_bytes_of(longest) / GIB
    weights_gib = deployment.weight_bytes / GIB
    room_gib = max(0.0, weights_gib + deployment.kv_cache_bytes / GIB)
    ways_out = list(_ways_to_fit(deployment))
    return (
        f"This does not fit: each {deployment.cluster.gpu.name} needs {weights_gib:,.1f} GiB of weights and "
        f"{request_gib:.3g} GiB for a request of {longest:,} tokens, and the engine has {room_gib:,.1f} GiB for both. "
        + (f"It fits with {', or with '.join(ways_out)}." if ways_out else "Choose a GPU with more memory.")
    )


def _ways_to_fit(deployment: Deployment) -> Iterator[str]:
    job = deployment.job
    for layout in replica_layouts(job, deployment.cluster.fabric, {}):
        if replace(deployment, layout=layout).fits:
            degrees = " and ".join(f"{key}={value}" for key, value in structs.asdict(layout).items() if value > 1)
            yield f"{degrees} on {layout.gpus} GPUs" if degrees else "one GPU"
            break
    for weights in _NARROWER_WEIGHTS:
        narrower = structs.replace(job, serving=structs.replace(job.serving, weights=weights))
        try:
            formats = formats_of(narrower, deployment.cluster.gpu)
        except LayoutError:
            continue
        if replace(deployment, formats=formats).fits:
            yield f'weights="{weights}"'
            break


def assumptions_of(deployment: Deployment, run: Run) -> list[str]:
    """Defaults that move the answer, where the job left them to be taken."""
    job = deployment.job
    serving = job.serving
    assumptions = list(job.model.notes)
    memory = "free memory" if serving.rules.share_covers == "cache" else "memory"
    defaults = {
        "max_batched_tokens": f"{deployment.batched_tokens:,} tokens in a step",
        "max_batch": f"{deployment.max_batch:,} requests at once",
        "memory_share": f"{deployment.memory_share:.0%} of the {memory}",
    }
    if taken := [text for key, text in defaults.items() if getattr(serving, key) is None]:
        assumptions.append(f"{serving.rules.title} is taken to use {', '.join(taken)}, and no speculative decoding.")
    if not serving.has_load:
        assumptions.append(f"All {round(len(run.load.inputs) * run.lanes):,} requests are taken to be sent at once.")
    return assumptions
