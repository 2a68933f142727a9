"""The fitted model: arrays of plain numbers, made by `python -m fit`."""

import hashlib
import io
import os
from collections.abc import Mapping, Sequence
from functools import cache
from math import log
from pathlib import Path

import numpy as np

from kerbitat.cost.architectures import KERNEL_GROUPS, kernel_groups_of
from kerbitat.cost.hardware import FACTORS, NETWORKS, likeness, traits_of
from kerbitat.cost.parts import Part
from kerbitat.cost.physics import OUTPUTS, Array, correct
from kerbitat.errors import InputError
from kerbitat.gpus.spec import Gpu

SHIPPED = Path(__file__).with_name("model.npz")
SUMMARY = 8  # numbers with which a network sums a part up


def feature_matrix(parts: Sequence[Part], names: Mapping[str, int]) -> Array:
    """A feature that the network was not fitted on is dropped, in the spare last column."""
    matrix, spare = np.zeros((len(parts), len(names) + 1), dtype=np.float32), len(names)
    rows = np.repeat(np.arange(len(parts)), [len(part.features) for part in parts])
    columns = [names.get(name, spare) for part in parts for name, _ in part.features]
    matrix[rows, columns] = [value for part in parts for _, value in part.features]
    return matrix[:, :-1]


class Model:
    def __init__(self, content: bytes) -> None:
        self.fingerprint = hashlib.sha256(content).hexdigest()[:12]
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            self.parameters = {name: arrays[name] for name in arrays.files}
        self._inputs = {
            network: {str(name): i for i, name in enumerate(self.parameters[f"{network}.inputs"])}
            for network in NETWORKS
        }

    def outputs(self, parts: Sequence[Part], network: Array) -> Array:
        found = np.zeros((len(parts), len(OUTPUTS) + SUMMARY))
        for index, name in enumerate(NETWORKS):
            if len(rows := np.flatnonzero(network == index)):
                features = feature_matrix([parts[row] for row in rows.tolist()], self._inputs[name])
                found[rows] = correct(self.parameters, name, features.astype(float), np)
        return found

    def shifts(self, gpu: Gpu, outputs: Array, network: Array) -> Array:
        """How this GPU's architecture moves each part's math, SM, DRAM and latency terms."""
        table = self.parameters["shifts"][[KERNEL_GROUPS.index(group) for group in kernel_groups_of(gpu)]].sum(0)[
            network
        ]
        return np.einsum("ps,pso->po", np.tanh(outputs[:, len(OUTPUTS) :]), table[:, 1:]) + table[:, 0]

    def own_factors(self, gpus: Sequence[Gpu]) -> Array:
        """[G, FACTORS] What the user's calibration shows of each GPU, or else the measurements of GPUs like it."""
        from kerbitat.cost.calibration import current_factors  # which prices its points with this model

        near = likeness(traits_of(gpus), self.parameters["measured.traits"])
        factors = (near * self.parameters["measured.factors"]).sum(1)
        for row, gpu in zip(factors, gpus, strict=True):
            if given := dict(current_factors(gpu)):
                row[:] = [log(given.get(name, 1.0)) for name in FACTORS]
        return factors


@cache
def _read(path: str) -> Model:
    try:
        return Model(Path(path).read_bytes())
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read the cost model {path}: {error}. Unset KERBITAT_MODEL, or reinstall.") from error


def model() -> Model:
    """The shipped model, or the one that KERBITAT_MODEL names: cross-validation scores its folds that way."""
    return _read(os.environ.get("KERBITAT_MODEL") or str(SHIPPED))


def model_id() -> str:
    """Changes whenever the model is refitted."""
    return model().fingerprint
