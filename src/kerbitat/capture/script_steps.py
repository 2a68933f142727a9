"""Finding where the steps of an unmodified script end, through PyTorch's public hooks."""

import gc
import os
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from kerbitat.capture.script import StopScript

StepBy = Literal["auto", "optimizer", "module", "script"]

# A member is given up on once another has acted this often without it. A WGAN's critic steps 5 to 10 times a round.
PATIENCE = 12
# Rounds of module calls during which an optimizer may still turn up: scripts probe a model before they train it.
TRIAL_ROUNDS = 3


class Rounds:
    """Cuts a stream of actors (optimizers, or modules) into rounds in which each of them acts at least once."""

    def __init__(self, expected: Iterable[int] = ()) -> None:
        self.members = set(expected)
        self.count = 0  # rounds since the members last changed
        self._acted: Counter[int] = Counter()

    def ends_with(self, actor: int) -> bool:
        self._acted[actor] += 1
        if actor not in self.members:
            self.members.add(actor)
            self.count = 0
        elif len(self._acted) < len(self.members):
            if self._acted[actor] < PATIENCE:
                return False
            self.members, self.count = set(self._acted), 0
        self._acted.clear()
        self.count += 1
        return True


class StepFinder:
    """While entered, calls `on_step(n)` at the end of the script's nth step.

    A step ends when every optimizer has stepped, so it holds all of an accumulation and both halves of a GAN. With no
    optimizer, it ends when every outermost module has returned. `n` starts again at 1 when that rule changes, as when
    training follows an evaluation. Step 1 holds the script's set-up too. `on_step` may raise StopScript, which is
    raised again at each later step, should the script swallow it.
    """

    def __init__(self, on_step: Callable[[int], None], by: StepBy = "auto") -> None:
        self.by = by  # "auto" becomes "optimizer" once the script is seen to have one
        self.steps = 0
        self._on_step = on_step
        self._optimizers: Rounds | None = None
        self._modules = Rounds()
        self._older_optimizers = weakref.WeakSet(_live_optimizers())  # as of an earlier run in this process
        self._pid = os.getpid()  # a data loader's forked workers inherit the hooks
        self._hooks, self._module_hook = ExitStack(), ExitStack()

    def __enter__(self) -> "StepFinder":
        self._hooks.callback(self._module_hook.close)
        if self.by != "module":
            # Under torch.compile the hook must run at every step, and not be traced once.
            hook = torch._disable_dynamo(lambda optimizer, *_: self._after_optimizer(optimizer))
            self._hooks.enter_context(register_optimizer_step_post_hook(hook))
        if self.by != "optimizer":
            self._hooks.enter_context(global_hooks_unremarked())
            self._await_module()
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    def _own_optimizers(self) -> list[torch.optim.Optimizer]:
        return [optimizer for optimizer in _live_optimizers() if optimizer not in self._older_optimizers]

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if self._optimizers is None:
            self.by = "optimizer"
            self._module_hook.close()
            self._optimizers = Rounds(map(id, self._own_optimizers()))
        if self._optimizers.ends_with(id(optimizer)):
            self._end_step(self._optimizers.count)

    def _await_module(self) -> None:
        self._module_hook.enter_context(register_module_forward_pre_hook(self._before_module))

    def _before_module(self, module: torch.nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling() or os.getpid() != self._pid:
            return
        if next(module.parameters(), None) is None:  # losses and transforms are modules too
            return
        # The global hook is off while the module runs. It would slow every submodule, and torch.compile would trace
        # it and compile again once it has gone.
        self._module_hook.close()
        self._module_hook.enter_context(module.register_forward_hook(self._after_module, always_call=True))

    def _after_module(self, module: torch.nn.Module, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        self._module_hook.close()
        ended = self._modules.ends_with(id(module))
        if ended and self.by == "auto" and self._modules.count <= TRIAL_ROUNDS and self._own_optimizers():
            self.by, self.steps = "optimizer", 0
            return
        self._await_module()
        if ended:
            self._end_step(self._modules.count)

    def _end_step(self, number: int) -> None:
        self.steps = number
        try:
            self._on_step(number)
        except StopScript:
            self._on_step = _stop_again
            raise


def _stop_again(_: int) -> None:
    raise StopScript


def _live_optimizers() -> list[torch.optim.Optimizer]:
    """Those whose steps reach the hook. Wrappers such as Accelerate's only pass the step on, and are left out."""
    kinds, unvisited = [], [torch.optim.Optimizer]
    while unvisited:
        kind = unvisited.pop()
        unvisited += kind.__subclasses__()
        if getattr(kind.step, "hooked", False):  # set when the first of a kind is made
            kinds.append(kind)
    if not kinds:
        return []
    gc.collect()  # or one that was dropped would be waited for
    return [found for found in gc.get_referrers(*kinds) if type(found) in kinds]


@contextmanager
def global_hooks_unremarked() -> Iterator[None]:
    """Keep a compiled module from warning the user about global hooks that are not theirs."""
    warnings.filterwarnings("ignore", message=r"Using `torch\.compile\(module\)` when there are global hooks")
    added = warnings.filters[0]
    try:
        yield
    finally:
        if added in warnings.filters:
            warnings.filters.remove(added)  # type: ignore[attr-defined]
