"""Naming the modules in a recording, and reading the batch size off their inputs."""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules import module as hooks

from kerbitat.capture import batches
from kerbitat.capture.script_steps import global_hooks_unremarked
from kerbitat.notices import Notice
from kerbitat.readers.recording import MODULE_PATH

_MAIN_INPUTS = ("input_ids", "pixel_values", "inputs_embeds", "input_features", "input_values")


class ModuleWatch:
    """Wraps each module's forward in an annotation that holds its path."""

    def __init__(self) -> None:
        self._paths: dict[int, str] = {}
        self._roots: list[torch.nn.Module] = []  # kept alive, so that their ids stay theirs
        self._local = threading.local()
        self._samples: Counter[int] = Counter()  # by outermost module
        self._tokens: Counter[int] = Counter()
        self._passes: Counter[int] = Counter()
        self._length_first: tuple[int, ...] = ()  # (length, batch) of the latest layer that takes them in that order

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._roots.clear)
            enter, leave = _untraced(self._enter), _untraced(self._leave)
            if _has_compiled():  # compiled code checks for global hooks, and would be compiled again
                for module in _hookable_modules():
                    stack.enter_context(module.register_forward_pre_hook(enter))
                    stack.enter_context(module.register_forward_hook(leave, with_kwargs=True, always_call=True))
            else:
                stack.enter_context(global_hooks_unremarked())
                stack.enter_context(hooks.register_module_forward_pre_hook(enter))
                after = stack.enter_context(
                    hooks.register_module_forward_hook(leave, with_kwargs=True, always_call=True)
                )
                stack.callback(hooks._global_forward_hooks_with_kwargs.pop, after.id, None)  # the handle leaves this
            yield

    def restart_count(self) -> None:
        self._samples.clear()
        self._tokens.clear()
        self._passes.clear()

    def batch_and_tokens(self, steps: int) -> tuple[int | None, int | None]:
        """Of one step. A GAN's critic sees each batch several times, so the model that sees least is believed."""
        samples, tokens = (min(counts.values(), default=0) // steps for counts in (self._samples, self._tokens))
        return samples or None, tokens or None

    def batch_notices(self, steps: int) -> list[Notice]:
        if not self._samples:
            return []
        model = min(self._samples, key=self._samples.__getitem__)
        return batches.accumulated(self._samples[model] // steps, self._passes[model] // steps)

    def _open(self) -> list[tuple[torch.nn.Module, Any]]:
        return self._local.__dict__.setdefault("open", [])

    def _enter(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        open_ = self._open()
        if id(module) not in self._paths:
            self._name(module, self._paths[id(open_[-1][0])] if open_ else "")
        if module.__dict__.get("batch_first") is False and args and isinstance(args[0], torch.Tensor):
            self._length_first = tuple(args[0].shape[:2]) if args[0].dim() == 3 else ()
        name = MODULE_PATH + self._paths[id(module)]
        open_.append((module, torch.autograd._record_function_with_args_enter(name)))

    def _leave(self, module: torch.nn.Module, args: tuple[Any, ...], *kwargs_and_output: Any) -> None:
        open_ = self._open()
        if not open_ or open_[-1][0] is not module:  # it was entered before the hooks were there, or while compiled
            return
        torch.autograd._record_function_with_args_exit(open_.pop()[1])
        # PyTorch leaves the keyword arguments out if forward raised.
        if not open_ and len(kwargs_and_output) == 2 and next(module.parameters(), None) is not None:
            self._count(module, _main_input(args, kwargs_and_output[0]))

    def _name(self, root: torch.nn.Module, inside: str) -> None:
        self._roots.append(root)
        own = type(root._modules.get("_orig_mod", root)).__name__  # torch.compile's wrapper goes unnamed
        for path, module in root.named_modules(prefix=f"{inside}.{own}" if inside else own):
            self._paths.setdefault(id(module), path.replace("._orig_mod", ""))

    def _count(self, module: torch.nn.Module, tensor: torch.Tensor | None) -> None:
        if tensor is None:
            return
        self._samples[id(module)] += tensor.shape[1 if tuple(tensor.shape[:2]) == self._length_first else 0]
        self._passes[id(module)] += 1
        if tensor.dim() == 2 and tensor.dtype in (torch.int32, torch.int64):
            self._tokens[id(module)] += tensor.numel()


def _has_compiled() -> bool:
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return compiler is not None and bool(compiler.output_codes.seen)


def _hookable_modules() -> list[torch.nn.Module]:
    """Those of the process that run the same with a hook as without."""
    found = [held for held in gc.get_objects() if issubclass(type(held), torch.nn.Module)]
    modules = [module for module in found if "_forward_hooks" in vars(module)]
    spared: set[int] = set()
    # TorchScript takes no hooks, and an encoder layer gives up its fused kernel if any part of it has one.
    untouchable = (torch.jit.ScriptModule, torch.nn.TransformerEncoderLayer)
    for module in modules:
        if isinstance(module, torch._dynamo.OptimizedModule):
            spared.update(map(id, module._orig_mod.modules()))
        elif isinstance(module, untouchable) or module._compiled_call_impl is not None:
            spared.update(map(id, module.modules()))
        elif type(module).__call__ is not torch.nn.Module.__call__:  # the compiler follows it, and checks for hooks
            spared.add(id(module))
    return [module for module in modules if id(module) not in spared]


def _main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
    for given in (*args, *map(kwargs.get, _MAIN_INPUTS), *kwargs.values()):
        if isinstance(given, torch.Tensor) and not given.is_nested and given.dim() >= 2:
            return given
    return None


def _untraced(hook: Callable[..., None]) -> Callable[..., None]:
    """A hook that torch.compile neither breaks a graph for nor compiles."""
    compiler = torch.__dict__.get("_dynamo")  # not imported for this: that takes a second
    eager = compiler.disable(hook) if compiler else hook

    def guarded(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            eager(*arguments)

    return guarded
