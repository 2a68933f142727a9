"""Quicker ways to the same results, where setting up FSDP2 would take most of a large job's dry run.

None of this runs in a steady step, so no prediction depends on it.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from kerbitat.capture.patches import Patches
from kerbitat.common.integers import ceil_div


def install_shortcuts(patches: Patches) -> None:
    def chunk_lazily(module: ModuleType) -> None:
        patches.replace(module, "_chunk_with_empty", LazyChunks)

    def search_once(module: ModuleType) -> None:
        patches.wrap(module, "_propagate_use_strided_shard_flag", _StridedShardSearch(module))

    patches.when_imported("torch.distributed.fsdp._fully_shard._fsdp_param", chunk_lazily)
    patches.when_imported("torch.distributed.tensor._sharding_prop", search_once)


class LazyChunks:
    """FSDP2 cuts each parameter into a view for every rank, and then looks at two of them."""

    def __init__(self, tensor: torch.Tensor, num_chunks: int, dim: int) -> None:
        self._tensor = tensor
        self._count = num_chunks
        self._dim = dim

    def __getitem__(self, index: int) -> torch.Tensor:
        length = self._tensor.size(self._dim)
        each = ceil_div(length, self._count)
        start = range(self._count)[index] * each
        if start >= length > 0:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(each, length - start))


class _StridedShardSearch:
    """For each tensor in a fused optimizer's lists, DTensor looks through all of them for a strided shard."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._schema: Any = None
        self._has_any = False

    def __call__(self, original: Callable[[Any, Any], None], op_strategy: Any, op_schema: Any) -> None:
        if op_schema is not self._schema:
            placements = (placement for spec in op_schema.args_spec for placement in spec.placements)
            self._has_any = any(isinstance(placement, self._module._StridedShard) for placement in placements)
            self._schema = op_schema
        if self._has_any:
            original(op_strategy, op_schema)
