"""The ways to lay out one replica that are worth trying."""

from collections.abc import Iterator, Mapping

from msgspec import structs

from kerbitat.cost.collectives import Fabric
from kerbitat.serving.deployment import layout_problem
from kerbitat.serving.job import Job, Layout
from kerbitat.transformer.description import Model

# Chosen, as what engines are run with.
_SIZES = (1, 2, 4, 8, 16, 32)
_MOST_TP = 8
_STAGES = (1, 2, 4, 8)


def replica_layouts(job: Job, fabric: Fabric, fixed: Mapping[str, int]) -> list[Layout]:
    """Fewest GPUs first. `fixed` has the keys that may not change. The list is empty if none is valid."""
    own = {key: value for key, value in fixed.items() if key != "replicas"}
    found = dict.fromkeys(structs.replace(layout, **own) for layout in _usual(job.model, fabric))
    valid = [layout for layout in found if not layout_problem(job.model, layout)]
    if not job.serving.rules.splits_attention_groups:
        valid = [layout for layout in valid if 1 in (layout.tp, layout.dp_attention)] or valid
    return sorted(valid, key=lambda layout: layout.gpus)


def _usual(model: Model, fabric: Fabric) -> Iterator[Layout]:
    """A pipeline is for where the links are slow: over PCIe, and between domains. Experts may span domains too."""
    sizes = [size for size in _SIZES if size <= fabric.domain]
    for size in sizes:
        is_last = size == sizes[-1]
        for pp in _STAGES if is_last or (fabric.link == "pcie" and size <= 2) else (1,):
            if size <= _MOST_TP:
                yield Layout(tp=size, pp=pp)
            if model.experts and size > 1 and pp == 1:
                yield Layout(tp=min(size, _MOST_TP), dp_attention=max(1, size // _MOST_TP), ep=size)
                yield Layout(dp_attention=size, ep=size)
    if model.experts and fabric.link != "pcie":
        yield from (Layout(dp_attention=size, ep=size) for size in _SIZES if size > fabric.domain)
