"""What DeepSpeed needs of a GPU: its own kernels, and gradients that have not overflowed."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch

from kerbitat.capture.dry import private
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.modules import Modules
from kerbitat.capture.dry.operators import tensors_in
from kerbitat.capture.dry.storages import CPU
from kerbitat.capture.patches import Patches
from kerbitat.errors import CaptureError
from kerbitat.notices import NoticeKind, Weight
from kerbitat.ops.builtin.lists import CPU_OPTIMIZER
from kerbitat.record import make_call

_CHECKERS = {
    "deepspeed.runtime.zero.stage_1_and_2": "DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3": "DeepSpeedZeroOptimizer_Stage3",
    "deepspeed.runtime.utils": "CheckOverflow",
}
_OFFLOADED = NoticeKind(
    "optimizer_on_cpu",
    Weight.MAJOR,
    "The optimizer runs on the CPU. Its time is a guess, for a server with two sockets that all its ranks share.",
)


def install_deepspeed(run: Dispatcher, patches: Patches, modules: Modules) -> None:
    def take_step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        return modules.as_one_step(engine.optimizer, partial(original, engine, *args, **kwargs))

    def install_engine(module: Any) -> None:
        patches.wrap(module.DeepSpeedEngine, "_take_model_step", take_step)

    def install_builder(module: Any) -> None:
        patches.replace(module.OpBuilder, "load", partial(_load, run))

    def install_check(name: str, module: Any) -> None:
        patches.wrap(getattr(module, name), "_has_inf_or_nan", partial(_without_overflow, run))

    for module, name in _CHECKERS.items():
        patches.when_imported(module, partial(install_check, name))
    patches.when_imported("deepspeed.runtime.engine", install_engine)
    patches.when_imported("deepspeed.ops.op_builder.builder", install_builder)


def _load(run: Dispatcher, builder: Any, *_: Any, **__: Any) -> object:
    """In place of compiling one of its extensions."""
    if builder.name == "fused_adam":
        return SimpleNamespace(multi_tensor_adam=partial(_fused_adam, run))
    if builder.name == "cpu_adam":
        return _CpuAdam(run)
    raise CaptureError(f"DeepSpeed's {builder.name} extension is not known to a dry run. Profile the code on a GPU.")


def _fused_adam(run: Dispatcher, chunk: int, overflow: torch.Tensor, lists: list[list[torch.Tensor]], *_: Any) -> None:
    gradients, weights, *moments = lists
    with private.real_cpu():
        run.values.forget([*weights, *chain(*moments)])
        run.record("aten::_fused_adamw_", [weights, gradients, *moments], None)


class _CpuAdam:
    """Only its update takes time, and it has none of the features that DeepSpeed asks after."""

    def __init__(self, run: Dispatcher) -> None:
        self._run = run

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self._update if name.startswith("adam_update") else lambda *_, **__: False

    def _update(self, *arguments: Any) -> None:
        tape = self._run.tape
        elements = tensors_in(arguments)[0].numel()
        tape.add(make_call(CPU_OPTIMIZER, elements * torch.cuda.device_count()))
        tape.note(_OFFLOADED())


def _without_overflow(run: Dispatcher, check: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    found = check(*args, **kwargs)
    if not isinstance(found, torch.Tensor):
        return False
    with private.real_cpu():
        run.values.store(found, torch.zeros((), device=CPU))
    return found
