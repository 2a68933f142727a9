"""Dry runs of models that are only named: `hf:ID`, a config.json, `timm:NAME` and `torchvision:NAME`."""

from importlib.util import find_spec

from kerbitat.capture.models.quantised.choosing import with_quantisation
from kerbitat.capture.models.recipe import Recipe
from kerbitat.configs import is_config, read_config
from kerbitat.errors import CaptureError
from kerbitat.files import PathLike
from kerbitat.precision import FP32
from kerbitat.record import Profile

__all__ = ["dry_run_model", "is_model"]

_LIBRARIES = {"hf": "transformers", "timm": "timm", "torchvision": "torchvision"}


def _split(source: PathLike) -> tuple[str, str]:
    prefix, colon, name = str(source).partition(":")
    return (prefix, name) if colon and prefix in _LIBRARIES else ("", str(source))


def is_model(source: PathLike) -> bool:
    """Whether `source` names a model, as opposed to a script or a recording."""
    return bool(_split(source)[0]) or is_config(source)


def dry_run_model(
    source: PathLike,
    *,
    train: bool = False,
    batch: int = 1,
    sequence: int | None = None,
    image_size: int | None = None,
    precision: str | None = None,
    optimizer: str = "adamw",
    checkpointing: bool = False,
    compiled: bool = False,
    channels_last: bool = False,
    new_tokens: int | None = None,
    lora: int | None = None,
    quantize: str | None = None,
    quick_compile: bool = False,
) -> dict[str, Profile]:
    """Record a model by its name, with no GPU and no weights.

    The result has the key "step", or for inference of a model that generates, "prefill" and "decode". Decode is one
    token for each sample, the last of `new_tokens` after a prompt of `sequence`.

    `precision` is fp32, tf32, fp16, bf16 or pure-bf16. Training in fp16 or bf16 is autocast over fp32 weights;
    pure-bf16 and inference keep the weights in 16 bits. `optimizer` is adamw, sgd or none.

    `lora` is the rank of adapters on all linear layers, which are then all that is trained. `quantize` is nf4, fp4 or
    int8 (bitsandbytes); int4, awq, gptq, w8a16, w8a8, fp8, nvfp4 or mxfp4; or none. It replaces the config's own
    quantization. The precision defaults to fp32, and to bf16 with adapters or quantized weights.

    With `compiled` and `quick_compile`, what torch.compile would fuse is estimated, and the compiler is not run.
    """
    recipe = Recipe(
        train, batch, sequence, image_size, FP32.name if precision is None else precision, optimizer, checkpointing,
        compiled, channels_last, new_tokens, lora, quantize, quick_compile,
    )  # fmt: skip
    prefix, name = _split(source)
    for library in ("torch", _LIBRARIES[prefix or "hf"]):
        if find_spec(library) is None:
            raise CaptureError(f"A dry run of {source} needs {library}. Install it: pip install {library}")
    if prefix in ("timm", "torchvision"):
        from kerbitat.capture.models.vision import record_vision

        return record_vision(prefix, name, recipe)
    settings = read_config(name, from_hub=bool(prefix))
    recipe, notices = with_quantisation(recipe, name, settings, has_precision=precision is not None)
    from kerbitat.capture.models.hugging_face import record_hugging_face

    return record_hugging_face(name, settings, recipe, notices)
