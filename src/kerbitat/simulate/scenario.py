"""What a prediction is asked to assume."""

from numbers import Integral, Real
from typing import Any

from msgspec import Struct

from kerbitat.errors import InputError
from kerbitat.precision import BF16, FP16, FP32, TF32
from kerbitat.record.links import LinkTest

_CHOICES = {
    "precision": (FP32.name, TF32.name, FP16.name, BF16.name),  # those that autocast or a flag switches to
    "parallel": ("ddp", "fsdp"),
}
_LEAST_COUNTS = {"device": 0, "batch": 1, "recorded_batch": 1, "gpus": 1, "gpus_per_node": 1}
_AMOUNTS = ("host_speed", "network_gb_s_per_node")

# Chosen: far beyond any real value, and yet no arithmetic on them overflows.
_MOST_COUNT = 2**31
_LEAST_AMOUNT = 1e-9
_MOST_AMOUNT = 1e24


class Scenario(Struct, frozen=True, kw_only=True):
    """The keyword arguments of `predict`, with their defaults."""

    step: int | str | None = None  # a recorded step, counted from 0; "all": the whole recording; None: a typical one
    device: int | None = None  # of a recording with several; None: the busiest
    batch: int | None = None  # on each GPU
    recorded_batch: int | None = None  # where the recording does not tell, or is read wrongly
    precision: str | None = None
    cuda_graphs: bool = False
    host_speed: float = 1.0  # 2: a host that does the same work in half the time
    gpus: int = 1
    parallel: str = "ddp"
    gpus_per_node: int | None = None  # None: what is usual for that GPU
    network_gb_s_per_node: float | None = None  # likewise
    nccl_logs: tuple[LinkTest, ...] = ()  # `predict` takes their paths, and reads them


def scenario_of(options: dict[str, Any]) -> Scenario:
    """The checked options. None stands for an option's default."""
    known = Scenario.__struct_fields__
    for name in options:
        if name not in known:
            raise InputError(f"There is no option {name!r}. The options are {', '.join(known)}.")
    given = {name: value for name, value in options.items() if value is not None}

    for name, least in _LEAST_COUNTS.items():
        if name in given:
            given[name] = _whole(name, given[name], least)
    if given.get("step", "all") != "all":
        given["step"] = _whole("step", given["step"], least=0)
    for name in _AMOUNTS:
        if name in given:
            given[name] = positive(name, given[name])
    for name, choices in _CHOICES.items():
        if name in given:
            given[name] = _one_of(name, given[name], choices)
    if not isinstance(given.get("cuda_graphs", False), bool):
        raise InputError(f"cuda_graphs must be True or False, not {given['cuda_graphs']!r}.")
    return Scenario(**given)


def positive(name: str, value: Any) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not _LEAST_AMOUNT <= value <= _MOST_AMOUNT:
        raise InputError(f"{name} must be a positive number between 1e-9 and 1e24, not {value!r}.")
    return float(value)


def _whole(name: str, value: Any, least: int) -> int:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or not least <= int(value) <= _MOST_COUNT:
        raise InputError(f"{name} must be a whole number from {least} to {_MOST_COUNT}, not {value!r}.")
    return int(value)


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    choice = str(value).lower()
    if choice not in choices:
        raise InputError(f"{name} cannot be {value!r}. Choose one of {', '.join(choices)}.")
    return choice
