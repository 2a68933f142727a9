"""The model, and its siblings that each lack some model families or some GPUs."""

import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fit import training
from fit.families import family_of, fold_of
from fit.observations import Observation
from fit.recordings import Recording
from fit.sources import kernels
from fit.training import Arrays
from kerbitat.files import write_atomically
from kerbitat.gpus import Gpu, find

_FAMILY_FOLDS = 4
# A card goes with its versions of other memory sizes. No two in a fold are of one architecture.
_GPU_FOLDS = (
    "3090|V100 PCIe|^L4$|H100 PCIe|^B200",
    "4090|T4|A100 PCIe|Max-Q|A6000",
    "5090|P100|P4$|L40S|A10G|A100 SXM",
)


class Fold(NamedTuple):
    name: str
    steps: int
    families: int = -1  # which fold of the families is left out
    gpus: str = ""  # a pattern for the names of the GPUs that are left out

    def lacks(self, family: str, gpu: Gpu) -> bool:
        if self.gpus:
            return bool(re.search(self.gpus, gpu.name))
        return bool(family) and fold_of(family, _FAMILY_FOLDS) == self.families

    def hides(self, observation: Observation) -> bool:
        anchors = (run.anchor.gpu for run in observation.runs[:1] if run.anchor)
        return any(self.lacks(observation.family, gpu) for gpu in (observation.gpu, *anchors))


SHIPPED = Fold("shipped", 3200)
BY_FAMILY = [Fold(f"families-{k}", 2200, families=k) for k in range(_FAMILY_FOLDS)]
BY_GPU = [Fold(f"gpus-{k}", 1200, gpus=names) for k, names in enumerate(_GPU_FOLDS)]


def fitted(fold: Fold, observations: list[Observation], recordings: list[Recording]) -> Arrays:
    torch.set_flush_denormal(True)  # for the whole process: the tails of sigmoids are otherwise very slow
    seen = [o for o in observations if not fold.hides(o)]
    parameters = training.train(seen, training.starting_point(seen), fold.steps)
    lessons = kernels.observations(
        [r for r in recordings if not fold.lacks(family_of(r.name), find(r.gpu))], parameters
    )
    parameters |= training.fresh_networks(lessons, ["kernel"], seed=0)
    return training.train(lessons, parameters, fold.steps // 2, only="kernel")


def save(path: Path, parameters: Arrays) -> None:
    content = io.BytesIO()
    arrays = {name: a.astype(np.float32) if a.dtype.kind == "f" else a for name, a in sorted(parameters.items())}
    np.savez_compressed(content, allow_pickle=False, **arrays)
    write_atomically(path, content.getvalue())
