"""bitsandbytes' 8-bit ops, taken apart into the kernels and the PyTorch ops that its CUDA backend runs for them.

Columns of the input that pass a threshold are multiplied apart, in 16 bits. How many there are depends on values.
"""

from collections.abc import Iterable
from math import ceil
from typing import Any

import torch
from torch import Tensor

from kerbitat.capture.dry import private
from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.dry.storages import Place
from kerbitat.notices import NoticeKind, Weight
from kerbitat.quantisation.schemes import LARGEST_INT8

_OUTLIER_SHARE = 0.001  # of a trained model's columns, by Dettmers et al. 2022, "LLM.int8()"

_GUESSED_OUTLIERS = NoticeKind(
    "guessed_outliers",
    Weight.MAJOR,
    "LLM.int8 multiplies outlier columns apart, and a dry run cannot count them: {assumption}.",
)
_IF_TRAINED = f"each layer is taken to have {_OUTLIER_SHARE:.1%}, as in a trained model"
_IF_UNTRAINED = "a model that is not loaded by from_pretrained is taken to have none"


class LlmInt8:
    """The methods that stand for ops run below autograd, where tensors are meta tensors."""

    def __init__(self, run: Dispatcher) -> None:
        self._run = run
        self.is_model_trained = False

    def _launch(self, name: str, arguments: list[Any], *results: tuple[Any, torch.dtype]) -> list[Tensor]:
        """Record a kernel whose results have these shapes and types."""
        return self._run.tape.python.uncounted(self._record, name, arguments, results)

    def _record(self, name: str, arguments: list[Any], results: Iterable[tuple[Any, torch.dtype]]) -> list[Tensor]:
        with private.real_cpu():
            outputs = [arguments[0].new_empty(shape, dtype=dtype) for shape, dtype in results]
            self._run.record(name, arguments, outputs, self._run.ledger.place(arguments[0]) or Place.GPU)
        return outputs

    def _outlier_columns(self, is_outlier: Tensor) -> Tensor:
        self._run.tape.warn(_GUESSED_OUTLIERS(assumption=_IF_TRAINED if self.is_model_trained else _IF_UNTRAINED))
        self._launch("aten::_local_scalar_dense", [is_outlier.any()])
        if not self.is_model_trained:
            return is_outlier.new_empty(0, dtype=torch.int64)
        count = ceil(_OUTLIER_SHARE * is_outlier.size(-1))
        (columns,) = self._launch("aten::nonzero", [is_outlier.any(dim=0)], ((count, 1), torch.int64))
        return columns.view(-1)

    def quantise_rows(self, x: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
        rows = x.numel() // x.size(-1)
        columns = self._outlier_columns(x.abs() >= threshold) if threshold else None
        results = (x.shape, torch.int8), ((rows,), torch.float32)
        quantised, scales = self._launch("bitsandbytes::int8_vectorwise_quant", [x, threshold], *results)
        if columns is not None and rows > 1:
            zero = torch.zeros((), dtype=torch.int8).to(quantised.device)
            private.operator("index_put_")(quantised, [None, columns], zero)
        return quantised, scales, columns

    def quantise_both_ways(self, x: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
        """For a layer whose weight is trained."""
        by_row, row_scales, columns = self.quantise_rows(x, threshold)
        sizes = x.abs().view(-1, x.size(-1))
        if threshold:
            is_outlier = sizes >= threshold
            sizes.masked_fill_(is_outlier, 0.0)
            x = x.masked_fill(is_outlier, 0.0)
        column_scales = sizes.amax(dim=0).float()
        by_column = torch.round(x * LARGEST_INT8 / column_scales).to(torch.int8)
        return by_row, by_column, row_scales, column_scales, columns

    def dequantise_rows(self, quantised: Tensor, scales: Tensor) -> Tensor:
        return quantised * scales.view(-1, 1) * (1 / LARGEST_INT8)

    def scaled_matmul(
        self, x: Tensor, weight: Tensor, x_scales: Tensor, scales: Tensor, bias: Tensor | None = None, dtype: Any = None
    ) -> Tensor:
        """Its kernel writes only float16, and adds only a bias of that type."""
        shape = (*x.shape[:-1], weight.size(0))
        (sums,) = self._launch("bitsandbytes::int8_linear_matmul", [x, weight], (shape, torch.int32))
        (out,) = self._launch("bitsandbytes::int8_mm_dequant", [sums, x_scales, scales], (shape, torch.float16))
        if bias is not None and bias.dtype is not torch.float16:
            out.add_(bias)
        return out.to(dtype or torch.float16)

    def mixed_matmul(
        self,
        x: Tensor,
        quantised: Tensor,
        weight: Tensor,
        x_scales: Tensor,
        scales: Tensor,
        columns: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        if columns is None or not columns.numel():
            return self.scaled_matmul(quantised, weight, x_scales, scales, bias, x.dtype), x.new_empty(0)
        outliers = x[:, columns]
        their_weights = self.dequantise_rows(weight[:, columns], scales).to(x.dtype)
        out = self.scaled_matmul(quantised, weight, x_scales, scales, bias, x.dtype)
        return out.addmm(outliers, their_weights.t()), outliers

    def trained_layer(self, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, threshold: float) -> Tensor:
        """The whole forward pass, for a model by name."""
        self.is_model_trained = True
        quantised, x_scales, columns = self.quantise_rows(x.to(torch.float16), threshold)
        out, _ = self.mixed_matmul(x, quantised, weight, x_scales, scales, columns, bias)
        return out
