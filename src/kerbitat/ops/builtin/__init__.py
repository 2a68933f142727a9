"""The entries, by family. Importing a module enters its ops."""

from kerbitat.ops.builtin import (
    attention,
    bitsandbytes,
    collectives,
    composite,
    convolution,
    copies,
    flex,
    generated,
    indexing,
    liger,
    lists,
    matmul,
    normalisation,
    pointwise,
    quantised,
    recurrent,
    reduction,
    views,
    windows,
)

__all__ = [
    "attention", "bitsandbytes", "collectives", "composite", "convolution", "copies", "flex", "generated", "indexing",
    "liger", "lists", "matmul", "normalisation", "pointwise", "quantised", "recurrent", "reduction", "views", "windows",
]  # fmt: skip
