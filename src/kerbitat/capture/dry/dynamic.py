"""Ops that shapes alone cannot answer: those that read values, and those with no meta kernel.

Each handler takes the dispatcher, the op's schema, its arguments and the place where it runs.
"""

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kerbitat.capture.dry import private
from kerbitat.capture.dry.operators import Schema, map_tensors, schema_of, tensors_in
from kerbitat.capture.dry.storages import CPU, META, Place

if TYPE_CHECKING:
    from kerbitat.capture.dry.dispatch import Dispatcher

_SIZED_BY_VALUES = {
    "aten::nonzero", "aten::masked_select", "aten::bincount", "aten::_unique", "aten::_unique2", "aten::unique_dim",
    "aten::unique_consecutive", "aten::unique_dim_consecutive", "aten::repeat_interleave",
}  # fmt: skip
_READS = {"aten::_local_scalar_dense", "aten::equal", "aten::allclose"}
_MAX_REAL_BYTES = 1 << 20  # Larger floating-point tensors that come back to the host stay without data.
_MAX_TRIAL_BYTES = 1 << 28
_MAX_GUESSED_POSITIONS = 1 << 20
_MASKS = (torch.bool, torch.uint8)


def handler(schema: Schema, bound: list[Any], device: Any) -> Callable[..., Any] | None:
    name = schema.name
    if name in _READS:
        return _read
    if name in _SIZED_BY_VALUES and not (name == "aten::repeat_interleave" and bound[-1] is not None):
        return _size_by_values
    if name == "aten::index" and any(index is not None and index.dtype in _MASKS for index in bound[1]):
        return _index_by_mask
    if name == "aten::_pack_padded_sequence":
        return _pack
    if name == "aten::_to_copy" and device == CPU:
        return _copy_to_host
    if schema.written and not any(tensor.is_meta for tensor in tensors_in(bound[i] for i in schema.written)):
        return _write_to_host
    return _make_on_host if device == CPU else None


def _note_guess(run: "Dispatcher", inputs: list[torch.Tensor], what: str, unknown: str) -> bool:
    if all(map(run.values.is_certain, inputs)):
        return False
    spread = all(map(run.values.is_known, inputs))
    how = "choices by argmax, topk or sort were spread evenly" if spread else unknown
    run.tape.guess(f"{what}, which a dry run does not have; {how}")
    return True


def _read(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    inputs = tensors_in(args)
    if schema.name == "aten::_local_scalar_dense" or all(map(run.values.is_known, inputs)):
        answer = run.values.run(schema, args, kwargs)
    else:
        answer = run.ledger.find(inputs[0]) is run.ledger.find(inputs[1])
    _note_guess(run, inputs, "the code reads a tensor's value", f"{answer} was assumed")
    run.record(schema.name, schema.bind(args, kwargs), None, place)
    return answer


def _size_by_values(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    """Where the values are unknown the result is given its largest size, which errs towards not fitting."""
    source = args[1] if schema.name == "aten::masked_select" else args[0]
    guessed = _note_guess(run, [source], f"the size of {schema.name}'s result depends on values", "the largest is used")
    known = run.values.is_known(source)
    if schema.name == "aten::nonzero" and not known:
        real = torch.empty_strided((source.numel(), source.dim()), (1, source.numel()), dtype=torch.int64, device=META)
    elif schema.name == "aten::masked_select" and not known:
        real = torch.empty(
            torch.broadcast_shapes(args[0].shape, source.shape).numel(), dtype=args[0].dtype, device=META
        )
    elif "unique" in schema.name and not known:
        real = run.values.run(schema, (torch.arange(source.numel(), device=CPU).view(source.shape), *args[1:]), kwargs)
        real = (real[0].to(source.dtype), *real[1:])
    else:
        real = run.values.run(schema, args, kwargs)
    out = map_tensors(lambda tensor: torch.empty_like(tensor, device=META), real)
    run.record(schema.name, schema.bind(args, kwargs), out, place)
    if all(map(run.values.is_known, tensors_in(args))):
        for tensor, values in zip(tensors_in([out]), tensors_in([real]), strict=True):
            run.values.keep(tensor, values, guessed)
    elif schema.name == "aten::nonzero" and 0 < out.numel() <= _MAX_GUESSED_POSITIONS:
        # Code that goes on to sample some of these positions then gets no more than it asks for.
        run.values.keep(out, torch.ones(source.shape, dtype=torch.bool, device=CPU).nonzero(), guessed=True)
    return out


def _index_by_mask(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    """As on CUDA, a mask is first turned into positions."""
    indices = []
    for index in args[1]:
        if index is not None and index.dtype in _MASKS:
            indices += run.dispatch(schema_of(private.operator("nonzero")), (index,), {}).unbind(1)
        else:
            indices.append(index)
    return run.dispatch(schema, (args[0], indices), kwargs)


def _pack(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    padded, lengths, batch_first = args
    longest = padded.shape[1 if batch_first else 0]
    _, batch_sizes = schema.op(torch.empty(longest, len(lengths), 1, device=CPU), run.values.real(lengths), False)
    out = padded.new_empty(int(batch_sizes.sum()), *padded.shape[2:]), batch_sizes
    run.record(schema.name, list(args), out, place)
    return out


def _copy_to_host(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    (source,) = args
    block = run.ledger.find(source)
    weight = block is not None and block.category == "weights"
    if weight or (source.is_floating_point() and source.nbytes > _MAX_REAL_BYTES):
        out = schema.op(source, **kwargs | {"device": META})
    else:
        if not private.in_backward():
            _note_guess(run, [source], "the code copies a tensor's values to the host", "ones were assumed")
        out = run.values.run(schema, args, kwargs)
    run.record(schema.name, schema.bind(args, kwargs), out, Place.HOST)
    return out


def _write_to_host(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    _note_guess(run, tensors_in(args), "the code copies a tensor's values to the host", "ones were assumed")
    out = run.values.run(schema, args, kwargs)
    run.record(schema.name, schema.bind(args, kwargs), out, Place.HOST)
    return out


def _make_on_host(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    return run.values.run(schema, args, kwargs)


class SizedByValuesError(Exception):
    """An op's meta kernel needs a size that only values could give."""


def with_guessed_sizes(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
    """For an op such as NMS, which keeps some of its input's rows. Keeping all errs towards not fitting."""
    inputs = tensors_in(schema.bind(args, kwargs))
    rows = max((tensor.size(0) for tensor in inputs if tensor.dim()), default=1)
    sizes = []

    def guess(*, min: int = 0, max: int | None = None) -> int:
        sizes.append(builtins.max(rows, min) if max is None else max)
        return sizes[-1]

    out = private.call_fake_kernel(schema.op, guess, *args, **kwargs)
    largest = ", ".join(f"{size:,}" for size in sizes)
    run.tape.guess(
        f"the size of {schema.name}'s result depends on values, which a dry run does not have; "
        f"the largest, {largest}, is a guess"
    )
    if run.observer:
        run.observer.read_values(inputs)
    return out


def without_meta_kernel(run: "Dispatcher", schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
    """Learn the outputs from the op's CPU kernel, or else take each to be like the first input."""
    bound = schema.bind(args, kwargs)
    inputs = tensors_in(bound)
    if not schema.returns:
        return None
    if schema.written and schema.returns == ["Tensor"]:
        return bound[schema.written[0]]
    advice = "Give it shapes with torch.library.register_fake."
    on_cpu = any(private.has_kernel(schema.op, key) for key in ("CPU", "CompositeExplicitAutograd"))
    if on_cpu and sum(tensor.nbytes for tensor in inputs) <= _MAX_TRIAL_BYTES:
        try:
            real = run.values.run(schema, *map_tensors(lambda t: run.values.real(t).contiguous(), (args, kwargs)))
        except (RuntimeError, AssertionError, IndexError):
            pass  # Its body needs a GPU, or real values.
        else:
            run.tape.note(f"{schema.name} has no meta kernel, so it was tried on the CPU with inputs of ones. {advice}")
            return map_tensors(lambda tensor: torch.empty_like(tensor, device=META), real)
    if not inputs or set(schema.returns) != {"Tensor"}:
        raise NotImplementedError(f"{schema.name} has no meta kernel, and its results cannot be guessed. {advice}")
    run.tape.note(f"{schema.name} has no meta kernel, so its result was taken to be like its first input. {advice}")
    outputs = tuple(torch.empty_like(inputs[0], device=META) for _ in schema.returns)
    return outputs if len(outputs) > 1 else outputs[0]
