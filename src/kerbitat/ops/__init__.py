"""What kerbitat knows of each of PyTorch's ops. It stands in one entry for each, in `builtin`.

An entry is an `OpSpec`. `lower` turns a call into the calls that launch its kernels, and `parts_of` turns one of those
into the parts that the cost model prices.
"""

from kerbitat.ops import builtin
from kerbitat.ops.lowering import Lowered, depends_on_gpu, family_of, lower, parts_of, work_of
from kerbitat.ops.parts import Part, Target
from kerbitat.ops.registry import arguments_of, spec_of
from kerbitat.ops.spec import FAMILIES, LIBRARY_FAMILIES
from kerbitat.ops.work import Work, register_cost

__all__ = [
    "FAMILIES", "LIBRARY_FAMILIES", "Lowered", "Part", "Target", "Work", "arguments_of", "builtin", "depends_on_gpu",
    "family_of", "lower", "parts_of", "register_cost", "spec_of", "work_of",
]  # fmt: skip
