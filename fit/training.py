"""Fitting the model's parameters to observations by gradient descent."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fit.batches import Batch, Sites, Vocabulary, floats
from fit.observations import Observation, rough_us
from fit.parameters import network_parameters, shared_parameters
from kerbitat.cost.model.hardware import FACTORS, likeness, traits_of
from kerbitat.cost.model.network import CORRECTIONS, NETWORKS, feature_matrix
from kerbitat.cost.uncertainty import WORK_KINDS, work_kind
from kerbitat.gpus import Gpu
from kerbitat.ops import Part

Arrays = dict[str, np.ndarray]

# Each dataset's say in the fit. Those that time whole PyTorch steps, or their kernels, define what is predicted.
STEPS = {
    "traces": 1.6, "op pairs": 1.2, "hopper": 0.6, "hopper from shapes": 0.3, "timm infer": 4.0, "timm train": 1.0,
    "timm compiled": 0.5, "timm": 0.5, "timm from shapes": 0.1, "fp32-llm": 0.25, "fp32-llm from shapes": 0.05,
    "operators": 1.5, "operators from shapes": 0.3, "kernels": 3.0, "kernel pairs": 1.0,
}  # fmt: skip
OTHERS = {
    "sweep": 2.0, "neusight": 2.5, "aiconfigurator": 1.0, "aiconfigurator attention": 0.3, "pipeweave": 0.1,
    "vidur": 0.3, "llmservingsim": 0.5, "cudnn-frontend": 0.1, "deepbench": 0.3, "deepbench convolution": 0.3,
}  # fmt: skip
_WEIGHTS = STEPS | OTHERS
_BATCHES = 32
_FIXED = ("inputs", "low", "high", "mean", "scale", "traits", "evidence", "variances")
# How far each kind of parameter is expected to move from where it starts.
_SPREAD = {
    "shifts": 0.07,
    "factors.all": 0.5,
    "power.exponent": 1.0,
    "power.process": 0.5,
    "l2.usable": 0.3,
    "anchor.carried": 0.2,
}
_POWER = {"vector_power": 0.1, "tensor_power": 0.1, "sm_power": 0.1}
_FACTOR_SPREAD = {  # the usual spread, and its exceptions
    "factors.groups": (0.05, {"latency": 0.15} | _POWER),
    "measured.factors": (0.04, {"latency": 0.08} | dict.fromkeys(_POWER, 0.08)),
    "harness.shared": (0.025, {"latency": 0.5, "attention": 0.2} | _POWER),
    "harness.own": (0.012, {"latency": 0.1, "attention": 0.05}),
}  # fmt: skip
_PRIOR = 2e-4
_DECAY = 0.25
_RATE = 1e-2
_OUTLIER = 1.0
_OUTPUT_PRIOR = 5e-3


def harness_of(dataset: str) -> str:
    return "" if dataset in STEPS else dataset


def weighted(observations: Sequence[Observation]) -> list[Observation]:
    totals: Counter[str] = Counter()
    for o in observations:
        totals[o.dataset] += o.weight
    return [replace(o, weight=o.weight * _WEIGHTS[o.dataset] / totals[o.dataset]) for o in observations]


def _dealt(observations: Sequence[Observation], count: int, rng: random.Random) -> list[list[Observation]]:
    """Every minibatch gets its share of every dataset."""
    groups: dict[object, list[Observation]] = defaultdict(list)
    for i, o in enumerate(observations):
        groups[o.name or i].append(o)
    order = sorted(rng.sample(list(groups.values()), len(groups)), key=lambda group: group[0].dataset)
    return [[o for group in order[first::count] for o in group] for first in range(count)]


def _sites(observations: Sequence[Observation], parameters: Arrays) -> Sites:
    sites = {(o.gpu, harness_of(o.dataset)): None for o in observations}
    sites |= {(run.anchor.gpu, ""): None for o in observations for run in o.runs if run.anchor}
    return Sites(list(sites), parameters["measured.traits"])


def _vocabulary(parameters: Arrays) -> Vocabulary:
    return {network: {str(name): i for i, name in enumerate(parameters[f"{network}.inputs"])} for network in NETWORKS}


def fresh_networks(observations: Sequence[Observation], networks: Sequence[str], seed: int) -> Arrays:
    rng, parts, arrays = np.random.default_rng(seed), defaultdict[str, list[Part]](list), {}
    for part in (part for o in observations for run in o.runs for part in run.parts):
        parts[part.network].append(part)
    for network in networks:
        seen = Counter(name for part in parts[network] for name, _ in part.features)
        names = sorted(name for name, count in seen.items() if count >= (30 if network == "kernel" else 3))
        features = feature_matrix(parts[network], {name: i for i, name in enumerate(names)})
        arrays |= network_parameters(network, names, features if len(features) else np.zeros((1, 0)), rng)
    return arrays


def _evidence(observations: Sequence[Observation], gpus: list[Gpu]) -> np.ndarray:
    """[GPUs, kinds of work] from 0 to 1. Another harness's timings of single ops give half at most."""
    counts = np.zeros((2, len(gpus), WORK_KINDS))
    for o in observations:
        parts = [(part, run.times * rough_us([part])) for run in o.runs for part in run.parts]
        total, own = sum(time for _, time in parts), counts[int(o.dataset in STEPS), gpus.index(o.gpu)]
        for part, time in parts:
            own[work_kind(part.network, part.precision.on_tensor_cores)] += time / total
    return np.maximum(-0.5 * np.expm1(-counts[0] / 20), -np.expm1(-2 * counts[1]))


def starting_point(observations: Sequence[Observation], seed: int = 0) -> Arrays:
    gpus = list(dict.fromkeys(o.gpu for o in observations))
    measured = {"measured.traits": traits_of(gpus), "measured.factors": np.zeros((len(gpus), len(FACTORS)))}
    measured["measured.evidence"] = _evidence(observations, gpus)
    return shared_parameters() | fresh_networks(observations, NETWORKS, seed) | measured


def _penalty(now: Mapping[str, Tensor], start: Mapping[str, Tensor], among_measured: Tensor) -> Tensor:
    squares = sum((((now[name] - start[name]) / spread) ** 2).sum() for name, spread in _SPREAD.items())
    for name, (usual, special) in _FACTOR_SPREAD.items():
        scaled = now[name] / floats([special.get(factor, usual) for factor in FACTORS])
        squares += (scaled * ((among_measured * scaled).sum(1) if name == "measured.factors" else scaled)).sum()
    return _PRIOR * (squares + ((now["anchor.doubt"] / start["anchor.doubt"]).log() ** 2).sum()) / 2


def _loss(batch: Batch, parameters: Mapping[str, Tensor], sites: Sites) -> Tensor:
    """The absolute error, smooth at zero, and easing off for outliers."""
    errors, launches, outputs = batch.predict(parameters, sites)
    misfit = _OUTLIER * torch.log1p((errors**2 + 0.01**2).sqrt() / _OUTLIER)
    miscount = (batch.launches > 0) * (launches / batch.launches.clamp(min=1)).log() ** 2
    return (
        _BATCHES * (batch.weight * (misfit + 0.05 * miscount)).sum()
        + _OUTPUT_PRIOR * (outputs[:, :CORRECTIONS] ** 2).mean()
    )


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    return {name: floats(array).clone() for name, array in arrays.items() if not name.endswith(".inputs")}


def train(observations: Sequence[Observation], start: Arrays, steps: int, only: str = "", seed: int = 0) -> Arrays:
    """`only` names one network to fit, with its shifts and doubts, while the rest stays as it is."""
    torch.set_num_threads(1)
    rng, sites, names = random.Random(seed), _sites(observations, start), _vocabulary(start)
    batches = [Batch(dealt, harness_of, sites, names) for dealt in _dealt(weighted(observations), _BATCHES, rng)]
    now, among_measured = _tensors(start), floats(likeness(start["measured.traits"], start["measured.traits"]))
    now["harness.shared"] = torch.zeros(len(sites.harnesses), len(FACTORS))
    now["harness.own"] = torch.zeros(len(sites.index), len(FACTORS))
    first = {name: tensor.clone() for name, tensor in now.items()}
    free = [name for name in now if name.rpartition(".")[2] not in _FIXED]
    free = [name for name in free if not only or name.startswith(only) or name in ("shifts", "anchor.doubt", "limits")]
    weights = [now[name].requires_grad_() for name in free if ".w" in name]
    rest = [now[name].requires_grad_() for name in free if ".w" not in name]
    groups = [{"params": weights, "weight_decay": _DECAY}, {"params": rest, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [_RATE, _RATE / 2], steps, pct_start=0.1, anneal_strategy="linear", cycle_momentum=False
    )
    waiting: list[Batch] = []
    for _ in range(steps):
        waiting = waiting or rng.sample(batches, len(batches))
        optimizer.zero_grad()
        (_loss(waiting.pop(), now, sites) + _penalty(now, first, among_measured)).backward()
        for name, axis in (("shifts", 1), ("anchor.doubt", 0), ("limits", 0)) if only else ():
            now[name].grad.transpose(0, axis)[torch.arange(len(NETWORKS)) != NETWORKS.index(only)] = 0
        torch.nn.utils.clip_grad_norm_(weights + rest, 10.0, foreach=True)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            now["limits"][:, :2] = first["limits"][:, :2]
            now["anchor.doubt"].clamp_(min=0.02)
            now["anchor.carried"].clamp_(0.0, 1.0)
    return start | {name: now[name].detach().numpy() for name in free if name in start}


def errors_of(observations: Sequence[Observation], parameters: Arrays) -> np.ndarray:
    """The logarithm of predicted over measured time, with no allowance for the harness."""
    sites, names, tensors = _sites(observations, parameters), _vocabulary(parameters), _tensors(parameters)
    chunks = (observations[first : first + 4000] for first in range(0, len(observations), 4000))
    with torch.no_grad():
        return np.concatenate([Batch(c, harness_of, sites, names).predict(tensors, sites).errors for c in chunks])
