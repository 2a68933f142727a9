"""Stand-ins for CUDA's streams and events. Each wait is an op of its own on the tape."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from kerbitat.capture.dry.storages import CUDA
from kerbitat.capture.dry.tape import Tape
from kerbitat.ops.builtin.views import SYNCHRONIZE, WAIT
from kerbitat.record import Call

NO_OP = -1
_ELAPSED_MS = 1.0  # between any two events: there is no clock


def wait_for(tape: Tape, place: int, stream: int | None = None) -> None:
    """A stream, by default the current one, goes on once the op at that place has ended."""
    stream = tape.thread.stream if stream is None else stream
    if place != NO_OP and tape.ops[place].stream != stream:
        with on_stream(tape, stream):
            tape.add(Call(WAIT)).after = (place,)


def synchronize(tape: Tape, places: list[int]) -> None:
    """The host goes on once these ops have ended."""
    last_on_own_stream = tape.last_on_stream.get(tape.thread.stream, NO_OP)
    awaited = tuple(place for place in places if place != NO_OP)
    if last_on_own_stream in awaited or len(tape.last_on_stream) <= 1:
        tape.add(Call(SYNCHRONIZE)).after = tuple(place for place in awaited if place != last_on_own_stream)
        return
    with on_stream(tape, tape.host_stream):
        tape.add(Call(SYNCHRONIZE)).after = awaited


@contextmanager
def on_stream(tape: Tape, stream: int) -> Iterator[None]:
    before, tape.thread.stream = tape.thread.stream, stream
    try:
        yield
    finally:
        tape.thread.stream = before


class Event:
    device = CUDA

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.place = NO_OP

    def record(self, stream: "Stream | None" = None) -> None:
        number = self._tape.thread.stream if stream is None else stream.cuda_stream
        self.place = self._tape.last_on_stream.get(number, NO_OP)

    def wait(self, stream: "Stream | None" = None) -> None:
        wait_for(self._tape, self.place, None if stream is None else stream.cuda_stream)

    def synchronize(self) -> None:
        synchronize(self._tape, [self.place])

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: "Event") -> float:
        return _ELAPSED_MS


class Stream:
    device, device_index, device_type, priority = CUDA, 0, 1, 0

    def __init__(self, tape: Tape, number: int) -> None:
        self._tape = tape
        self.cuda_stream = self.stream_id = number
        self._outer: list[int] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream

    def __enter__(self) -> Self:
        self._outer.append(self._tape.thread.stream)
        self._tape.thread.stream = self.cuda_stream
        return self

    def __exit__(self, *_: object) -> None:
        self._tape.thread.stream = self._outer.pop()

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event(self._tape)
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return self._tape.is_capturing_graph


def _constructed_by(kind: type, construct: Any) -> type:
    """A class that takes PyTorch's arguments, and of which every instance of `kind` is one."""

    class StandIn(type):
        def __call__(cls, *_: Any, **__: Any) -> Any:
            return construct()

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, kind)

    return StandIn(kind.__name__, (), {})


def stream_types(tape: Tape) -> dict[str, type]:
    return {
        "Stream": _constructed_by(Stream, lambda: Stream(tape, tape.new_stream())),
        "Event": _constructed_by(Event, lambda: Event(tape)),
    }


def stream_functions(tape: Tape) -> dict[str, Any]:
    """By their names in `torch.cuda`."""

    def current_stream(*_: Any, **__: Any) -> Stream:
        return Stream(tape, tape.thread.stream)

    def set_stream(stream: Stream) -> None:
        tape.thread.stream = stream.cuda_stream

    return {
        "current_stream": current_stream,
        "default_stream": lambda *_, **__: Stream(tape, 0),
        "set_stream": set_stream,
        "stream": lambda stream: stream or current_stream(),
        "synchronize": lambda *_, **__: synchronize(tape, list(tape.last_on_stream.values())),
    }
