"""How a named model is to be run."""

from dataclasses import dataclass

from kerbitat.errors import InputError
from kerbitat.precision import BF16, FP16, FP32, PRECISIONS, TF32
from kerbitat.quantisation.schemes import KINDS, UNQUANTISED, Quantisation

_PURE = "pure-"  # The weights are of this type in training too, and not float32 under autocast.
_PRECISION_CHOICES = (FP32.name, TF32.name, FP16.name, BF16.name, _PURE + BF16.name)
OPTIMIZERS = ("adamw", "sgd", "none")
_QUANTISATIONS = (*KINDS, UNQUANTISED)
_LIMITS = {
    "batch": (1, 2**20), "sequence": (1, 2**24), "image_size": (1, 2**15), "new_tokens": (0, 2**24), "lora": (1, 2**14),
}  # fmt: skip


@dataclass(frozen=True)
class Recipe:
    train: bool
    batch: int
    sequence: int | None
    image_size: int | None
    precision: str
    optimizer: str
    checkpointing: bool
    compiled: bool
    channels_last: bool
    new_tokens: int | None
    lora: int | None
    quantize: str | None
    quick_compile: bool
    quantisation: Quantisation | None = None  # what `quantize`, or else the config, comes to

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if (value is not None or name == "batch") and not (type(value) is int and least <= value <= most):
                raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most:,}.")
        for name, known in (("precision", _PRECISION_CHOICES), ("optimizer", OPTIMIZERS)):
            if getattr(self, name) not in known:
                raise InputError(f"There is no {name} {getattr(self, name)!r}. Choose from {', '.join(known)}.")
        if self.quantize not in (None, *_QUANTISATIONS):
            raise InputError(f"There is no quantization {self.quantize!r}. Choose from {', '.join(_QUANTISATIONS)}.")
        if self.quick_compile and not self.compiled:
            raise InputError("--quick-compile is for a compiled model. Add --compile, or leave it out.")
        if self.train:
            self.refuse("training", "new_tokens")
        else:
            self.refuse("inference", "checkpointing", "lora")
        if self.train and self.quantize in KINDS and not self.lora:
            raise InputError(f"Weights in {self.quantize} cannot be trained. Add lora, as in --lora 16.")

    def refuse(self, subject: str, *names: str) -> None:
        """An option that would change nothing is a mistake worth hearing of."""
        for name in names:
            if getattr(self, name):
                raise InputError(f"{name} does not apply to {subject}. Leave it out.")

    @property
    def weight_type(self) -> str:
        """Frozen weights need no copy in float32."""
        return self.compute_type if self.lora else self.trained_type

    @property
    def trained_type(self) -> str:
        keeps_float32 = self.train and not self.precision.startswith(_PURE)
        return FP32.dtype if keeps_float32 else self.compute_type

    @property
    def compute_type(self) -> str:
        return PRECISIONS[self.precision.removeprefix(_PURE)].dtype

    def title(self, model: str, size: str, stage: str = "inference") -> str:
        weights = f"{self.quantisation.name} weights" if self.quantisation else ""
        adapters = f"LoRA of rank {self.lora}" if self.lora else ""
        facts = f"{model} {'training' if self.train else stage}", self.precision, weights, adapters, size
        return ", ".join(filter(None, facts))
