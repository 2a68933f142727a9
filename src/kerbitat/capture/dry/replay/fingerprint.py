"""A number that changes with whatever a model's Python could branch on: its attributes, and the user's globals."""

import dis
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from kerbitat.capture.failures import Author, author_of

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_OPAQUE = (nn.Module, torch.Tensor, type, ModuleType, FunctionType, MethodType)
_MAX_ITEMS = 256  # Of a longer container, only the length counts.
_DEPTH = 2  # as in self.config.use_cache
_REGISTRIES = frozenset({"_parameters", "_buffers", "_modules"})
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", *_REGISTRIES, *_HOOKS}


def fingerprint(modules: list[nn.Module]) -> int:
    """Weights count by their identity alone."""
    seen: dict[int, Any] = {}
    state: list[Any] = []
    functions: list[Any] = []
    for module in modules:
        for name, value in vars(module).items():
            if type(value) in _SCALARS:
                state.append(value)
            elif name in _REGISTRIES:
                state += map(id, value.values())
            elif name in _HOOKS:
                functions += value.values()
                state += value
            elif name not in _BOOKKEEPING:
                state.append(_shallow(value, _DEPTH, seen))
                if callable(value):
                    functions.append(value)
    for kind in set(map(type, modules)):
        functions += _own_methods(kind)
    state += [_shallow(value, _DEPTH, seen) for value in _surroundings(functions)]
    return hash(tuple(state))


def _shallow(value: Any, depth: int, seen: dict[int, Any]) -> Any:
    if type(value) in _SCALARS:
        return value
    if not depth or isinstance(value, _OPAQUE):
        return id(value)
    if id(value) not in seen:
        items: Any = value.values() if isinstance(value, dict) else value
        if not isinstance(value, dict | list | tuple | set | deque):
            items = getattr(value, "__dict__", {}).values()
        inner = [_shallow(item, depth - 1, seen) for item in items] if len(items) <= _MAX_ITEMS else []
        seen[id(value)] = hash((id(value), len(items), *inner))
    return seen[id(value)]


def _is_users(function: Any) -> bool:
    return isinstance(function, FunctionType) and author_of(function.__code__.co_filename) is Author.USER


@cache
def _own_methods(kind: type) -> list[FunctionType]:
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [inner for member in members for inner in _unwrapped(member) if _is_users(inner)]


def _unwrapped(function: Any) -> Iterator[Any]:
    """The function, and what it decorates."""
    while isinstance(function, FunctionType | MethodType | staticmethod | classmethod):
        function = getattr(function, "__func__", function)
        yield function
        function = getattr(function, "__wrapped__", None)


def _surroundings(functions: Iterable[Any]) -> Iterator[Any]:
    """The globals and enclosed variables of the user's functions among these, and of those that they call."""
    pending, visited = list(functions), set()
    while pending:
        function = pending.pop()
        if isinstance(function, MethodType):
            yield function.__self__
        for inner in filter(_is_users, _unwrapped(function)):
            if inner in visited:
                continue
            visited.add(inner)
            values = [inner.__globals__.get(name) for name in _global_names(inner.__code__)]
            for cell in inner.__closure__ or ():
                with suppress(ValueError):  # It is not bound yet.
                    values.append(cell.cell_contents)
            yield from values
            pending += filter(callable, values)


@cache
def _global_names(code: CodeType) -> list[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_global_names(constant))
    return sorted(names)
