"""What a kernel that Inductor has fused does, written as a line of the Python that launches it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import sympy
from torch import fx
from torch._inductor.codegen.simd_kernel_features import DisableReduction
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.loop_body import LoopBody
from torch._inductor.runtime.hints import ReductionHint
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from kerbitat.capture.dry.compiler.paths import module_paths
from kerbitat.ops.builtin.generated import KernelFacts

# Chosen: each in exponentials. CUDA's library works the dearer ones out as polynomials.
_SPECIAL_FUNCTIONS = {
    "exp": 1, "exp2": 1, "truediv": 1, "reciprocal": 1, "sqrt": 1, "rsqrt": 1, "sigmoid": 2, "tanh": 2, "expm1": 3,
    "log": 3, "log1p": 3, "log2": 3, "erf": 3, "sin": 3, "cos": 3, "erfc": 5, "pow": 6,
}  # fmt: skip
_LEAST_COALESCED_RUN = 64  # chosen: elements side by side
_RANDOM_FUNCTIONS = {"rand", "randn", "randint64"}
_FREE_OPS = {"constant", "index_expr", "identity"}


def _hint(size: Any) -> int:
    """Of a size that may be symbolic: what it is in the call that is being compiled."""
    sizes = V.graph.sizevars
    hint_for = getattr(sizes, "optimization_hint", None) or sizes.size_hint  # its name in PyTorch 2.11
    return int(hint_for(size))


def _touched(access: MemoryDep, elements: int) -> int:
    return elements if access.is_indirect() else _hint(access.get_numel())


def _is_strided(access: MemoryDep) -> bool:
    """Whether neighbouring elements of the kernel's innermost loop lie apart."""
    if not access.var_names or access.is_indirect():
        return False
    return abs(V.graph.sizevars.stride_hints(access.index, access.var_names)[-1]) > 1


def _is_dense_across_rows(access: MemoryDep) -> bool:
    """Whether it is an outer loop whose neighbours lie side by side."""
    strides = V.graph.sizevars.stride_hints(access.index, access.var_names)
    outer_loops = zip(strides[:-1], access.size[:-1], strict=True)
    return any(stride == 1 and _hint(size) >= _LEAST_COALESCED_RUN for stride, size in outer_loops)


def _share(name: str, accesses: set[MemoryDep]) -> float:
    """How much of a buffer the accesses touch. Those that overlap are served by the caches."""
    touched = sum(_touched(access, _hint(sympy.prod(access.size))) for access in accesses)
    return min(1.0, touched / max(1, _hint(V.graph.get_numel(name))))


def launch_line(kernel: TritonKernel) -> str:
    nodes = list(kernel.features.scheduler_nodes())
    real_name = V.graph.scheduler.mutation_real_name
    written = {access.name for node in nodes for access in node.read_writes.writes}
    reads: dict[str, set[MemoryDep]] = defaultdict(set)
    writes: dict[str, set[MemoryDep]] = defaultdict(set)
    for node in nodes:
        for access in node.read_writes.reads:
            if isinstance(access, MemoryDep) and access.name not in written:
                reads[access.name].add(access)
        for access in node.read_writes.writes:
            if isinstance(access, MemoryDep) and access.name not in kernel.removed_buffers:
                writes[access.name].add(access)

    # A buffer that is updated in place goes by the last of its names.
    arguments = kernel.args
    alive = set(arguments.python_argdefs()[1])

    def variable(name: str) -> str | None:
        name = real_name.get(name, name)
        in_place = arguments.inplace_buffers.get(name)
        name = in_place.other_names[-1] if hasattr(in_place, "other_names") else name
        return name if name in alive else None

    def listed(accesses_by_name: dict[str, set[MemoryDep]]) -> list[tuple[str, float]]:
        shares = {variable(name): _share(real_name.get(name, name), own) for name, own in accesses_by_name.items()}
        return [(name, share) for name, share in shares.items() if name]

    def source(pairs: list[tuple[str, float]]) -> str:
        return "[" + ", ".join(f"({name}, {share:.6g})" for name, share in pairs) + "]"

    workspaces = [(one.outer_name, 1.0) for one in arguments.workspace_args]
    accesses = [access for own in (*reads.values(), *writes.values()) for access in own]
    size_of = V.graph.wrapper_code.codegen_python_sizevar
    sizes = f"{size_of(kernel.features.numel)}, {size_of(kernel.features.reduction_numel)}"
    facts = tuple(_facts(kernel, accesses))
    return f"launch({source(listed(reads))}, {source(listed(writes) + workspaces)}, {sizes}, {facts!r})"


def _op_counts(kernel: TritonKernel, elements: int) -> Counter[str]:
    """For one element of the kernel. What is worked out once for each row hardly counts.

    Inductor's own form repeats an expression wherever it is used. The kernel works it out once in each of its loops.
    """
    counts: Counter[str] = Counter()
    numbers: dict[str, int] = {}
    for step in kernel.features.node_schedule:
        if not isinstance(step, type):
            share = _hint(sympy.prod(step._body.var_ranges.values())) / elements
            for op in _new_ops(step._body, numbers):
                counts[op] += share  # type: ignore[assignment]
        elif not kernel.persistent_reduction:  # A loop starts or ends.
            numbers.clear()
    return counts


def _new_ops(body: LoopBody, numbers: dict[str, int]) -> Iterator[str]:
    """Those whose expressions are not yet in `numbers`, to which it adds them."""
    number_of: dict[fx.Node, int] = {}
    for block in (body.root_block, *body.subblocks.values()):
        for node in block.graph.nodes:
            if node.target == "get_index":
                expression = repr((body.indexing_exprs[node.args[0]], body.var_ranges))
            else:
                expression = repr((node.target, fx.map_arg((node.args, node.kwargs), number_of.__getitem__)))
            if node.op == "call_method" and node.target not in _FREE_OPS and expression not in numbers:
                yield node.target
            number_of[node] = numbers.setdefault(expression, len(numbers))


def _facts(kernel: TritonKernel, accesses: list[MemoryDep]) -> KernelFacts:
    features = kernel.features
    elements = max(1, _hint(features.numel * features.reduction_numel))

    counts = _op_counts(kernel, elements)

    def for_each_element(chosen: list[MemoryDep]) -> float:
        return round(sum(_hint(sympy.prod(access.size)) for access in chosen) / elements, 2)

    whole = [access for access in accesses if access.is_indirect() or _hint(access.get_numel()) * 8 > elements]
    hint = features.get_reduction_hint() if features.is_reduction() else None
    strided = [access for access in whole if _is_strided(access)]
    sums_columns = hint is not None and bool(strided) and all(map(_is_dense_across_rows, strided))
    loops = sum(step is DisableReduction for step in features.node_schedule)
    ends_with_loop = features.is_reduction() and _ends_in_rows(features)
    return KernelFacts(
        ops=round(counts.total(), 1),
        loads=round(counts["load"], 1),
        special_functions=round(sum(counts[op] * cost for op, cost in _SPECIAL_FUNCTIONS.items()), 1),
        random_numbers=round(sum(counts[op] for op in _RANDOM_FUNCTIONS), 1),
        reductions=round(counts["store_reduction"] + counts["partial_accumulate"], 1),
        passes=1 if hint is None or kernel.persistent_reduction else max(1, loops + ends_with_loop),
        strided=for_each_element(strided),
        indirect=for_each_element([access for access in whole if access.is_indirect()]),
        atomic=for_each_element([access for access in whole if access.mode == "atomic_add"]),
        divisions=sum(len(access.index.atoms(FloorDiv, ModularIndexing)) for access in whole),
        across_rows=sums_columns or hint in (ReductionHint.OUTER, ReductionHint.OUTER_TINY),
        tiled=sum(not name.startswith("r") for name in kernel.numels) > 1,
    )


def _ends_in_rows(features: Any) -> bool:
    markers = [step for step in features.node_schedule if isinstance(step, type)]
    return not markers or features.node_schedule[-1] not in markers


def module_line(node: Any) -> str:
    """A kernel belongs to the module that most of its ops come from."""
    buffers = [one.node for one in node.get_nodes() if one.node is not None]
    last_ops = [buffer.get_origin_node() for buffer in buffers]
    origins = [one for one in last_ops if one] or [one for buffer in buffers for one in buffer.get_origins()]
    paths = Counter(own[-1] for own in map(module_paths, origins) if own)
    return f"enter({max(paths, key=paths.__getitem__, default=())!r})"
