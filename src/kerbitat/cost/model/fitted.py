"""The model's parameters: arrays of plain numbers, made by `python -m fit`."""

import hashlib
import io
import os
from collections.abc import Sequence
from functools import cache
from math import log
from pathlib import Path

import numpy as np

from kerbitat.cost.model.groups import KERNEL_GROUPS, kernel_groups_of
from kerbitat.cost.model.hardware import FACTORS, likeness, traits_of
from kerbitat.cost.model.network import CORRECTIONS, NETWORKS, SUMMARY_SIZE, feature_matrix, run_network
from kerbitat.cost.model.smooth import Array
from kerbitat.errors import InputError
from kerbitat.gpus import Gpu
from kerbitat.ops import Part

SHIPPED = Path(__file__).with_name("model.npz")
_FINGERPRINT_LENGTH = 12


class Model:
    def __init__(self, content: bytes) -> None:
        self.fingerprint = hashlib.sha256(content).hexdigest()[:_FINGERPRINT_LENGTH]
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            self.parameters = {name: arrays[name] for name in arrays.files}
        self.feature_columns = {
            network: {str(name): column for column, name in enumerate(self.parameters[f"{network}.inputs"])}
            for network in NETWORKS
        }

    def outputs(self, parts: Sequence[Part], network_of_part: Array) -> Array:
        """Of each part's own network."""
        outputs = np.zeros((len(parts), CORRECTIONS + SUMMARY_SIZE))
        for index, network in enumerate(NETWORKS):
            rows = np.flatnonzero(network_of_part == index)
            if len(rows):
                features = feature_matrix([parts[row] for row in rows.tolist()], self.feature_columns[network])
                outputs[rows] = run_network(self.parameters, network, features.astype(float), np)
        return outputs

    def shift_table(self, gpu: Gpu) -> Array:
        """[NETWORKS, 1 + SUMMARY_SIZE, SHIFTED] The sum over the groups that its architecture is in."""
        groups = [KERNEL_GROUPS.index(group) for group in kernel_groups_of(gpu)]
        return self.parameters["shifts"][groups].sum(0)

    def own_factors(self, gpus: Sequence[Gpu]) -> Array:
        """[G, FACTORS] in logarithms: from each GPU's calibration, or else from the measurements of GPUs like it."""
        weights = likeness(traits_of(gpus), self.parameters["measured.traits"])
        log_factors = (weights * self.parameters["measured.factors"]).sum(1)
        for row, gpu in zip(log_factors, gpus, strict=True):
            if calibration := dict(gpu.calibration):
                row[:] = [log(calibration.get(name, 1.0)) for name in FACTORS]
        return log_factors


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
