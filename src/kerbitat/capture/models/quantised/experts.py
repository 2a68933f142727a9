"""A mixture's experts with packed weights. transformers keeps all of a layer's experts in one tensor."""

from typing import Any

import torch
from torch import Tensor, nn

from kerbitat.capture.models.quantised.layers import PackedLinear
from kerbitat.quantisation.schemes import Packed


def are_experts(module: nn.Module) -> bool:
    """Whether it has the interface that transformers gives the experts of most of its models."""
    return hasattr(module, "is_transposed") and isinstance(getattr(module, "down_proj", None), Tensor)


def _packed(experts: Any, name: str, scheme: Packed) -> PackedLinear:
    """Takes the weight of that name away from the experts."""
    count, rows, columns = getattr(experts, name).shape
    in_features, out_features = (rows, columns) if experts.is_transposed else (columns, rows)
    delattr(experts, name)
    return PackedLinear(in_features, out_features, None, scheme, count)


class PackedExperts(nn.Module):
    """Sorts the tokens by expert, and multiplies them in one kernel for each of the two projections."""

    def __init__(self, experts: Any, scheme: Packed) -> None:
        super().__init__()
        self.up_proj = _packed(experts, "gate_up_proj" if experts.has_gate else "up_proj", scheme)
        self.down_proj = _packed(experts, "down_proj", scheme)
        self.rest = experts  # its biases and its activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        tokens, choices = top_k_index.shape
        _, order = torch.sort(top_k_index.reshape(-1))
        activation = self.rest._apply_gate if self.rest.has_gate else self.rest.act_fn
        rows = self.down_proj(activation(self.up_proj(hidden_states[order // choices])))
        by_token = rows[order].view(tokens, choices, -1)  # It costs what the inverse order would.
        return (by_token * top_k_weights.unsqueeze(-1).to(rows.dtype)).sum(dim=1).to(hidden_states.dtype)
