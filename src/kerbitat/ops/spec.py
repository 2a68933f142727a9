"""The form of an op's entry, and a call's arguments by the names that the entry gives them."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Literal, get_args

from kerbitat.ops.parts import Part, Target
from kerbitat.record import Call, Tensor, Value

Family = Literal[
    "gemm", "convolution", "attention", "rnn", "normalisation", "reduction", "elementwise", "indexing", "optimizer",
    "copy", "transfer", "communication", "other",
]  # fmt: skip
FAMILIES: tuple[str, ...] = get_args(Family)
LIBRARY_FAMILIES = ("gemm", "convolution", "attention", "rnn")  # those whose kernels change with the GPU

# The kinds of op whose time on the host is fitted apart. An op that launches nothing counts as a view.
# from_python: a library launches the kernel from Python of its own, through Triton or ctypes.
HostCost = Literal[
    "launch", "cast", "gemm", "convolution", "attention", "norm", "batch_norm", "list", "from_python", "collective"
]


class Autocast(Enum):
    """What CUDA's autocast does to an op, as in PyTorch's documentation of `torch.amp`."""

    LOWER = auto()  # Its inputs are cast to 16 bits.
    FLOAT16 = auto()  # Its inputs are cast to float16, even where autocast's own type is bfloat16.
    FLOAT32 = auto()  # Its inputs are cast to float32.
    FLOAT32_RESULT = auto()  # It reads its input as it is, and gives float32.
    WIDEST = auto()  # Its inputs are cast to the widest of their types.


class Fusion(Enum):
    """What torch.compile makes of an op."""

    LIBRARY = auto()  # It stays a kernel of its own.
    POINTWISE = auto()  # It joins any kernel over the same elements.
    CONCATENATION = auto()  # The kernels that make its pieces write them in place.
    REDUCTION = auto()  # It joins a kernel, which goes on with the result only if that was taken along short rows.
    STATISTICS = auto()  # A norm whose statistics take a pass of their own.
    WINDOW = auto()  # Each output reads several inputs, or distant ones, so it starts a new kernel.


class BatchAxis(Enum):
    """Where the batch is in an op's tensors."""

    BY_SHAPE = auto()  # Each tensor's own shape has to tell.
    NONE = auto()  # It works on weights alone.
    MATMUL = auto()  # In one of m, k and n.
    IMAGES = auto()  # First, in all but the weight.
    SEQUENCES = auto()  # First or second, in each tensor of three dimensions.
    ANY = auto()  # Its tensors may be flattened or turned, each in its own way.


class ShowsBatch(Enum):
    """Ops whose `input` leads with the batch, or a multiple of it. They vote on a trace's batch size, in groups."""

    CONVOLUTION = auto()
    PATCHES = auto()
    ATTENTION = auto()
    TOKENS = auto()  # This one and the next only mostly do.
    ROWS = auto()


class NoShapesError(Exception):
    """The call lacks an argument that its rule needs, as in a trace recorded without shapes."""


Rule = Callable[["Arguments", Target], list[Part]]
Lowering = Callable[["Arguments"], list[Call]]
MemoryRule = Callable[["Arguments", Target], int]


@dataclass(frozen=True, kw_only=True, eq=False)
class OpSpec:
    """All that is known of one op. The defaults are those of an op of which nothing is.

    An argument's name is for the entry's own rules, except for these, which the simulator looks for:

    - `input`: its leading size votes on the batch size if `shows_batch` is set, as an RNN's `state` does;
    - `input` and `other`: the two matrices, where `batch_axis` is MATMUL;
    - `bias`: a matmul that adds one is taken to be a layer with weights, even in backward;
    - `non_blocking`: if it is true, the host does not wait for the copy.
    """

    arguments: str = ""  # their names, in the order of the op's schema and as far as they are read; "_" skips one
    is_backward: bool = False
    variant: Any = None  # for the op's own rules: what sets it apart from the others that share them

    # On the GPU
    family: Family | None = None
    parts: Rule | None = None  # the work of its own kernels
    depends_on_sms: bool = False  # Its parts differ between GPUs of one architecture.
    lowering: Lowering | None = None  # the calls that launch its kernels, if that is not just itself
    streams: Callable[["Arguments"], int] | None = None  # on which its library runs its kernels side by side

    # In memory
    is_view: bool = False  # Its result lies in its input's storage.
    workspace: MemoryRule | None = None  # bytes that it holds only while it runs
    kept_for_backward: MemoryRule | None = None  # bytes that it keeps beside its outputs
    blas_libraries: tuple[str, ...] = ()  # Each keeps a workspace for good once it has been used.

    # On the host
    host: HostCost = "launch"
    waits_for_gpu: bool = False

    # Under what-ifs
    autocast: Autocast | None = None
    in_dtype: Callable[[str], str] | None = None  # its name for inputs of a dtype, if PyTorch's choice depends on that
    fusion: Fusion = Fusion.LIBRARY
    when_compiled: Callable[["Arguments"], Call] | None = None  # the call that Inductor gives the library instead
    batch_axis: BatchAxis = BatchAxis.BY_SHAPE
    shows_batch: ShowsBatch | None = None
    takes_sizes: bool = False  # Its result's shape is among its arguments.
    weights: str = ""  # the arguments that hold a layer's weights

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.arguments.split()) if name != "_"}


class Arguments:
    """A call's arguments by name.

    For an argument that was not recorded, `optional_tensor` and `value` give None and `tensors` nothing. The others
    raise NoShapesError, unless they are given a default.
    """

    __slots__ = ("call", "spec")

    def __init__(self, call: Call, spec: OpSpec) -> None:
        self.call = call
        self.spec = spec

    @property
    def is_in_place(self) -> bool:
        return is_in_place(self.call.name)

    def has(self, name: str) -> bool:
        return name in self.spec.positions

    def position(self, name: str) -> int:
        assert self.has(name), f"the entry for {self.call.name} names no argument {name}"
        return self.spec.positions[name]

    def tensors(self, name: str) -> tuple[Tensor, ...]:
        position = self.position(name)
        return self.call.tensors[position] if position < len(self.call.tensors) else ()

    def optional_tensor(self, name: str) -> Tensor | None:
        return self.call.tensor(self.position(name))

    def tensor(self, name: str) -> Tensor:
        found = self.optional_tensor(name)
        if found is None:
            raise NoShapesError
        return found

    def output(self) -> Tensor:
        """The first. Only a dry run records outputs."""
        if not self.call.outputs:
            raise NoShapesError
        return self.call.outputs[0]

    def value(self, name: str) -> Value:
        return self.call.value(self.position(name))

    def integer(self, name: str, default: int | None = None) -> int:
        value = self.value(name)
        if isinstance(value, int):
            return value
        if default is None:
            raise NoShapesError
        return default

    def integers(self, name: str, length: int = 1, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """A list such as a stride. PyTorch lets one number stand for all `length` of them."""
        value = self.value(name)
        items = value if isinstance(value, tuple) else (value,)
        found = tuple(item for item in items if isinstance(item, int))
        if not found:
            if default is None:
                raise NoShapesError
            found = default
        return found * length if len(found) == 1 else found

    def with_tensor(self, name: str, tensor: Tensor | None) -> "Arguments":
        call = self.call
        position = self.position(name)
        held = (tensor,) if tensor else ()
        tensors = (*call.tensors[:position], held, *call.tensors[position + 1 :])
        return Arguments(Call(call.name, tensors, call.values, call.outputs), self.spec)


def is_in_place(name: str) -> bool:
    """By PyTorch's convention, as for `add_`."""
    return name.endswith("_") and not name.endswith("__")
