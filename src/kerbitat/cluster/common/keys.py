"""Checks a table of a job against the fields of a Struct, and words each refusal."""

import difflib
import math
import os
import reprlib
from collections.abc import Iterable, Mapping
from functools import cache
from numbers import Real
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from kerbitat.errors import InputError

T = TypeVar("T", bound=Struct)

MOST_GPUS = 2**20
Degree = Annotated[int, Meta(ge=1, le=MOST_GPUS)]
Size = Annotated[int, Meta(ge=1, le=2**24)]
SizeOrZero = Annotated[int, Meta(ge=0, le=2**24)]
Amount = Annotated[float, Meta(ge=1e-3, le=1e6)]
Share = Annotated[float, Meta(ge=0.01, le=1)]

# What other tools call the same things.
_SYNONYMS = {
    "num_layers": "layers", "hidden_size": "hidden", "intermediate_size": "ffn", "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads", "seq": "sequence", "seq_len": "sequence", "batch": "global_batch",
    "batch_size": "global_batch", "dtype": "precision", "tensor_parallel": "tp", "pipeline_parallel": "pp",
    "data_parallel": "dp", "context_parallel": "cp", "expert_parallel": "ep", "sp": "sequence_parallel",
    "fsdp": "zero", "selective": "attention", "bfloat16": "bf16", "float16": "fp16", "float8": "fp8",
    "num_hidden_layers": "layers", "micro_batch_size": "micro_batch", "price": "usd_per_gpu_hour",
}  # fmt: skip
# The tables of keys that are easily put in another.
HOMES = {
    **dict.fromkeys(("sequence", "global_batch", "precision", "attention", "tokens"), "training"),
    **dict.fromkeys(("micro_batch", "zero", "recompute", "dp", "tp", "pp", "cp", "ep"), "layout"),
    "usd_per_gpu_hour": "cluster",
}


def shown(value: object) -> str:
    """Short, however large or deep the value is."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a huge number"
    return str(value).lower() if isinstance(value, bool) else reprlib.repr(value)


def either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def nearest(word: object, known: Iterable[str]) -> str:
    """A sentence that names the known word most like `word`, or else all of them."""
    known, plain = list(known), str(word)[:80].lower()
    close = [_SYNONYMS[plain]] if _SYNONYMS.get(plain) in known else difflib.get_close_matches(plain, known, 1)
    return f"Did you mean {close[0]}?" if close else f"Use {either(known)}."


def table(given: object, name: str, known: Iterable[str]) -> dict[str, Any]:
    """`given` as a dict with no unknown key. A key whose value is None counts as absent."""
    known = list(known)
    if not isinstance(given, Mapping):
        raise InputError(f"{name} is {shown(given)}, not a table. Give a table with keys such as {either(known[:3])}.")
    for key in given:
        if key not in known:
            meant: str = _SYNONYMS.get(key) or key
            misplaced = meant in HOMES and meant not in known
            advice = f"{meant} belongs in [{HOMES[meant]}]." if misplaced else nearest(key, known)
            raise InputError(f"{name} has no key {shown(key)}. {advice}")
    return {key: value for key, value in given.items() if value is not None}


@cache
def _fields(kind: type[Struct]) -> dict[str, tuple[inspect.Type, bool]]:
    def bare(info: inspect.Type) -> inspect.Type:
        options = info.types if isinstance(info, inspect.UnionType) else (info,)
        return next(option for option in options if not isinstance(option, inspect.NoneType))

    return {f.name: (bare(inspect.type_info(f.type)), f.required) for f in msgspec.structs.fields(kind)}


def checked(kind: type[Struct], name: str, key: str, value: Any) -> Any:
    """The value of one key, as its field's type."""
    return _convert(_fields(kind)[key][0], f"{name}.{key}", value)


def read(kind: type[T], name: str, given: object) -> T:
    fields = _fields(kind)
    values = {key: checked(kind, name, key, value) for key, value in table(given, name, fields).items()}
    if missing := [key for key, (_, required) in fields.items() if required and key not in values]:
        raise InputError(f"{name} lacks {', '.join(missing)}. Add {'it' if len(missing) == 1 else 'them'}.")
    return kind(**values)


def _convert(info: inspect.Type, where: str, value: Any) -> Any:
    if getattr(value, "shape", None) == ():  # a numpy scalar
        value = value.item()
    said = f"{where} is {shown(value)}."
    match info:
        case inspect.BoolType() if not isinstance(value, bool):
            raise InputError(f"{said} Use true or false, without quotes.")
        case inspect.StrType():
            if not isinstance(value, str | os.PathLike):
                raise InputError(f"{said} Give text, in quotes.")
            return os.fspath(value)
        case inspect.LiteralType() if not isinstance(value, str) or value not in info.values:
            raise InputError(f"{said} {nearest(shown(value).strip(chr(39)), map(str, info.values))}")
        case inspect.IntType() | inspect.FloatType():
            return _number(info, said, value)
        case inspect.VarTupleType():
            items = value if isinstance(value, list | tuple) else [value]
            return tuple(_convert(info.item_type, where, item) for item in items)
    return value


def _number(info: inspect.IntType | inspect.FloatType, said: str, value: Any) -> float:
    whole = isinstance(info, inspect.IntType)
    low, high = info.ge or 0, info.le or math.inf
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and low <= value <= high and (not whole or value == int(value)):
        return int(value) if whole else float(value)
    span = f"a whole number from {low:,} to {high:,}" if whole else f"a number from {low:g} to {high:g}"
    spelling = ", without quotes" if isinstance(value, str) else ""
    if isinstance(value, str) and value[:1].isdigit() and value[-1].isalpha():
        spelling += " or a unit, as in 8192 or 15e12"
    raise InputError(f"{said} Give {span}{spelling}.")
