"""A stand-in for the flash-attn package, which cannot be installed without CUDA.

Its functions are recorded as PyTorch's attention with the flash backend, which is the same kernel. It appears only to
code that asks for it: many libraries would take other paths if they saw it.
"""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kerbitat.capture.dry import private
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.tape import frames
from kerbitat.capture.failures import Author, author_of
from kerbitat.capture.patches import Patches
from kerbitat.notices import NoticeKind, Weight

_PACKAGE, _INTERFACE, _PADDING = "flash_attn", "flash_attn.flash_attn_interface", "flash_attn.bert_padding"
_VERSION = "2.8.3"
_NO_WINDOW = (-1, -1)

_GUESSED_LENGTHS = NoticeKind(
    "guessed_lengths",
    Weight.MINOR,
    "FlashAttention's lengths depend on values, which a dry run does not have; equal ones are used",
)
_ASSUMED_INSTALLED = NoticeKind(
    "flash_attn_assumed", Weight.REMARK, "flash-attn is not installed here. It is taken to be where the job will run."
)


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, causal: bool, window: tuple[int, int]) -> Tensor:
    """Tensors are [batch, length, heads, width]."""
    queries, keys = q.shape[1], k.shape[1]
    if 0 <= window[0] < keys - 1 and causal:
        return _attend_to_some(q, k, v, dropout, (window[0] + 1) * (1 - window[0] / (2 * keys) * (queries > 1)))
    if min(window) >= 0 and sum(window) + 1 < keys:
        return _attend_to_some(q, k, v, dropout, sum(window) + 1)
    if causal and 1 < queries != keys:  # The mask ends at the last key, which PyTorch's does not.
        return _attend_to_some(q, k, v, dropout, keys - min(queries, keys) / 2)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
        options = {"is_causal": causal and queries > 1, "enable_gqa": q.shape[2] != k.shape[2]}
        return functional.scaled_dot_product_attention(*heads_first, dropout_p=dropout, **options).transpose(1, 2)


def _attend_to_some(q: Tensor, k: Tensor, v: Tensor, dropout: float, keys_for_each_query: float) -> Tensor:
    """The kernel skips what is masked, so the work is that of the keys that a query sees in the mean."""
    keys = max(1, round(keys_for_each_query))
    return _attend(q, k[:, :keys], v[:, :keys], dropout, False, _NO_WINDOW)


class _Interface:
    """The package's functions, with its names for their arguments. Options that change no time are ignored."""

    def __init__(self, run: Dispatcher) -> None:
        self._run = run

    def flash_attn_func(
        self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: Any = None,
        causal: bool = False, window_size: tuple[int, int] = _NO_WINDOW, softcap: float = 0.0, *_: Any, **__: Any,
    ) -> Tensor:  # fmt: skip
        if q.dtype not in (torch.float16, torch.bfloat16):
            raise RuntimeError("FlashAttention takes only fp16 and bf16")
        return _attend(q, k, v, dropout_p, causal, window_size)

    def flash_attn_varlen_func(
        self, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: Any = None,
        max_seqlen_k: Any = None, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False,
        window_size: tuple[int, int] = _NO_WINDOW, softcap: float = 0.0, *_: Any, **__: Any,
    ) -> Tensor:  # fmt: skip
        """Tensors are [tokens, heads, width], with one sequence after another."""
        queries, keys = self._lengths(cu_seqlens_q, len(q)), self._lengths(cu_seqlens_k, len(k))
        if len(set(queries)) == len(set(keys)) == 1 and (sum(queries), sum(keys)) == (len(q), len(k)):
            batched = (tensor.unflatten(0, (len(queries), -1)) for tensor in (q, k, v))
            return _attend(*batched, dropout_p, causal, window_size).flatten(0, 1)  # type: ignore[call-arg]
        reach = window_size[0] + 1 + (0 if causal else window_size[1]) if window_size[0] >= 0 else len(k)
        scores = sum(n * min(reach, m - causal * min(n, m) / 2) for n, m in zip(queries, keys, strict=True))
        return _attend_to_some(q[None], k[None], v[None], dropout_p, scores / len(q))[0]

    def flash_attn_with_kvcache(
        self, q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: Any, cache_seqlens: Any = None, causal: bool = False,
        window_size: tuple[int, int] = _NO_WINDOW, block_table: Tensor | None = None, **__: Any,
    ) -> Tensor:  # fmt: skip
        if block_table is not None:
            raise NotImplementedError("flash_attn's paged cache has no meta kernel")
        with private.real_cpu():
            is_known = isinstance(cache_seqlens, Tensor) and self._run.values.is_known(cache_seqlens)
            cached = int(self._run.values.real(cache_seqlens).float().mean()) if is_known else cache_seqlens
        keys = cached + q.shape[1] if isinstance(cached, int) else k_cache.shape[1]
        return _attend(q, k_cache[: len(q), :keys], v_cache[: len(q), :keys], 0.0, causal, window_size)

    def flash_attn_qkvpacked_func(self, qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.flash_attn_func(*qkv.unbind(2), *args, **kwargs)

    def flash_attn_kvpacked_func(self, q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.flash_attn_func(q, *kv.unbind(2), *args, **kwargs)

    def flash_attn_varlen_kvpacked_func(self, q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)

    def flash_attn_varlen_qkvpacked_func(
        self, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        q, k, v = qkv.unbind(1)
        return self.flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)

    def _lengths(self, offsets: Tensor, tokens: int) -> list[int]:
        with private.real_cpu():
            if self._run.values.is_known(offsets):
                return list(self._run.values.real(offsets).diff().tolist())
        self._run.tape.guess(_GUESSED_LENGTHS())
        return [tokens // (len(offsets) - 1)] * (len(offsets) - 1)

    def functions(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in dir(self) if name.startswith(_PACKAGE)}


def _index_first_axis(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor[indices]


def _unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Any = None) -> tuple[Any, ...]:
    lengths = attention_mask.sum(dim=-1, dtype=torch.int32)
    indices = attention_mask.flatten().nonzero().flatten()
    offsets = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, offsets, lengths.max().item(), lengths


def _pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    padded[indices] = hidden_states
    return padded.unflatten(0, (batch, seqlen))


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        return {"METADATA": f"Name: {_PACKAGE}\nVersion: {_VERSION}\n", "top_level.txt": _PACKAGE}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path


class _StandIn:
    """An entry of `sys.meta_path`."""

    def __init__(self, run: Dispatcher, functions: dict[str, Any]) -> None:
        self._run = run
        self.is_wanted = False
        padding = {"index_first_axis": _index_first_axis, "unpad_input": _unpad_input, "pad_input": _pad_input}
        self._contents = {_PACKAGE: functions | {"__version__": _VERSION}, _INTERFACE: functions, _PADDING: padding}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._contents:
            return None
        authors = (author_of(frame.f_code.co_filename) for frame in frames())
        if next((author for author in authors if author <= Author.LIBRARY), None) is Author.USER:
            self.is_wanted = True
        return ModuleSpec(name, self, is_package=name == _PACKAGE) if self.is_wanted else None  # type: ignore[arg-type]

    def find_distributions(self, context: Any) -> Iterator[_Distribution]:
        if self.is_wanted and (context.name or _PACKAGE).replace("-", "_") == _PACKAGE:
            yield _Distribution()

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._contents[module.__name__])
        self._run.tape.warn(_ASSUMED_INSTALLED())

    def withdraw(self) -> None:
        sys.meta_path.remove(self)
        for name in self._contents:
            sys.modules.pop(name, None)
        if self.is_wanted:
            _make_transformers_look_again()


def _make_transformers_look_again() -> None:
    """It remembers which packages it has found, and which of FlashAttention's functions."""
    if (checks := sys.modules.get("transformers.utils.import_utils")) is None:
        return
    for name, check in vars(checks).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(check, "cache_clear"):
            check.cache_clear()
    getattr(checks, "PACKAGE_DISTRIBUTION_MAPPING", {})[_PACKAGE] = [_PACKAGE]
    if flash := sys.modules.get("transformers.modeling_flash_attention_utils"):
        vars(flash)["_loaded_implementation"] = None


def install_flash_attention(run: Dispatcher, patches: Patches) -> None:
    functions = _Interface(run).functions()

    def replace_functions(module: ModuleType) -> None:
        for name, function in functions.items():
            patches.replace(module, name, function)
        patches.follow_aliases()

    if importlib.util.find_spec(_PACKAGE):
        patches.when_imported(_INTERFACE, replace_functions)
        return
    stand_in = _StandIn(run, functions)
    sys.meta_path.append(stand_in)
    patches.callback(stand_in.withdraw)

    def choose(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "flash_attention_2" in (*args, *kwargs.values()) and not stand_in.is_wanted:
            stand_in.is_wanted = True
            _make_transformers_look_again()
        return original(model, *args, **kwargs)

    def wrap_choice(modeling: Any) -> None:
        patches.wrap(modeling.PreTrainedModel, "_check_and_adjust_attn_implementation", choose)

    patches.when_imported("transformers.modeling_utils", wrap_choice)
