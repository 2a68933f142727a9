"""What makes two calls of a model the same pass."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from kerbitat.capture.dry import private
from kerbitat.capture.dry.attention import allowed_backends
from kerbitat.capture.dry.autocast import Autocast
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.replay.contents import take_apart
from kerbitat.capture.dry.replay.fingerprint import fingerprint
from kerbitat.capture.dry.storages import Block

_MAX_HOST_ELEMENTS = 1 << 16  # of an input on the CPU, whose values are compared
_MODULES_FOR_ONE_OP = 12  # Describing so many takes as long as running an op.


@dataclass(frozen=True)
class PassCall:
    state: Hashable  # of the model and the arguments, which a pass that can be replayed leaves as it was
    key: Hashable  # with PyTorch's modes too
    inputs: list[torch.Tensor]
    blocks: list[Block | None]  # of the inputs
    weights: list[nn.Parameter]  # those that take gradients
    counters: set[Block | None]  # batch norms' counts of their batches

    def gradient_state(self) -> bytes:
        return gradient_state(self.weights)


def gradient_state(weights: list[Any]) -> bytes:
    """Which of them have a gradient. Backward adds to one that is there, and otherwise keeps the new one."""
    with private.no_function_modes():
        return bytes(weight is not None and weight.grad is not None for weight in weights)


def values_digest(values: torch.Tensor) -> int:
    return hash(values.detach().flatten().contiguous().clone().view(torch.uint8).numpy().tobytes())


def describe_call(
    run: Dispatcher, autocast: Autocast | None, module: nn.Module, args: Any, kwargs: dict[str, Any]
) -> PassCall | None:
    """None for a call that cannot be replayed, whatever it does."""
    if type(module).__hash__ is None or not private.is_plain_autograd():
        return None
    with private.no_modes():
        modules = list(module.modules())
        run.effort += len(modules) // _MODULES_FOR_ONE_OP
        contents = take_apart((args, kwargs))
        if contents is None or not all(map(_is_comparable, contents.tensors)) or any(map(_has_hooks, modules)):
            return None
        parameters = {id(one): one for inner in modules for one in private.own_parameters(inner) if one is not None}
        weights = [one for one in parameters.values() if one.requires_grad]
        if any(map(private.has_gradient_hooks, weights)) or any(map(nn.parameter.is_lazy, parameters.values())):
            return None
        blocks = [run.ledger.find(tensor) for tensor in contents.tensors]
        state = (
            fingerprint(modules),
            hash(tuple((one.requires_grad, one.dtype, run.ledger.number(one)) for one in parameters.values())),
            contents.skeleton,
            tuple(map(id, contents.shared)),
            tuple(_kind_of(tensor, block, blocks) for tensor, block in zip(contents.tensors, blocks, strict=True)),
        )
        counts = [getattr(inner, "num_batches_tracked", None) for inner in modules if private.is_batch_norm(inner)]
        counters = {run.ledger.find(count) for count in counts if count is not None}
    cached = autocast.count_cached(parameters) if autocast else 0
    return PassCall(state, (state, _modes(run), cached), contents.tensors, blocks, weights, counters)


def _has_hooks(module: nn.Module) -> bool:
    return bool(vars(module).get("_backward_hooks") or vars(module).get("_backward_pre_hooks"))


def _is_comparable(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor.requires_grad and tensor.is_leaf:
        return False
    return tensor.is_meta or (tensor.numel() <= _MAX_HOST_ELEMENTS and not tensor.requires_grad)


def _kind_of(tensor: torch.Tensor, block: Block | None, all_blocks: list[Block | None]) -> Hashable:
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
    if block is None:
        return layout, None if tensor.is_meta else values_digest(tensor)
    return layout, block.place, block.shadow is None, block.truth, block.batched, all_blocks.index(block)


def _modes(run: Dispatcher) -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_cache_enabled(),
        torch.get_default_dtype(),
        torch.backends.cudnn.enabled,
        allowed_backends(),
        run.tape.compiled_state(),
        tuple(run.tape.modules),
    )
