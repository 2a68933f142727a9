"""How a named model is to be run."""

from dataclasses import dataclass

from kerbitat.errors import InputError
from kerbitat.precision import BF16, FP16, FP32, PRECISIONS, TF32

_PURE = "pure-"  # The weights are of this type in training too, and not float32 under autocast.
_PRECISION_CHOICES = (FP32.name, TF32.name, FP16.name, BF16.name, _PURE + BF16.name)
OPTIMIZERS = ("adamw", "sgd", "none")
_LIMITS = {"batch": (1, 2**20), "sequence": (1, 2**24), "image_size": (1, 2**15), "new_tokens": (0, 2**24)}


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

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if (value is not None or name == "batch") and not (type(value) is int and least <= value <= most):
                raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most:,}.")
        for name, known in (("precision", _PRECISION_CHOICES), ("optimizer", OPTIMIZERS)):
            if getattr(self, name) not in known:
                raise InputError(f"There is no {name} {getattr(self, name)!r}. Choose from {', '.join(known)}.")
        if self.train:
            self.refuse("training", "new_tokens")
        else:
            self.refuse("inference", "checkpointing")

    def refuse(self, subject: str, *names: str) -> None:
        """An option that would change nothing is a mistake worth hearing of."""
        for name in names:
            if getattr(self, name):
                raise InputError(f"{name} does not apply to {subject}. Leave it out.")

    @property
    def weight_type(self) -> str:
        keeps_float32 = self.train and not self.precision.startswith(_PURE)
        return FP32.dtype if keeps_float32 else self.compute_type

    @property
    def compute_type(self) -> str:
        return PRECISIONS[self.precision.removeprefix(_PURE)].dtype

    def title(self, model: str, size: str, stage: str = "inference") -> str:
        return f"{model} {'training' if self.train else stage}, {self.precision}, {size}"
