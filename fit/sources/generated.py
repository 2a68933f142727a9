"""Pairs the kernels of torch.compile in a trace with their descriptions in the dry run of the same workload.

A trace knows such a kernel only by its name and its buffers. So two are paired if their buffers are of the same sizes.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from itertools import cycle
from typing import NamedTuple

from msgspec import structs

from fit.recordings import Recording, Sample
from kerbitat.ops import arguments_of
from kerbitat.ops.builtin.generated import GENERATED
from kerbitat.record import Call, Profile, Tensor
from kerbitat.simulate.shapes import inputs_of
from measurements import data

_IN_TRACES = "triton_"
_ELEMENTWISE = "triton_poi_"
_TEMPLATE = "triton_tem_"
_LEAST_LARGE_SHARE = 0.25  # chosen: of the largest buffer's elements


class _Launch(NamedTuple):
    call: Call
    reduces: bool
    buffers: tuple[tuple[int, str], ...]  # the size and type of each, sorted


def _launch(call: Call, reduces: bool, buffers: Iterable[Tensor]) -> _Launch:
    return _Launch(call, reduces, tuple(sorted((buffer.numel, buffer.dtype) for buffer in buffers)))


def _all_buffers(launch: _Launch) -> Hashable:
    return launch.reduces, launch.buffers


def _kinds_of_buffer(launch: _Launch) -> Hashable:
    """On a GPU, a kernel may write its result over an input that is no longer needed."""
    return launch.reduces, frozenset(launch.buffers)


def _large_buffers(launch: _Launch) -> Hashable:
    largest = max((numel for numel, _ in launch.buffers), default=0)
    return launch.reduces, tuple(buffer for buffer in launch.buffers if buffer[0] >= _LEAST_LARGE_SHARE * largest)


def _recorded(recording: Recording) -> list[_Launch]:
    calls = [sample.call for sample in recording.samples]
    generated = [call for call in calls if call.name.startswith(_IN_TRACES) and not call.name.startswith(_TEMPLATE)]
    return [_launch(call, not call.name.startswith(_ELEMENTWISE), inputs_of(call)) for call in generated]


def _described(dry_run: Profile) -> list[_Launch]:
    by_call = {}
    for op in dry_run.ops:
        call = dry_run.calls[op.call]
        if call.name == GENERATED:
            # A buffer that is overwritten is one argument.
            by_storage = dict(zip((*op.reads, *op.writes), (*inputs_of(call), *call.outputs), strict=True))
            by_call[call] = _launch(call, arguments_of(call).value("length") != 1, by_storage.values())
    return list(by_call.values())


def _pairs(recorded: list[_Launch], described: list[_Launch], key: Callable[[_Launch], Hashable]) -> dict[Call, Call]:
    """Kernels of one key are paired in their order, if both sides have as many."""
    sides: dict[Hashable, tuple[list[Call], list[Call]]] = defaultdict(lambda: ([], []))
    for side, launches in enumerate((recorded, described)):
        for launch in launches:
            sides[key(launch)][side].append(launch.call)

    description_of = {}
    for calls, descriptions in sides.values():
        if len(descriptions) in (1, len(calls)):
            description_of |= dict(zip(calls, cycle(descriptions)))
    return description_of


def with_generated_calls(recording: Recording) -> Recording:
    """Kernels that find no partner stay as they are."""
    recorded = _recorded(recording)
    if not recorded or not data.dry_path(recording.name).exists():
        return recording

    described = _described(data.read_dry_run(recording.name))
    description_of: dict[Call, Call] = {}
    for key in (_all_buffers, _kinds_of_buffer, _large_buffers):
        description_of |= _pairs(recorded, described, key)
        taken = set(description_of.values())
        recorded = [launch for launch in recorded if launch.call not in description_of]
        described = [launch for launch in described if launch.call not in taken]
    samples = [Sample(description_of.get(one.call, one.call), one.runs, one.kernels) for one in recording.samples]
    return structs.replace(recording, samples=samples)
