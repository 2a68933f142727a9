"""Changes to other people's objects that are all undone together."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ABSENT = object()
_SUBCLASSABLE = 1 << 10  # Py_TPFLAGS_BASETYPE
_BUILT_IN_HOMES = ("posix", "nt", "_io")  # The import system calls these, and has to get the real functions.


class Patches(ExitStack):
    """A module imported meanwhile may keep a patched function, so each one turns back into the original."""

    def __init__(self) -> None:
        super().__init__()
        self.active = True
        self._replacements: dict[int, Any] = {}  # by the id of what they replace
        self._import_watcher: _ImportWatcher | None = None

    def __exit__(self, *details: Any) -> Any:
        self.active = False
        return super().__exit__(*details)

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def set_variable(self, name: str, value: str) -> None:
        """Set an environment variable."""
        before = os.environ.get(name)
        os.environ[name] = value
        if before is None:
            self.callback(os.environ.pop, name, None)
        else:
            self.callback(os.environ.__setitem__, name, before)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper(original, *args, **kwargs)` called in place of a function or class, if this release has it."""
        original = getattr(owner, name, None)
        if original is None:
            return

        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        patched: Any = (
            _stand_in_class(original, call) if isinstance(original, type) else functools.wraps(original)(call)
        )
        if isinstance(owner, ModuleType):
            self._replacements[id(original)] = patched
            if getattr(original, "__module__", None) in _BUILT_IN_HOMES:
                patched.__module__ = owner.__name__  # where pickle will look for it
        is_unbound = isinstance(owner, type) and isinstance(vars(owner).get(name), staticmethod | classmethod)
        self.set(owner, name, staticmethod(patched) if is_unbound else patched)

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self.wrap(owner, name, lambda _, *args, **kwargs: function(*args, **kwargs))

    def follow_aliases(self) -> None:
        """Patch what `from module import function` copied before the function was wrapped."""
        replacements = self._replacements
        for module_name, module in list(sys.modules.items()):
            if module_name in _BUILT_IN_HOMES or type(module) is not ModuleType:
                continue
            names = vars(module)
            if not replacements.keys().isdisjoint(map(id, list(names.values()))):
                for name, value in list(names.items()):
                    if id(value) in replacements:
                        self.set(module, name, replacements[id(value)])

    def when_imported(self, name: str, install: Callable[[Any], None]) -> None:
        """Call `install(module)` now if the module is loaded, or else as soon as it is. This never imports it."""
        if sys.modules.get(name) is not None:
            install(sys.modules[name])
            return
        if self._import_watcher is None:
            self._import_watcher = _ImportWatcher()
            sys.meta_path.insert(0, self._import_watcher)
            self.callback(self._import_watcher.close)
        self._import_watcher.waiting.setdefault(name, []).append(install)


def _stand_in_class(real: type, construct: Callable[..., Any]) -> type:
    """A class that makes its instances with `construct`. It still works in `isinstance`, and as a base class."""
    real_metaclass: Any = type(real)

    class StandIn(real_metaclass):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real) if cls is stand_in else super().__instancecheck__(instance)

    bases = (real,) if real.__flags__ & _SUBCLASSABLE else ()
    stand_in: Any = StandIn(real.__name__, bases, {"__module__": real.__module__, "__doc__": real.__doc__})
    return stand_in


class _ImportWatcher:
    """An entry of `sys.meta_path` that lets the others find a module, and runs callbacks once it has loaded."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}

    def close(self) -> None:
        self.waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, functools.partial(self._loaded, name))  # type: ignore[assignment]
        return spec

    def _loaded(self, name: str) -> None:
        for install in self.waiting.pop(name, ()):
            install(sys.modules[name])


class _WatchedLoader:
    def __init__(self, loader: Any, on_loaded: Callable[[], None]) -> None:
        self._loader = loader
        self._on_loaded = on_loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._on_loaded()
