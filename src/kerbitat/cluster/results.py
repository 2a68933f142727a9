"""The answers: an estimate, the ranking of a search, and the points of a sweep."""

from typing import Any

from msgspec import Struct

from kerbitat.cluster.step.schedule import Schedule, simulate
from kerbitat.display import Results, repr_html
from kerbitat.notices import Notice


class PassCost(Struct, kw_only=True):
    """One pass of one layer over one micro-batch, on one GPU."""

    flops: float
    moved_bytes: float
    intensity: float  # FLOPs for each byte moved
    tensor_cores: bool
    compute_ms: float
    memory_ms: float  # what the arithmetic does not hide
    sent_bytes: float
    communication_ms: float  # likewise


class LayerCost(Struct, kw_only=True):
    """One layer, as one GPU holds it."""

    name: str
    section: str  # "embedding", "block" or "head"
    count: int  # in the whole model
    parameters: int
    weight_bytes: int  # before ZeRO shards them
    gradient_bytes: int
    stored_bytes: int  # activations kept for the backward pass, for each micro-batch
    recomputed: bool  # if so, `forward` is paid twice
    forward: PassCost
    backward: PassCost


class Stage(Struct, kw_only=True):
    """One stage of the pipeline. Times are for one micro-batch."""

    layers: int
    forward_ms: float
    backward_ms: float


class Flags(Struct, kw_only=True):
    """How to ask a framework for a layout."""

    framework: str  # "Megatron-LM" or "torchtitan"
    version: str  # the release of it that these were checked against
    environment: list[str]  # each as NAME=value
    arguments: list[str]  # each a flag with its values
    notes: list[str]  # what the flags cannot say


class Estimate(Struct, kw_only=True):
    """One optimizer step of a job in one layout."""

    gpu: str
    gpus: int
    layout: dict[str, Any]  # can be passed back as job["layout"]
    step_ms: float
    low_ms: float  # low_ms..high_ms holds the truth nine times in ten
    high_ms: float
    ms_by_cause: dict[str, float]  # step_ms, split on the slowest stage
    tokens_per_s: float  # for a ViT, patches
    samples_per_s: float
    mfu: float  # model_flops over what the GPUs could do at their peak, 0 to 1
    model_flops: float  # of a step, over all GPUs: no recomputation, and no masked attention
    parameters: int
    micro_batches: int  # that each pipeline runs in a step
    kernels: str  # "fused" or "eager"
    peak_memory_bytes: int  # on the fullest GPU
    memory_bytes_by_kind: dict[str, int]
    capacity_bytes: int  # the GPU's memory, less what CUDA and NCCL keep
    fits: bool
    sent_bytes_by_group: dict[str, float]  # by one GPU of the slowest stage in a step
    tokens: float | None  # the job's budget
    days: float | None  # to train on it
    cost_usd: float | None  # likewise
    usd_per_billion_tokens: float | None
    usd_per_gpu_hour: float | None
    price_source: str | None
    layers: list[LayerCost]
    stages: list[Stage]
    flags: Flags
    assumptions: list[str]  # defaults that were taken for what the job does not say
    warnings: list[str]  # the texts of `notices`
    notices: list[Notice]

    def schedule(self) -> Schedule:
        """When each stage runs each micro-batch."""
        times = [(stage.forward_ms, stage.backward_ms) for stage in self.stages]
        return simulate(times, self.micro_batches, self.layout["interleave"])

    _repr_html_ = repr_html


class Ranking(Results[Estimate]):
    """The fastest layouts that fit, best first."""

    considered: int = 0  # counting each placement, but no larger micro-batch than one that does not fit
    fitting: int = 0


class Point(Struct, kw_only=True):
    """A job on one kind and number of GPUs."""

    gpu: str
    gpus: int
    estimate: Estimate | None
    reason: str | None = None  # why there is no estimate
