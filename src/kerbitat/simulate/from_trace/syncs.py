"""The kernels that a synchronising call waits for."""

import numpy as np

from kerbitat.record import HostCall, Profile
from kerbitat.simulate.engine import QUEUE_LAUNCHES
from kerbitat.simulate.from_trace.steps import Step
from kerbitat.simulate.from_trace.streams import NO_ITEM, Streams

SYNC_KINDS = ("device_sync", "stream_sync", "event_sync")

# All chosen.
_CLOCK_SKEW_US = 20.0  # between the host's clock and the GPU's
_SEARCHED_LAUNCHES = 2 * QUEUE_LAUNCHES  # Any earlier kernel has long ended.
_IDLE_STREAMS_AWAITED = 32  # as many as PyTorch has in a pool


class SyncTargets:
    """It is asked about a step's syncs in their order."""

    def __init__(self, profile: Profile, step: Step, streams: Streams) -> None:
        self._host_calls = profile.host_calls
        self._streams = streams
        self._end_us = step.kernel_end_us
        self._launched_at_device_sync = 0  # the last so far
        self._awaited_by_device_sync = np.zeros(0, np.int64)

    def of(self, sync: HostCall, launched: int) -> list[int]:
        """`launched` is the number of kernels that were launched before the call."""
        if sync.kind == "device_sync":
            return self._last_of_each_stream(launched)
        item = self._awaited_by(sync, launched)
        return [] if item == NO_ITEM else [item]

    def _last_of_each_stream(self, launched: int) -> list[int]:
        """A stream that has got no work since the last device sync needs no second wait, so those are left out.

        The most recently used stay, for a what-if may remove the earlier sync, as a CUDA graph does.
        """
        already_awaited = self._awaited_by_device_sync[-_IDLE_STREAMS_AWAITED:]
        items = np.append(already_awaited, np.arange(self._launched_at_device_sync, launched))
        follower = self._streams.next[items]
        is_last = (follower == NO_ITEM) | (follower >= launched)
        self._launched_at_device_sync = launched
        self._awaited_by_device_sync = items[is_last]
        return self._awaited_by_device_sync.tolist()

    def _awaited_by(self, sync: HostCall, launched: int) -> int:
        """For a sync with a stream or an event."""
        if sync.kind == "stream_sync" and sync.stream >= 0:
            return self._streams.last_launched_before(sync.stream, sync.start_us)
        if sync.kind == "event_sync" and sync.waits_for >= 0:
            record = self._host_calls[sync.waits_for]
            if record.stream >= 0:
                return self._streams.last_launched_before(record.stream, min(record.start_us, sync.start_us))
        return self._guessed_from_times(sync, launched)

    def _guessed_from_times(self, sync: HostCall, launched: int) -> int:
        """Where the trace names no stream: the last kernel that ended during the call."""
        if not launched:
            return NO_ITEM
        last_launched = launched - 1
        is_stream_sync = sync.kind == "stream_sync"
        returned_us = sync.start_us + sync.duration_us + _CLOCK_SKEW_US
        if is_stream_sync and self._end_us[last_launched] <= returned_us:
            return last_launched  # PyTorch synchronises the stream on which it has just queued a copy.

        recent = np.arange(max(0, launched - _SEARCHED_LAUNCHES), launched)
        recent_end_us = self._end_us[recent]
        ended_during = recent[(recent_end_us > sync.start_us) & (recent_end_us <= returned_us)]
        if len(ended_during):
            return int(ended_during[self._end_us[ended_during].argmax()])
        return last_launched if is_stream_sync and len(self._streams) == 1 else NO_ITEM
