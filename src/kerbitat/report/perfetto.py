"""A predicted timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

import msgspec

from kerbitat.prediction.results import Timeline
from kerbitat.report.text import plain


def to_perfetto(timeline: Timeline) -> bytes:
    tracks = {name: index for index, name in enumerate(sorted({span.track for span in timeline.spans}), 1)}
    names = {name: plain(name) for name in {span.name for span in timeline.spans}}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "process_name", "pid": 1, "args": {"name": f"Predicted step on {timeline.gpu}"}}
    ]
    events += (
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": {"name": track}}
        for track, tid in tracks.items()
    )
    for span in timeline.spans:
        # Perfetto counts in nanoseconds, and drops a span that overlaps its neighbour by one: round the ends alike.
        start, end = round(span.start_us * 1e3), round((span.start_us + span.duration_us) * 1e3)
        event = {"ph": "X", "name": names[span.name], "cat": span.category, "pid": 1, "tid": tracks[span.track]}
        events.append(event | {"ts": start / 1e3, "dur": (end - start) / 1e3})
    return msgspec.json.encode({"displayTimeUnit": "ms", "traceEvents": events})
