"""Decodes a Chrome trace a batch of events at a time, so that memory does not grow with the text."""

import re
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from kerbitat.errors import InputError
from kerbitat.notices import Notice, NoticeKind, Weight
from kerbitat.readers.kineto.json_repair import Broken, Unfinished, mend
from kerbitat.readers.kineto.schema import Event, Header, decode_tolerantly
from kerbitat.readers.source import Source

MAX_EVENT_BYTES = 8 << 20  # also of what stands before and after the events
MAX_EXPANSION = 100  # every event has its own timestamp, so the most repetitive real traces shrink about 30 times
_DAMAGED_SHARE = 0.001  # more unreadable events than this, and the totals could mislead
_MOST_DAMAGED = 1000

_EVENTS_BEGIN = re.compile(rb'\A\s*\[|"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb'\}\s*+,\s*+(?=\{\s*+["}])')
_SEPARATORS = re.compile(rb"[\s,]*+")
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

_decode_batch = msgspec.json.Decoder(list[Event]).decode
_decode_event = msgspec.json.Decoder(Event, strict=False).decode

_REPAIRED = NoticeKind(
    "trace_repaired", Weight.REMARK, "The file is not valid JSON ({faults}); repaired it in {count:,} place(s)."
)
_UNREADABLE = NoticeKind(
    "unreadable_events", Weight.MINOR, "Left out {count:,} unreadable event(s), the first at {first}."
)
_CUT_OFF = NoticeKind(
    "trace_cut_off",
    Weight.MAJOR,
    "The file is cut off at byte {byte:,}; recovered the {events:,} events before that. GPU work may be missing, which "
    "would make the step look too short.",
)


class TraceJson:
    """Iterate `batches()`; after that `header` and `notices()` are complete."""

    def __init__(self, source: Source) -> None:
        self.header = Header()
        self._source = source
        source.max_expansion = MAX_EXPANSION
        self._pieces = source.pieces()
        self._text = b""  # read and not yet decoded
        self._offset = 0  # of _text in the file
        self._events = self._mended = self._damaged = 0
        self._faults: set[str] = set()
        self._first_damage = ""
        self._closed = False  # the list of events has ended

    def batches(self) -> Iterator[list[Event]]:
        before = self._skip_to_events()
        more = True
        while more and not self._closed:
            more = self._read_more()
            batch = self._whole_events()
            if not batch or not more:
                batch += self._events_one_by_one()
            self._events += len(batch)
            yield batch
        if self._damaged > _DAMAGED_SHARE * self._events:
            raise self._beyond_repair(self._first_damage)
        while len(self._text) < MAX_EVENT_BYTES // 2 and self._read_more():
            pass
        self._read_header(before)

    def notices(self) -> list[Notice]:
        found = []
        if self._faults:
            found.append(_REPAIRED(faults=", ".join(sorted(self._faults)), count=self._mended))
        if self._damaged:
            found.append(_UNREADABLE(count=self._damaged, first=self._first_damage))
        if not self._closed:
            found.append(_CUT_OFF(byte=self._offset + len(self._text), events=self._events))
        return found

    def _read_more(self) -> bool:
        if len(self._text) > MAX_EVENT_BYTES:
            raise self._beyond_repair(f"byte {self._offset:,}: no event ends within {MAX_EVENT_BYTES >> 20} MiB")
        piece = next(self._pieces, None)
        self._text += piece or b""
        return piece is not None

    def _consume(self, size: int) -> None:
        self._text = self._text[size:]
        self._offset += size

    def _skip_to_events(self) -> bytes:
        while not (found := _EVENTS_BEGIN.search(self._text)):
            if len(self._text) > MAX_EVENT_BYTES or not self._read_more():
                raise InputError(
                    f'{self._source.path} is JSON without a "traceEvents" list, so it is not a profiler trace. '
                    "Write one with torch.profiler's export_chrome_trace(), or with `kerbitat profile`."
                )
        before = self._text[: found.end()]
        self._consume(found.end())
        return before

    def _whole_events(self) -> list[Event]:
        """The fast way: everything up to the last gap between two events, in one call."""
        gaps = list(_BETWEEN_EVENTS.finditer(self._text, max(0, len(self._text) - 16384)))
        if not gaps:
            return []
        try:
            batch = _decode_batch(b"".join((b"[", memoryview(self._text)[: gaps[-1].start() + 1], b"]")))
        except _UNDECODABLE:
            return []
        self._consume(gaps[-1].end())
        return batch

    def _events_one_by_one(self) -> list[Event]:
        text, position = self._text, 0
        batch = []
        gaps = _BETWEEN_EVENTS.finditer(text)
        gap = next(gaps, None)
        while (position := _SEPARATORS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            if text[position] == ord("]"):
                self._closed = True
                break
            while gap and gap.start() < position:
                gap = next(gaps, None)
            try:
                event, position = self._next_event(position, gap)
            except Unfinished:
                break
            except Broken as broken:
                after = _BETWEEN_EVENTS.search(text, max(position + 1, broken.position - 1))
                self._note_damage(broken)
                position = after.end() if after else len(text)
            else:
                batch.append(event)
        self._consume(position)
        return batch

    def _next_event(self, start: int, gap: re.Match[bytes] | None) -> tuple[Event, int]:
        if gap:
            with suppress(*_UNDECODABLE):
                return _decode_event(memoryview(self._text)[start : gap.start() + 1]), gap.end()
        mended = mend(self._text, start)
        try:
            event = decode_tolerantly(mended.text)
        except _UNDECODABLE as error:
            raise Broken(start, str(error)) from error
        self._note_faults(mended.faults)
        return event, mended.end

    def _read_header(self, before: bytes) -> None:
        """The trace's own fields stand on both sides of the events, and those after them may be lost."""
        if before.lstrip() == b"[":
            return
        for after in (self._text if self._closed else b"]}", b"]}"):
            with suppress(Broken, Unfinished, *_UNDECODABLE):
                mended = mend(before + after)
                self.header = msgspec.json.decode(mended.text, type=Header, strict=False)
                self._note_faults(mended.faults)
                return
        self._note_faults(frozenset(["an unreadable header"]))

    def _note_faults(self, faults: frozenset[str]) -> None:
        self._mended += bool(faults)
        self._faults |= faults

    def _note_damage(self, broken: Broken) -> None:
        self._damaged += 1
        self._first_damage = self._first_damage or f"byte {self._offset + broken.position:,}: {broken}"
        if self._damaged > _MOST_DAMAGED:
            raise self._beyond_repair(self._first_damage)

    def _beyond_repair(self, where: str) -> InputError:
        unpacked = " (counted after unpacking)" if self._source.compressed else ""
        return InputError(f"{self._source.path} is beyond repair. It breaks at {where}{unpacked}. Export it again.")
