"""NVTX ranges, which name steps and regions, and under `torch.autograd.profiler.emit_nvtx` also ops."""

import re
from typing import Any

import msgspec

from kerbitat.readers.arguments import parse_call
from kerbitat.readers.recording import Recording
from kerbitat.record import Op, Region

_EMITTED = re.compile(r", (?:seq|op_id|sizes) = ")  # what emit_nvtx adds to a name
_SEQUENCE = re.compile(r", seq = (\d{1,18})")
_SIZES = re.compile(r", sizes = (\[[\[\]\d, ]*\])")
_OPERATOR = re.compile(r"[a-z_]\w*::\w|\w+Backward\d*$|triton_")


def add_ranges(recording: Recording, ranges: list[Region]) -> None:
    calls: dict[tuple[str, str], int] = {}
    for span in ranges:
        text = span.name
        name = _EMITTED.split(text, maxsplit=1)[0]
        if name == text or not _OPERATOR.match(name):
            recording.regions.append(Region(name, span.start_us, span.duration_us, span.thread))
            continue
        sizes, sequence = _SIZES.search(text), _SEQUENCE.search(text)
        key = (name, sizes[1] if sizes else "")
        if key not in calls:
            calls[key] = len(recording.calls)
            recording.calls.append(parse_call(name, _nested_lists(key[1])))
        number = int(sequence[1]) if sequence else -1
        recording.ops.append(Op(calls[key], span.start_us, span.duration_us, span.thread, number))


def _nested_lists(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
