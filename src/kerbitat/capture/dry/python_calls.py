"""Counts the Python functions that the code calls between its ops, which is most of what sets two hosts' work apart."""

import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from kerbitat.capture.failures import Author, author_of
from kerbitat.capture.patches import Patches

Result = TypeVar("Result")

_INLINED = ("<listcomp>", "<setcomp>", "<dictcomp>")  # no calls since Python 3.12
_ONLY_FOR_MODES = ("overrides.py", "_python_dispatch.py", "_device.py")  # PyTorch runs these for the dry run's sake.
_MONITORING_TOOL = 4  # one of the two numbers that Python has not given to a kind of tool


def _is_counted(code: CodeType) -> bool:
    author = author_of(code.co_filename)
    is_for_modes = author is Author.PYTORCH and code.co_filename.endswith(_ONLY_FOR_MODES)
    return author is not Author.KERBITAT and not is_for_modes and code.co_name not in _INLINED


class PythonCalls:
    """Only the thread that started it is counted, and only while no debugger has Python's hook."""

    def __init__(self) -> None:
        self.count = 0  # since the last op
        self.is_paused = False
        self._is_on = False
        self._is_traced = False
        self._has_started = False
        self._thread = 0
        self._counted: dict[tuple[str, str], bool] = {}  # not by the code itself: Dynamo's may not be hashable

    def start(self, patches: Patches) -> None:
        """It slows Python down, so it starts only once the model has been built."""
        if self._has_started:
            return
        self._has_started = True
        self._thread = threading.get_ident()
        monitoring = getattr(sys, "monitoring", None)
        if monitoring is None and sys.gettrace() is None:
            self._is_on = self._is_traced = True
            sys.settrace(self._traced)
            patches.callback(sys.settrace, None)
        elif monitoring is not None and monitoring.get_tool(_MONITORING_TOOL) is None:
            self._is_on = True
            self._monitor(monitoring, patches)

    def _monitor(self, monitoring: Any, patches: Patches) -> None:
        def entered(code: CodeType, _: int) -> object:
            if not self._counts(code):
                return monitoring.DISABLE
            if not self.is_paused and threading.get_ident() == self._thread:
                self._add(sys._getframe(1))
            return None

        monitoring.use_tool_id(_MONITORING_TOOL, "kerbitat")
        patches.callback(monitoring.free_tool_id, _MONITORING_TOOL)
        for event in (monitoring.events.PY_START, monitoring.events.PY_RESUME):
            monitoring.register_callback(_MONITORING_TOOL, event, entered)
        monitoring.set_events(_MONITORING_TOOL, monitoring.events.PY_START | monitoring.events.PY_RESUME)
        patches.callback(monitoring.set_events, _MONITORING_TOOL, 0)

    def _traced(self, frame: FrameType, *_: object) -> None:
        if not self.is_paused and self._counts(frame.f_code):
            self._add(frame)

    def _counts(self, code: CodeType) -> bool:
        function = code.co_filename, code.co_name
        if function not in self._counted:
            self._counted[function] = _is_counted(code)
        return self._counted[function]

    def _add(self, frame: FrameType) -> None:
        """What the dry run calls is mostly its own bookkeeping."""
        if frame.f_back is not None and self._counts(frame.f_back.f_code):
            self.count += 1

    def take(self) -> int:
        """The calls since this was last asked, or -1 if they are not counted."""
        count, self.count = self.count, 0
        return count if self._is_on else -1

    def uncounted(self, function: Callable[..., Result], *args: Any) -> Result:
        """Calls it. A context manager would take as long as a small op."""
        if self.is_paused or not self._is_on or threading.get_ident() != self._thread:
            return function(*args)
        self.is_paused = True
        hook = sys.gettrace() if self._is_traced else None
        if hook:
            sys.settrace(None)  # for speed alone
        try:
            return function(*args)
        finally:
            self.is_paused = False
            if hook:
                sys.settrace(hook)
