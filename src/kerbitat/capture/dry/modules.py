"""Following modules and optimizers: whose op it is, what each storage is for, and when each pass runs."""

import os
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from kerbitat.capture.dry import private
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.history import Input, OptimizerStep, Pass
from kerbitat.capture.dry.operators import tensors_in
from kerbitat.capture.dry.storages import Place
from kerbitat.capture.patches import Patches

RunPass = Callable[[nn.Module, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]


def _is_model(module: nn.Module) -> bool:
    """Losses and transforms are modules too."""
    return next(module.parameters(), None) is not None


def _batch_orders(module: nn.Module) -> list[bool]:
    """For each layer that may take its batch second, whether it takes it first."""
    return [m.batch_first for m in module.modules() if isinstance(m, nn.RNNBase | nn.MultiheadAttention)]


def _is_one_image(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.is_floating_point() and item.dim() == 3 and item.size(0) in (1, 3)


class Modules:
    def __init__(self, dispatcher: Dispatcher, patches: Patches) -> None:
        self._run, self._patches = dispatcher, patches
        self._names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._parameters: weakref.WeakValueDictionary[int, nn.Parameter] = weakref.WeakValueDictionary()
        self._borrowed: set[int] = set()
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # of models and optimizers
        self._counter = count()
        self._optimizer_depth = 0  # An optimizer's step may call its base class's, or another optimizer's.
        self._pid = os.getpid()  # A data loader's forked workers inherit the patches.
        self.run_pass: RunPass = lambda module, forward, args, kwargs: forward()

    def install(self) -> None:
        patches = self._patches
        patches.wrap(nn.Parameter, "__new__", self._new_parameter)
        private.wrap_module_call(patches, self._call)
        private.wrap_module_conversion(patches, self._convert)
        patches.wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)
        uncounted = self._run.tape.python.uncounted
        patches.enter_context(register_optimizer_step_pre_hook(partial(uncounted, self._before_optimizer)))
        patches.enter_context(register_optimizer_step_post_hook(partial(uncounted, self._after_optimizer)))

    def _is_real(self, tensor: Any) -> bool:
        with private.no_function_modes():
            return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided

    def _without_data(self, tensor: torch.Tensor) -> torch.Tensor:
        twin = self._run.ledger.meta_like(tensor, Place.HOST)
        with private.real_cpu():
            if tensor.numel() <= 16:  # a learned temperature or scale, which code may read
                self._run.values.keep(twin, tensor, guessed=False)
        return twin

    def _new_parameter(
        self, original: Any, cls: type, data: Any = None, requires_grad: bool = True, **more: Any
    ) -> Any:
        """Layers make their weights with `torch.empty`, whose pages are dropped here before anything touches them."""
        if self._run.is_tracing:
            return original(cls, data, requires_grad, **more)
        if self._is_real(data) and type(data) is torch.Tensor:
            data = self._without_data(data)
        parameter = original(cls, data, requires_grad, **more)
        self._parameters[id(parameter)] = parameter
        self._run.ledger.label(parameter, "weights")
        return parameter

    def _convert(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """A model made before the dry run has real weights, which are set aside and given back at the end."""
        buffers = private.own_buffers(module)
        self._patches.callback(buffers.update, {name: b for name, b in buffers.items() if self._is_real(b)})
        for parameter in module.parameters(recurse=False):
            if nn.parameter.is_lazy(parameter) and self._run.ledger.place(parameter) is None:
                with private.no_function_modes():  # Moved from the CPU to meta, it would stop being lazy.
                    private.swap_contents(parameter, nn.Parameter(self._without_data(parameter)))
            elif self._is_real(parameter):
                aside = nn.Parameter(self._without_data(parameter), parameter.requires_grad)
                private.swap_contents(parameter, aside)
                self._patches.callback(private.swap_contents, parameter, aside)
                self._parameters[id(parameter)] = parameter
                self._borrowed.add(id(parameter))
        converted = original(module, *args, **kwargs)
        for tensor in (*module.parameters(recurse=False), *buffers.values()):
            self._run.ledger.label(tensor, "weights")
        return converted

    def called(self) -> list[nn.Module]:
        """The modules that have run, and all that they hold."""
        return list(self._names)

    def label_weights(self) -> None:
        buffers = [buffer for module in self.called() for buffer in private.own_buffers(module).values()]
        with private.no_function_modes():
            for tensor in (*self._parameters.values(), *buffers):
                self._run.ledger.label(tensor, "weights")
            sized = (p for p in self._parameters.values() if not nn.parameter.is_lazy(p))
            self._run.weight_shapes = {tuple(sorted(parameter.shape)) for parameter in sized}

    def after_backward(self) -> None:
        self._run.history.backwards += 1
        with private.no_function_modes():
            for parameter in list(self._parameters.values()):
                self._run.ledger.label(parameter.grad if parameter.is_leaf else None, "gradients")

    def _name(self, module: nn.Module) -> str:
        """Its path from the outermost module that was called, which goes by its class."""
        running = self._run.tape.modules
        if module not in self._names:
            root = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
            prefix = ".".join([*running[-1:], type(root).__name__])
            self._names[module] = prefix
            for name, child in root.named_modules(prefix=prefix):
                self._names[child] = name
        return self._names[module]

    def _number(self, owner: object) -> int:
        if not isinstance(owner, Hashable):
            return id(owner)
        if owner not in self._numbers:
            self._numbers[owner] = next(self._counter)
        return self._numbers[owner]

    def _call(self, original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._run.is_tracing:
            return original(module, *args, **kwargs)

        def forward() -> Any:
            running = self._run.tape.modules
            running.append(self._name(module) if isinstance(module, Hashable) else type(module).__name__)
            try:
                return original(module, *args, **kwargs)
            finally:
                running.pop()

        python = self._run.tape.python
        is_inside = self._run.is_in_pass or private.in_backward()
        if is_inside or os.getpid() != self._pid or not python.uncounted(_is_model, module):
            return forward()
        python.start(self._patches)
        return python.around(partial(self._pass, module, args, kwargs), forward)

    def _pass(self, module: nn.Module, args: Any, kwargs: dict[str, Any], forward: Callable[[], Any]) -> Any:
        run, history = self._run, self._run.history
        if isinstance(module, Hashable) and module not in self._names:
            self._name(module)
            self.label_weights()
        with private.no_function_modes():
            inputs = _tensors_inside(
                [*args, *(kwargs[name] for name in sorted(kwargs, key=lambda n: "input" not in n))]
            )
            inherited, size = run.tags_of(inputs), self._input_of(module, args, inputs)
            trainable = next((id(weight) for weight in module.parameters() if weight.requires_grad), None)
        del inputs
        first_op, run.is_in_pass = len(run.tape.ops), True
        try:
            out = self.run_pass(module, forward, args, kwargs)
        finally:
            run.is_in_pass = False
        self._label_cache(getattr(out, "past_key_values", None))
        if len(run.tape.ops) == first_op:  # Its weights are on the CPU.
            return out
        model, tag = self._number(module), 1 << len(history.passes)
        with private.no_function_modes():
            outputs = _tensors_inside(out)
            run.tag(outputs, tag | inherited)
        previous = history.passes[-1] if history.passes else None
        finished = Pass(
            model=model,
            tag=tag,
            first_op=first_op,
            end_op=len(run.tape.ops),
            input=size,
            has_grad=torch.is_grad_enabled(),
            is_training=module.training,
            trainable=trainable,
            micro_batch=history.backwards + history.sends,
            continues=previous is not None and previous.model == model and bool(previous.tag & inherited),
            is_traceable=bool(outputs),
        )
        history.add(finished)
        return out

    def _label_cache(self, cache: Any) -> None:
        """The keys and values in one of Hugging Face's caches."""
        for name in ("self_attention_cache", "cross_attention_cache"):
            if hasattr(cache, name):
                self._label_cache(getattr(cache, name))
        for layer in getattr(cache, "layers", ()):
            for tensor in tensors_in(vars(layer).values()):
                self._run.ledger.label(tensor, "kv_cache")

    def _input_of(self, module: nn.Module, args: Any, inputs: list[torch.Tensor]) -> Input:
        first = next((tensor for tensor in inputs if self._run.ledger.place(tensor) is Place.GPU), None)
        if first is None or first.dim() < 2:
            return Input()
        if args and isinstance(args[0], list | tuple) and all(map(_is_one_image, args[0])):  # as detectors take them
            return Input(len(args[0]))
        orders = _batch_orders(module) if first.dim() <= 3 else []
        axis = 1 if orders and not any(orders) else 0
        if first.dim() == 2 and first.dtype in (torch.int32, torch.int64):
            return Input(first.shape[axis], first.numel(), first.shape[1 - axis])
        return Input(first.shape[axis])

    def _new_optimizer(self, original: Any, optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._run.history.has_optimizer = True

    def _before_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._run.tape.optimizing = True
        self._optimizer_depth += 1
        weights = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        self._run.history.optimized |= weights
        if id(optimizer) not in self._borrowed and not weights.isdisjoint(self._borrowed):
            self._borrowed.add(id(optimizer))
            state = optimizer.state
            self._patches.set(optimizer, "state", type(state)(dict))

    def _after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizer_depth -= 1
        for tensor in private.tree_leaves(list(optimizer.state.values())):
            self._run.ledger.label(tensor, "optimizer")
        if not self._optimizer_depth:
            self._run.tape.optimizing = False
            self.optimizer_stepped(optimizer)

    def as_one_step(self, owner: object, update: Callable[[], Any]) -> Any:
        """For a library that steps its optimizer once for each part of the weights."""
        self._run.tape.optimizing = True
        self._optimizer_depth += 1
        try:
            result = update()
        finally:
            self._optimizer_depth -= 1
            self._run.tape.optimizing = False
        self.optimizer_stepped(owner)
        return result

    def optimizer_stepped(self, optimizer: object) -> None:
        self._run.history.add(OptimizerStep(self._number(optimizer), len(self._run.tape.ops)))


def _tensors_inside(value: Any) -> list[torch.Tensor]:
    return [private.unwrapped(leaf) for leaf in private.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
