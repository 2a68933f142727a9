"""Checks a table of a job against the fields of a Struct, with errors that say what to write instead."""

import math
import os
from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Real
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from kerbitat.common.wording import SYNONYMS, either, shown, suggestion
from kerbitat.errors import InputError

T = TypeVar("T", bound=Struct)

# The types of most keys. Their limits are chosen, to lie well beyond any real job.
MOST_GPUS = 2**20
Degree = Annotated[int, Meta(ge=1, le=MOST_GPUS)]
Size = Annotated[int, Meta(ge=1, le=2**24)]
SizeOrZero = Annotated[int, Meta(ge=0, le=2**24)]
Amount = Annotated[float, Meta(ge=1e-3, le=1e6)]
Share = Annotated[float, Meta(ge=0.01, le=1)]

# The tables of keys that are easily put in another.
HOMES = {
    **dict.fromkeys(
        ("sequence", "global_batch", "precision", "attention", "tokens", "cuda_graphs", "mtp_layers"), "training"
    ),
    **dict.fromkeys(("micro_batch", "zero", "recompute", "dp", "tp", "pp", "cp", "ep"), "layout"),
    **dict.fromkeys(("expert_tp", "dispatcher", "ep_overlap"), "layout"),
    "usd_per_gpu_hour": "cluster",
}


class _Field(NamedTuple):
    type: inspect.Type  # without the `| None` of an optional field
    required: bool


def read(struct: type[T], table_name: str, given: object) -> T:
    """A whole table, with its keys and values checked."""
    fields = _fields(struct)
    values = {}
    for key, value in table(given, table_name, fields).items():
        values[key] = checked(struct, table_name, key, value)
    missing = [key for key, field in fields.items() if field.required and key not in values]
    if missing:
        pronoun = "it" if len(missing) == 1 else "them"
        raise InputError(f"{table_name} lacks {', '.join(missing)}. Add {pronoun}.")
    return struct(**values)


def table(given: object, table_name: str, known: Iterable[str]) -> dict[str, Any]:
    """`given` as a dict with no unknown key. A key whose value is None counts as absent."""
    known = list(known)
    if not isinstance(given, Mapping):
        examples = either(known[:3])
        raise InputError(f"{table_name} is {shown(given)}, not a table. Give a table with keys such as {examples}.")
    for key in given:
        if key not in known:
            raise InputError(f"{table_name} has no key {shown(key)}. {_advice_on_unknown(key, known)}")
    return {key: value for key, value in given.items() if value is not None}


def checked(struct: type[Struct], table_name: str, key: str, value: Any) -> Any:
    """The value of one key, as its field's type."""
    field = _fields(struct)[key]
    return _convert(field.type, f"{table_name}.{key}", value)


def _advice_on_unknown(key: str, known: list[str]) -> str:
    meant = SYNONYMS.get(key, key)
    if meant in HOMES and meant not in known:
        return f"{meant} belongs in [{HOMES[meant]}]."
    return suggestion(key, known)


@cache
def _fields(struct: type[Struct]) -> dict[str, _Field]:
    fields = {}
    for field in msgspec.structs.fields(struct):
        field_type = inspect.type_info(field.type)
        if isinstance(field_type, inspect.UnionType):
            field_type = next(option for option in field_type.types if not isinstance(option, inspect.NoneType))
        fields[field.name] = _Field(field_type, field.required)
    return fields


def _convert(field_type: inspect.Type, full_key: str, value: Any) -> Any:
    if getattr(value, "shape", None) == ():  # a numpy scalar
        value = value.item()
    opening = f"{full_key} is {shown(value)}."
    match field_type:
        case inspect.BoolType() if not isinstance(value, bool):
            raise InputError(f"{opening} Use true or false, without quotes.")
        case inspect.StrType():
            if not isinstance(value, str | os.PathLike):
                raise InputError(f"{opening} Give text, in quotes.")
            return os.fspath(value)
        case inspect.LiteralType() if not isinstance(value, str) or value not in field_type.values:
            unquoted = shown(value).strip("'")
            raise InputError(f"{opening} {suggestion(unquoted, map(str, field_type.values))}")
        case inspect.IntType() | inspect.FloatType():
            return _number(field_type, opening, value)
        case inspect.VarTupleType():
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(_convert(field_type.item_type, full_key, item) for item in items)
    return value


def _number(field_type: inspect.IntType | inspect.FloatType, opening: str, value: Any) -> float:
    """`opening` is the first sentence of the error, should there be one."""
    wants_whole = isinstance(field_type, inspect.IntType)
    low = field_type.ge or 0
    high = field_type.le or math.inf
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and low <= value <= high:
        if not wants_whole:
            return float(value)
        if value == int(value):
            return int(value)

    wanted = f"a whole number from {low:,} to {high:,}" if wants_whole else f"a number from {low:g} to {high:g}"
    if isinstance(value, str):
        wanted += ", without quotes"
        if value[:1].isdigit() and value[-1].isalpha():  # such as "15T"
            wanted += " or a unit, as in 8192 or 15e12"
    raise InputError(f"{opening} Give {wanted}.")
