"""A batch of inputs for a transformers model, from the names of its arguments and its config."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch

from kerbitat.capture.models.recipe import Recipe
from kerbitat.capture.models.steps import floats
from kerbitat.errors import InputError
from kerbitat.notices import Notice, NoticeKind, Weight

_TOKENS = 1024
_TRANSCRIPT_TOKENS = 128
_PIXELS = 224
_SAMPLES = 160_000  # ten seconds at 16 kHz
_FRAMES = 1000  # ten seconds of a spectrogram
_NO_LIMIT = 2**62

_TEXT_ALONE = NoticeKind(
    "text_only_inputs", Weight.MAJOR, "{model} is run on text alone: its image encoder takes memory and no time."
)


@dataclass
class Inputs:
    arguments: dict[str, torch.Tensor] = field(default_factory=dict)
    sizes: list[str] = field(default_factory=list)
    length: int = 0  # tokens in each sample
    notices: list[Notice] = field(default_factory=list)

    @property
    def size(self) -> str:
        return ", ".join(self.sizes)


def _first(config: Any, *names: str, default: Any) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), default)


def positions_of(config: Any) -> int:
    text = config.get_text_config(decoder=True)
    positions = _first(text, "max_position_embeddings", "max_target_positions", default=0)
    if text.model_type.endswith(("roberta", "camembert", "mpnet", "longformer")):  # Positions start after the padding.
        positions -= 2
    return int(positions) if positions > 0 else _NO_LIMIT


def token_ids(recipe: Recipe, length: int, first: int = 5) -> torch.Tensor:
    """Past the first few ids, which are padding and other special tokens."""
    ids = torch.full((recipe.batch, length), 5, device="cuda")
    ids[:, 0] = first
    return ids


def _add_image(inputs: Inputs, config: Any, recipe: Recipe) -> None:
    vision = _first(config, "vision_config", "encoder", default=config)
    side = recipe.image_size or _first(vision, "image_size", default=_PIXELS)
    height, width = (side, side) if isinstance(side, int) else side
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    inputs.arguments["pixel_values"] = floats(recipe, *frames, _first(vision, "num_channels", default=3), height, width)
    inputs.sizes.append(f"{height}×{width} pixels")


def _add_audio(inputs: Inputs, main: str, config: Any, recipe: Recipe) -> None:
    shape: tuple[int, ...]
    if hasattr(config, "num_mel_bins"):  # These are made for spectrograms of one size.
        frames = config.max_length if main == "input_values" else 2 * config.max_source_positions
        shape = (frames, config.num_mel_bins) if main == "input_values" else (config.num_mel_bins, frames)
        inputs.sizes.append(f"{frames:,} frames")
    elif main == "input_values":
        shape = (recipe.sequence or _SAMPLES,)
        inputs.sizes.append(f"{shape[0]:,} samples")
    else:
        shape = (recipe.sequence or _FRAMES, _first(config, "feature_projection_input_dim", default=80))
        inputs.sizes.append(f"{shape[0]:,} frames")
    inputs.arguments[main] = floats(recipe, *shape)


def inputs_for(model: Any, recipe: Recipe) -> Inputs:
    config, inputs, kind = model.config, Inputs(), type(model).__name__
    main, accepted = model.main_input_name, inspect.signature(model.forward).parameters
    paired = "pixel_values" in accepted and "input_ids" in accepted
    if main not in ("input_ids", "pixel_values", "input_values", "input_features") and not paired:
        raise InputError(f"{kind} takes {main}, which cannot be made up. Write its step in a script and predict that.")
    if paired and model.can_generate() and main == "input_ids":
        inputs.notices.append(_TEXT_ALONE(model=kind))
    elif main == "pixel_values" or paired:
        _add_image(inputs, config, recipe)
    if "pixel_values" not in inputs.arguments:
        recipe.refuse(f"{kind}, which is given no images", "image_size", "channels_last")
    if main in ("input_values", "input_features"):
        _add_audio(inputs, main, config, recipe)
    reads = main == "input_ids" or paired
    writes = config.is_encoder_decoder and "decoder_input_ids" in accepted
    if reads or writes:
        inputs.length = recipe.sequence or min(_TOKENS if reads else _TRANSCRIPT_TOKENS, positions_of(config))
        names = [name for name, wanted in (("input_ids", reads), ("decoder_input_ids", writes)) if wanted]
        inputs.arguments |= dict.fromkeys(names, token_ids(recipe, inputs.length))
        inputs.sizes += [f"{inputs.length:,} tokens"] if reads or recipe.train else []
    elif main == "pixel_values":
        recipe.refuse(f"{kind}, which is given no text", "sequence")
    return inputs
