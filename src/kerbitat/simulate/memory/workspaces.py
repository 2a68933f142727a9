"""Memory that an op takes for itself on a given GPU, beyond its inputs and outputs."""

from kerbitat.gpus.spec import Gpu
from kerbitat.ops import Target, arguments_of, spec_of
from kerbitat.ops.lowering import ODD_ARGUMENTS
from kerbitat.record import Call, Settings
from kerbitat.simulate.memory.allocator import MIB

ATTENTION = "aten::scaled_dot_product_attention"


def blas_workspaces(call: Call, gpu: Gpu) -> dict[str, int]:
    sizes = {"cublas": 32 * MIB if gpu.compute_capability[0] >= 9 else 8 * MIB + MIB // 8, "cublaslt": MIB}
    return {library: sizes[library] for library in spec_of(call.name).blas_libraries}


def kept_for_backward(call: Call, gpu: Gpu) -> int:
    op = arguments_of(call)
    return op.spec.kept_for_backward(op, Target(gpu)) if op.spec.kept_for_backward else 0


def scratch_bytes(call: Call, gpu: Gpu, settings: Settings) -> int:
    op = arguments_of(call)
    try:
        return op.spec.workspace(op, Target(gpu, settings)) if op.spec.workspace else 0
    except ODD_ARGUMENTS:
        return 0
