"""The time that ops, kernels and collectives take on a GPU."""

from kerbitat.cost.costs import BASES, Costs
from kerbitat.cost.model.fitted import model_id
from kerbitat.cost.pricing import price_calls, price_kernels
from kerbitat.ops import FAMILIES, Work, register_cost, work_of

__all__ = ["BASES", "FAMILIES", "Costs", "Work", "model_id", "price_calls", "price_kernels", "register_cost", "work_of"]
