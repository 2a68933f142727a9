"""Takes any arguments or results apart into their tensors and the rest, and puts them together around new tensors."""

import io
import pickle
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

_MAX_OBJECTS = 20_000  # A KV cache of 126 layers has about 3,000.
_BY_IDENTITY = (type, FunctionType, BuiltinFunctionType, ModuleType, torch.nn.Module)


class Contents(NamedTuple):
    skeleton: bytes  # a pickle, which only this process ever reads
    tensors: list[torch.Tensor]
    shared: list[object]  # classes, functions and modules, which are not copied


class _Splitter(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.fast = True  # with no memo, so that equal values give equal bytes
        self.tensors: list[torch.Tensor] = []
        self.shared: list[object] = []
        self._numbers: dict[int, int] = {}
        self._objects = 0

    def persistent_id(self, item: Any) -> int | None:
        """Tensors are numbered from 0 upwards, and shared objects from -1 downwards."""
        self._objects += 1
        if self._objects > _MAX_OBJECTS:
            raise pickle.PicklingError("too large")
        if id(item) not in self._numbers:
            if isinstance(item, torch.Tensor):
                self._numbers[id(item)] = len(self.tensors)
                self.tensors.append(item)
            elif isinstance(item, _BY_IDENTITY):
                self.shared.append(item)
                self._numbers[id(item)] = -len(self.shared)
        return self._numbers.get(id(item))


def take_apart(value: Any) -> Contents | None:
    file = io.BytesIO()
    splitter = _Splitter(file)
    try:
        splitter.dump(value)
    except Exception:  # An object's own __reduce__ can raise anything.
        return None
    return Contents(file.getvalue(), splitter.tensors, splitter.shared)


class _Joiner(pickle.Unpickler):
    parts: Sequence[object] = ()

    def persistent_load(self, number: int) -> object:
        return self.parts[number]


def put_together(skeleton: bytes, tensors: Sequence[torch.Tensor], shared: Sequence[object]) -> Any:
    joiner = _Joiner(io.BytesIO(skeleton))
    joiner.parts = [*tensors, *reversed(shared)]
    return joiner.load()
