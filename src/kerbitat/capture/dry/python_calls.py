"""Counts what the host does between its ops: Python's calls, and the slow ways from Python into PyTorch's C++."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

from kerbitat.capture.failures import Author, author_of
from kerbitat.capture.patches import Patches
from kerbitat.record.events import AUTOGRAD_FUNCTION, PYTHON_CALL, STREAM_CALL, HostWork

Result = TypeVar("Result")

_INLINED = ("<listcomp>", "<setcomp>", "<dictcomp>")  # no calls since Python 3.12
# PyTorch runs these for the dry run's sake.
_ONLY_FOR_MODES = ("overrides.py", "_python_dispatch.py", "_device.py", "simple_registry.py")
_STREAM_STAND_INS = "streams.py"  # the only functions of the dry run that stand for slow ones
_MONITORING_TOOL = 4  # one of the two numbers that Python has not given to a kind of tool


def _is_static_forward(code: CodeType) -> bool:
    """That marks an autograd function, whose `apply` is not in Python in every release."""
    owner, _, name = code.co_qualname.rpartition(".")
    is_method = bool(owner) and not owner.endswith("<locals>")
    return name == "forward" and is_method and code.co_argcount > 0 and code.co_varnames[0] != "self"


def _kind_of(code: CodeType) -> str:
    """What a call of it counts as, if anything."""
    author = author_of(code.co_filename)
    if author is Author.KERBITAT:
        return STREAM_CALL if code.co_filename.endswith(_STREAM_STAND_INS) else ""
    if _is_static_forward(code):
        return AUTOGRAD_FUNCTION
    is_for_modes = author is Author.PYTORCH and code.co_filename.endswith(_ONLY_FOR_MODES)
    return "" if is_for_modes or code.co_name in _INLINED else PYTHON_CALL


class PythonCalls:
    """Only the thread that started it is counted, and only while no debugger has Python's hook."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()  # by kind, since the last op
        self.is_paused = False
        self._is_on = False
        self._is_traced = False
        self._has_started = False
        self._thread = 0
        self._kinds: dict[tuple[str, str], str] = {}  # not by the code itself: Dynamo's may not be hashable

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
            if not (kind := self._kind(code)):
                return monitoring.DISABLE
            if not self.is_paused and threading.get_ident() == self._thread:
                self._add_call(kind, sys._getframe(1))
            return None

        monitoring.use_tool_id(_MONITORING_TOOL, "kerbitat")
        patches.callback(monitoring.free_tool_id, _MONITORING_TOOL)
        for event in (monitoring.events.PY_START, monitoring.events.PY_RESUME):
            monitoring.register_callback(_MONITORING_TOOL, event, entered)
        monitoring.set_events(_MONITORING_TOOL, monitoring.events.PY_START | monitoring.events.PY_RESUME)
        patches.callback(monitoring.set_events, _MONITORING_TOOL, 0)

    def _traced(self, frame: FrameType, *_: object) -> None:
        if not self.is_paused and (kind := self._kind(frame.f_code)):
            self._add_call(kind, frame)

    def _kind(self, code: CodeType) -> str:
        function = code.co_filename, code.co_qualname
        if function not in self._kinds:
            self._kinds[function] = _kind_of(code)
        return self._kinds[function]

    def _add_call(self, kind: str, frame: FrameType) -> None:
        """What the dry run calls is mostly its own bookkeeping."""
        if frame.f_back is not None and self._kind(frame.f_back.f_code) in (PYTHON_CALL, AUTOGRAD_FUNCTION):
            self.counts[kind] += 1

    def add(self, kind: str) -> None:
        if self._is_on and not self.is_paused and threading.get_ident() == self._thread:
            self.counts[kind] += 1

    def take(self) -> tuple[int, HostWork]:
        """Since this was last asked: Python's calls, or -1 if they are not counted, and the other kinds."""
        calls = self.counts.pop(PYTHON_CALL, 0)
        others = tuple(self.counts.items())
        self.counts.clear()
        return calls if self._is_on else -1, others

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

    def around(self, own: Callable[[Callable[..., Any]], Result], scripts: Callable[..., Any]) -> Result:
        """Calls `own(scripts)`, and counts only what `scripts` does."""
        if self.is_paused or not self._is_on or threading.get_ident() != self._thread:
            return own(scripts)
        hook = sys.gettrace() if self._is_traced else None

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.is_paused = False
            if hook:
                sys.settrace(hook)
            try:
                return scripts(*args, **kwargs)
            finally:
                self.is_paused = True
                if hook:
                    sys.settrace(None)

        return self.uncounted(own, counted)
