"""The arguments that a step's ops would have in another precision: plain fp32 or TF32, or autocast to fp16 or bf16."""

from collections.abc import Callable, Collection, Iterable

from msgspec import structs

from kerbitat.cost import work_of
from kerbitat.record import DTYPE_BYTES, Allocation, Call, Profile, Settings, Tensor, make_call
from kerbitat.simulate.what_if.batch import Shape

HALVES = {"fp16": "float16", "bf16": "bfloat16"}
MATRIX_FAMILIES = ("gemm", "convolution", "attention", "rnn")
_LOSS_OPS = 10  # memory peaks this early in the backward pass, before any layer has dropped its weights' copy
# Autocast runs these in fp32, whatever they are given.
_STAY_WIDE = ("layer_norm", "group_norm", "rms_norm", "softmax", "loss", "embedding", "pow", "rsqrt", "cumsum")


def settings_for(precision: str, recorded: Settings) -> Settings:
    """fp32 is PyTorch's default, in which convolutions use TF32 and matrix products do not."""
    return recorded if precision in HALVES else structs.replace(recorded, matmul_tf32=precision == "tf32")


def _floats(call: Call) -> Iterable[Tensor]:
    return (t for held in call.tensors for t in held if t.dtype in ("float32", *HALVES.values()) and not t.on_host)


def _batch_norm_for(name: str, dtype: str) -> str:
    """PyTorch gives batch norm to cuDNN in every type but bf16."""
    own, cudnn = "native_batch_norm", "cudnn_batch_norm"
    return name.replace(cudnn, own) if dtype == "bfloat16" else name.replace(own, cudnn)


def is_matrix_work(call: Call) -> bool:
    return any(_floats(call)) and work_of(call).family in MATRIX_FAMILIES


class Retype:
    """Rewrites calls to another precision."""

    def __init__(self, profile: Profile, weights: set[Shape], precision: str) -> None:
        self._weights = weights
        self.dtype = HALVES.get(precision, "float32")
        self._matrix_work = {call for call in profile.calls if is_matrix_work(call)}
        was_half = any(t.dtype != "float32" for call in self._matrix_work for t in _floats(call))
        self.adds_autocast = precision in HALVES and not was_half
        self.drops_autocast = precision not in HALVES and was_half
        wide = (t for call in profile.calls for t in _floats(call) if t.dtype == "float32" and len(t.shape) > 1)
        self.widens_weights = self.drops_autocast and not any(t.shape in weights for t in wide)
        # What a normalisation sees stays fp32 under autocast: the residual stream, in a transformer.
        norms = (
            call.tensor(0)
            for call in profile.calls
            if any(f"{kind}_norm" in call.name for kind in ("layer", "group", "rms"))
        )
        self._wide = {x.shape for x in norms if x is not None}

    def __call__(self, call: Call) -> Call:
        if not self.adds_autocast:
            return self._retyped(call, HALVES.values(), lambda tensor: True)
        if call in self._matrix_work:
            return self._retyped(call, ["float32"], lambda tensor: True)
        if any(part in call.name for part in _STAY_WIDE) or call.name.startswith(("aten::_foreach_", "aten::_fused_")):
            return call
        adds = call.name in ("aten::add", "aten::add_")
        return self._retyped(
            call,
            ["float32"],
            lambda t: len(t.shape) > 1 and t.shape not in self._weights and not (adds and t.shape in self._wide),
        )

    def _retyped(self, call: Call, dtypes: Collection[str], chosen: Callable[[Tensor], bool]) -> Call:
        def changed(held: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(structs.replace(t, dtype=self.dtype) if t.dtype in dtypes and chosen(t) else t for t in held)

        values = tuple(self.dtype if value in dtypes and not self.adds_autocast else value for value in call.values)
        tensors = tuple(map(changed, call.tensors))
        name = _batch_norm_for(call.name, self.dtype) if tensors[:1] != call.tensors[:1] else call.name
        return Call(name, tensors, values, changed(call.outputs))

    def allocations(self, profile: Profile) -> list[Allocation]:
        """A dry run's storages in the new precision. Autocast also keeps a narrow copy of the weights."""
        calls = [self(call) for call in profile.calls]

        def retyped(one: Allocation) -> Allocation:
            if not self.adds_autocast:
                changes = one.dtype in HALVES.values()
            elif one.dtype == "float32" and one.batched and one.first_op >= 0:
                call = calls[profile.ops[one.first_op].call]
                # The output of a norm is cast for the next layer, and only that copy is kept.
                changes = "_norm" in call.name or any(t.dtype == self.dtype for t in call.outputs)
            else:
                changes = False
            nbytes = one.nbytes * DTYPE_BYTES[self.dtype] // DTYPE_BYTES[one.dtype] if changes else one.nbytes
            return structs.replace(one, nbytes=nbytes)

        found = [retyped(one) for one in profile.allocations if not self._is_weight_copy(one, profile)]
        if self.adds_autocast:
            backward = (index for index, op in enumerate(profile.ops) if op.phase == "backward")
            weights = sum(one.nbytes for one in found if one.category == "weights")
            first = next(backward, len(profile.ops) - 1)
            found.append(Allocation(weights // 2, "activations", 0, min(first + _LOSS_OPS, len(profile.ops) - 1)))
        return found

    def _is_weight_copy(self, one: Allocation, profile: Profile) -> bool:
        op = profile.ops[one.first_op] if one.first_op >= 0 else None
        return bool(op and op.phase == "forward" and not one.batched and self.removes(profile.calls[op.call]))

    def casts(self, call: Call, phase: str) -> list[Call]:
        """The casts that autocast adds around a call: of its weights, and of what comes out of an op kept in fp32."""
        if not self.adds_autocast or phase == "optimizer":
            return []
        tensors = []
        if call in self._matrix_work and "attention" not in call.name:
            tensors = [t for t in _floats(call) if t.shape in self._weights]
        elif any(part in call.name for part in ("layer_norm", "group_norm", "softmax")):
            tensors = list(_floats(call))[:1]
        return [make_call("aten::copy_", Tensor(t.shape, self.dtype), Tensor(t.shape, "float32")) for t in tensors]

    def removes(self, call: Call) -> bool:
        """Whether the call is one of autocast's casts, which plain fp32 does without."""
        if not self.drops_autocast or call.name not in ("aten::copy_", "aten::_to_copy"):
            return False
        dtypes = {t.dtype for held in (*call.tensors, call.outputs) for t in held if not t.on_host}
        return "float32" in dtypes and not dtypes.isdisjoint(HALVES.values())
