"""Pieces of error messages: the value that was given, and what would do instead."""

import difflib
import reprlib
from collections.abc import Iterable

GIB = 2**30  # the unit in which messages give memory

# Limits on what is quoted or compared, all chosen.
_MOST_BITS_SHOWN = 128
_MOST_LETTERS_COMPARED = 80

# What other tools call the same things.
SYNONYMS = {
    # [model]
    "num_layers": "layers",
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "intermediate_size": "ffn",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    # [training]
    "seq": "sequence",
    "seq_len": "sequence",
    "batch": "global_batch",
    "batch_size": "global_batch",
    "dtype": "precision",
    # [cluster]
    "price": "usd_per_gpu_hour",
    # [layout]
    "tensor_parallel": "tp",
    "pipeline_parallel": "pp",
    "data_parallel": "dp",
    "context_parallel": "cp",
    "expert_parallel": "ep",
    "etp": "expert_tp",
    "sp": "sequence_parallel",
    "fsdp": "zero",
    "micro_batch_size": "micro_batch",
    # Values
    "selective": "attention",
    "alltoall": "all-to-all",
    "bfloat16": "bf16",
    "float16": "fp16",
    "float8": "fp8",
}


def shown(value: object) -> str:
    """Short, however large or deep the value is."""
    if isinstance(value, bool):
        return str(value).lower()  # as TOML spells it
    if isinstance(value, int) and value.bit_length() > _MOST_BITS_SHOWN:
        return "a huge number"
    return reprlib.repr(value)


def either(choices: Iterable[object]) -> str:
    """As in "2, 4 or 8"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def suggestion(word: object, known: Iterable[str]) -> str:
    """A sentence that names the known word most like `word`, or else all of them."""
    known = list(known)
    lowered = str(word)[:_MOST_LETTERS_COMPARED].lower()
    if SYNONYMS.get(lowered) in known:
        return f"Did you mean {SYNONYMS[lowered]}?"
    if similar := difflib.get_close_matches(lowered, known, n=1):
        return f"Did you mean {similar[0]}?"
    return f"Use {either(known)}."


def closest(choices: Iterable[int], to: int, most: int = 4) -> str:
    """The few choices that are nearest to a number by ratio, in rising order."""
    by_distance = sorted(choices, key=lambda choice: max(choice / to, to / choice))
    return either(sorted(by_distance[:most]))
