"""The mode that turns "cuda" into "meta" on the way in, and answers as CUDA would on the way out."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kerbitat.capture.dry import private
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.storages import CPU, CUDA, META, Place
from kerbitat.ops.builtin.views import KEPT_WIDE

DEVICES = {Place.GPU: CUDA, Place.HOST: CPU, Place.META: META}
_PLACES = {"cuda": Place.GPU, "cpu": Place.HOST, "meta": Place.META}
_ANSWERS: dict[Any, Callable[[Place], Any]] = {
    Tensor.device.__get__: DEVICES.get,
    Tensor.is_cuda.__get__: lambda place: place is Place.GPU,
    Tensor.is_cpu.__get__: lambda place: place is Place.HOST,
    Tensor.is_meta.__get__: lambda place: place is Place.META,
    Tensor.get_device: lambda place: 0 if place is Place.GPU else -1,
}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)


def place_named(device: Any) -> Place | None:
    return Place.GPU if isinstance(device, int) else _PLACES.get(torch.device(device).type)


def _without_ordinals(args: Any) -> list[Any]:
    """A bare number names an accelerator, which a CPU-only build refuses."""
    return [CUDA if type(argument) is int else argument for argument in args]


def _is_frozen_wrapper(tensor: Tensor) -> bool:
    return private.inner_tensors(tensor)[0] is not tensor and not tensor.requires_grad


class DeviceMode(TorchFunctionMode):
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._run = dispatcher
        self._place = dispatcher.ledger.place
        self._constructors = private.device_constructors()
        self._handlers: dict[Any, Callable[..., Any]] = {
            Tensor.to: self._to,
            Tensor.cuda: self._cuda,
            Tensor.cpu: lambda tensor, **options: self._to(tensor, CPU, **options),
            Tensor.float: self._float,
            Tensor.type: self._type,
            Tensor.type_as: lambda tensor, other: self._to(tensor, other),
            Tensor.new_tensor: self._new_tensor,
            Tensor.pin_memory: self._pin,
            Tensor.is_pinned: lambda tensor, *_, **__: dispatcher.ledger.is_pinned(tensor),
            Tensor.data_ptr: self._data_ptr,
            Tensor.data.__set__: self._set_data,
            torch.device: partial(self._naming_device, torch.device),
            private.parse_to: partial(self._naming_device, private.parse_to),
            Tensor.__getitem__: partial(self._index, Tensor.__getitem__),
            Tensor.__setitem__: partial(self._index, Tensor.__setitem__),
        }
        self._handlers |= {function: partial(self._from_data, function) for function in _FROM_DATA}
        for function in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__):
            self._handlers[function] = partial(self._with_values, function)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if not self._run.active:
            return func(*args, **kwargs)
        if answer := _ANSWERS.get(func):
            place = self._place(args[0])
            return func(*args) if place is None else answer(place)
        if func in self._constructors and kwargs.get("device") is None and private.default_device() is not None:
            kwargs = kwargs | {"device": private.default_device()}
        if kwargs.get("pin_memory"):
            return self._pin(self.__torch_function__(func, types, args, kwargs | {"pin_memory": False}))
        if handler := self._handlers.get(func):
            return handler(*args, **kwargs)
        if kwargs.get("device") is not None and (place := place_named(kwargs["device"])) in (Place.GPU, Place.META):
            return self._in(place, func, *args, **kwargs | {"device": META})
        return func(*args, **kwargs)

    def _in(self, place: Place | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._run.thread
        before, thread.wanted = thread.wanted, place
        try:
            return function(*args, **kwargs)
        finally:
            thread.wanted = before

    def _naming_device(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if type(kwargs.get("device")) is int:
            kwargs["device"] = CUDA
        if args and isinstance(args[0], Tensor) and (place := self._place(args[0])) is not None:
            args = (DEVICES[place], args[0].dtype, *args[1:])
        return function(*_without_ordinals(args[:1]), *args[1:], **kwargs)

    def _to(self, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
        if "other" in kwargs:
            args = (kwargs.pop("other"),)
        device, dtype, non_blocking, layout = self._naming_device(private.parse_to, *args, **kwargs)
        options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": layout or torch.preserve_format}
        here = self._place(tensor)
        there = None if device is None else place_named(device)
        if here is not None and (device is None or there is here):
            return Tensor.to(tensor, copy=copy, **options)  # A subclass's own `to` has called this one.
        if here is not None and _is_frozen_wrapper(tensor):  # Its own `to` would see only meta tensors, and move none.
            moved = private.with_inner_tensors(tensor, lambda inner: self._to(inner, device, non_blocking=non_blocking))
            return moved if dtype in (None, tensor.dtype) else Tensor.to(moved, dtype)
        if there in (Place.GPU, Place.META):
            return self._in(there, Tensor.to, tensor, device=META, copy=True, **options)
        return Tensor.to(tensor, device=device, copy=copy, **options)

    def _float(self, tensor: Tensor, **options: Any) -> Tensor:
        """Where this does nothing, it would be a cast under autocast: the precision what-if needs to know."""
        result = Tensor.float(tensor, **options)
        if result is tensor and type(tensor) is Tensor and self._place(tensor) is Place.GPU:
            self._run.record(KEPT_WIDE, [tensor], tensor)
        return result

    def _cuda(self, tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return self._to(tensor, CUDA, non_blocking=non_blocking, **options)

    def _type(self, tensor: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
        if isinstance(dtype, torch.dtype):
            return tensor.to(dtype)
        if dtype is None:
            name = torch.empty(0, dtype=tensor.dtype, device=CPU).type()
            return name.replace("torch.", "torch.cuda.") if self._place(tensor) is Place.GPU else name
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        device = CUDA if ".cuda." in name else CPU
        return self._to(tensor, device, getattr(torch, name.rpartition(".")[2]).dtype, non_blocking)

    def _from_data(self, function: Any, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        """Built on the CPU and then moved, as CUDA does, so that the values are known."""
        data = args[0] if args else kwargs.pop("data" if "data" in kwargs else "obj")
        if len(args) > 1:
            kwargs["dtype"] = args[1]
        requires_grad = kwargs.pop("requires_grad", False)
        if isinstance(data, Tensor) and self._place(data) is not None:
            copy = function is torch.tensor or bool(kwargs.get("copy"))
            tensor = self._to(data.detach() if copy else data, device=device, dtype=kwargs.get("dtype"), copy=copy)
        else:
            if isinstance(data, list | tuple):
                data = self._with_numbers(data)
            tensor = self._to(function(data, device=CPU, **kwargs), device=device)
        return tensor.requires_grad_() if requires_grad else tensor

    def _with_numbers(self, data: Any) -> Any:
        """`torch.tensor([a, b])` reads each element that is a tensor."""
        if isinstance(data, list | tuple) and not {int, float, bool}.issuperset(map(type, data)):
            return [self._with_numbers(item) for item in data]
        return data.detach().cpu() if isinstance(data, Tensor) and data.is_meta else data

    def _new_tensor(self, tensor: Tensor, data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Tensor:
        place = self._place(tensor)
        if device is None:
            device = tensor.device if place is None else DEVICES[place]
        return self._from_data(torch.tensor, data, dtype=dtype or tensor.dtype, device=device, **options)

    def _index(self, function: Any, tensor: Tensor, index: Any, *value: Any) -> Any:
        """PyTorch would turn a list of positions into a meta tensor, and lose them."""

        def converted(item: Any) -> Any:
            plain = isinstance(item, list) and item and {int, bool}.issuperset(map(type, item))
            return self._from_data(torch.tensor, item, device=CUDA) if plain else item

        if self._place(tensor) is Place.GPU:
            index = tuple(map(converted, index)) if type(index) is tuple else converted(index)
        return function(tensor, index, *value)

    def _data_ptr(self, tensor: Tensor) -> int:
        if self._place(tensor) in (None, Place.META) or tensor.layout is not torch.strided:
            return tensor.data_ptr()
        return self._run.ledger.address(tensor.untyped_storage()) + int(tensor.storage_offset()) * tensor.itemsize

    def _pin(self, tensor: Tensor, device: Any = None) -> Tensor:
        if tensor.is_meta or self._run.ledger.is_pinned(tensor):
            return tensor
        pinned = tensor.clone()
        self._run.ledger.pin(pinned)
        return pinned

    def _set_data(self, tensor: Tensor, data: Tensor) -> None:
        """PyTorch lets `.data` change between the CPU and CUDA, but not between the CPU and meta."""
        if tensor.is_meta and not data.is_meta:
            data = self._run.ledger.meta_like(data, Place.HOST)
        elif data.is_meta and not tensor.is_meta:
            private.swap_contents(tensor, data.detach().requires_grad_(tensor.requires_grad))
        tensor.data = data

    def _with_values(self, function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._place(tensor) in (Place.GPU, Place.HOST):
            tensor = tensor.detach().cpu()
            with private.real_cpu():
                tensor = self._run.values.real(tensor)
        return function(tensor, *args, **kwargs)
