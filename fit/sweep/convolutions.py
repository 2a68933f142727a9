"""Single convolutions at random shapes. The sizes and shares are chosen."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fit.sweep.draws import DTYPES, MOSTLY_FP32, Elements, backward, random_size, random_tensor
from kerbitat.common.integers import round_up

_ELEMENTS = Elements(1e6, 1.2e8)
_MOST_MULTIPLY_ADDS = 5e10  # keeps a draw short
_LONGEST_SIDE = {1: 65536, 2: 512, 3: 96}  # by the number of spatial axes
_CHANNEL_UNIT = 8  # of which a model's widths are multiples


class Shape(NamedTuple):
    rank: int
    batch: int
    channels_in: int
    channels_out: int
    side: int
    kernel: int
    stride: int = 1
    groups: int = 1
    transposed: bool = False
    dilation: int = 1

    @property
    def is_worth_timing(self) -> bool:
        positions_in = self.batch * self.side**self.rank
        positions_out = positions_in * self.stride ** (self.rank if self.transposed else -self.rank)
        elements = positions_in * self.channels_in + positions_out * self.channels_out
        weights = self.channels_in * self.channels_out / self.groups * self.kernel**self.rank
        return _ELEMENTS.admits(elements) and min(positions_in, positions_out) * weights < _MOST_MULTIPLY_ADDS


def convolution(rng: random.Random) -> None:
    dtype = rng.choice(MOSTLY_FP32)
    rank = rng.choice([1, 2, 2, 2, 3])
    _convolve(_worth_timing(lambda: _usual(rng, rank)), dtype, rng)


def odd_convolution(rng: random.Random) -> None:
    """Kinds that few model families have, and which cuDNN serves with other kernels than the usual."""
    dtype = rng.choice(MOSTLY_FP32)
    kind = rng.choice([_many_groups, _many_groups, _dilated, _long_window, _first_layer])
    _convolve(_worth_timing(lambda: kind(rng)), dtype, rng)


def image_convolution(rng: random.Random) -> None:
    """As vision models have them. Each gradient is also asked for alone, which shows how a backward pass divides."""
    dtype = rng.choice(DTYPES)
    kind = rng.choice([_depthwise, _depthwise, _depthwise, _dense, _dense, _dense, _dense, _stem])
    shape = _worth_timing(lambda: kind(rng))
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    x = random_tensor(shape.batch, shape.channels_in, shape.side, shape.side, dtype=dtype)
    weight = random_tensor(shape.channels_out, shape.channels_in // shape.groups, *[shape.kernel] * 2, dtype=dtype)
    x, weight = (tensor.contiguous(memory_format=layout) for tensor in (x, weight))
    for tensor in rng.choice([(x, weight), (x, weight), (x,), (weight,)]):
        tensor.requires_grad_()

    padding = 0 if shape.kernel == shape.stride else shape.kernel // 2
    backward(F.conv2d(x, weight, None, shape.stride, padding, groups=shape.groups))


def _worth_timing(draw: Callable[[], Shape]) -> Shape:
    while True:
        shape = draw()
        if shape.is_worth_timing:
            return shape


def _usual(rng: random.Random, rank: int) -> Shape:
    batch = random_size(rng, 1, 256)
    channels_in = random_size(rng, 3, 1280)
    channels_out = random_size(rng, 8, 1280)
    side = random_size(rng, 8, _LONGEST_SIDE[rank])
    kernel = rng.choice([1, 3, 3, 3, 4, 5, 7])
    stride = rng.choice([1, 1, 2])
    groups = rng.choice([1, 1, 1, 1, 4, channels_in])
    transposed = rng.random() < 0.25
    if groups == channels_in:  # depthwise
        channels_out = channels_in
    else:
        channels_in = round_up(channels_in, groups)
        channels_out = round_up(channels_out, groups)
    return Shape(rank, batch, channels_in, channels_out, side, kernel, stride, groups, transposed)


def _many_groups(rng: random.Random) -> Shape:
    groups = rng.choice([8, 16, 32, 32, 64, random_size(rng, 2, 64)])
    channels = groups * rng.choice([2, 4, 8, 16, 24, 32, 48, 64])
    batch = random_size(rng, 8, 256)
    side = random_size(rng, 7, 112)
    kernel = rng.choice([1, 3, 3, 3, 5])
    return Shape(2, batch, channels, channels, side, kernel, stride=rng.choice([1, 1, 2]), groups=groups)


def _dilated(rng: random.Random) -> Shape:
    """As in segmentation, and in vocoders."""
    rank = rng.choice([1, 2])
    batch = random_size(rng, 1, 64)
    channels_in = random_size(rng, 32, 2048)
    channels_out = random_size(rng, 32, 1024)
    side = random_size(rng, 32, _LONGEST_SIDE[rank])
    kernel = rng.choice([3, 3, 7, 11]) if rank == 1 else 3
    return Shape(rank, batch, channels_in, channels_out, side, kernel, dilation=rng.choice([2, 3, 4, 6, 12]))


def _long_window(rng: random.Random) -> Shape:
    """Along time, as in speech."""
    batch = random_size(rng, 1, 128)
    channels = round_up(random_size(rng, 64, 1280), 16)
    side = random_size(rng, 256, 8192)
    kernel = random_size(rng, 9, 128)
    return Shape(1, batch, channels, channels, side, kernel, groups=rng.choice([1, 4, 16, channels]))


def _first_layer(rng: random.Random) -> Shape:
    """On a waveform, a spectrogram or an image."""
    rank = rng.choice([1, 2, 2])
    batch = random_size(rng, 4, 1024)
    channels_in = rng.choice([1, 2] if rank == 1 else [1, 3, 3])
    channels_out = random_size(rng, 16, 512)
    side = random_size(rng, 64, _LONGEST_SIDE[rank])
    kernel = rng.choice([3, 5, 7, 10, 11])
    stride = rng.choice([1, 2, math.ceil(kernel / 3), math.ceil(kernel / 2)])
    return Shape(rank, batch, channels_in, channels_out, side, kernel, stride)


def _width(rng: random.Random) -> int:
    return round_up(random_size(rng, 16, 2048), _CHANNEL_UNIT)


def _image_side(rng: random.Random) -> int:
    """An image, halved a few times."""
    image = rng.choice([224, 224, 256, 512, random_size(rng, 128, 800)])
    return math.ceil(image / rng.choice([2, 4, 8, 16, 32]))


def _depthwise(rng: random.Random) -> Shape:
    batch = random_size(rng, 4, 1024)
    channels = _width(rng)
    kernel = rng.choice([3, 3, 3, 5, 7])
    return Shape(2, batch, channels, channels, _image_side(rng), kernel, rng.choice([1, 1, 2]), groups=channels)


def _dense(rng: random.Random) -> Shape:
    batch = random_size(rng, 4, 1024)
    channels_in = _width(rng)
    channels_out = rng.choice([channels_in, _width(rng), _width(rng)])
    kernel = rng.choice([1, 1, 1, 3, 3, 3, 4, 5])
    return Shape(2, batch, channels_in, channels_out, _image_side(rng), kernel, rng.choice([1, 1, 1, 2]))


def _stem(rng: random.Random) -> Shape:
    batch = random_size(rng, 4, 512)
    channels_out = round_up(random_size(rng, 16, 192), _CHANNEL_UNIT)
    side = rng.choice([64, 128, 224, 224, 256, 384, 512])
    kernel, stride = rng.choice([(3, 1), (3, 2), (3, 2), (4, 2), (4, 4), (7, 2), (7, 4), (16, 16)])
    return Shape(2, batch, 3, channels_out, side, kernel, stride)


def _convolve(shape: Shape, dtype: torch.dtype, rng: random.Random) -> None:
    x = random_tensor(shape.batch, shape.channels_in, *[shape.side] * shape.rank, dtype=dtype)
    if shape.rank == 2 and rng.random() < 0.35:
        x = x.contiguous(memory_format=torch.channels_last)
    x.requires_grad_()

    if shape.transposed:
        convolve = getattr(F, f"conv_transpose{shape.rank}d")
        weight_channels = (shape.channels_in, shape.channels_out // shape.groups)
    else:
        convolve = getattr(F, f"conv{shape.rank}d")
        weight_channels = (shape.channels_out, shape.channels_in // shape.groups)
    weight = random_tensor(*weight_channels, *[shape.kernel] * shape.rank, dtype=dtype, grad=True)
    bias = random_tensor(shape.channels_out, dtype=dtype)

    padding = shape.dilation * (shape.kernel // 2)
    result = convolve(x, weight, bias, shape.stride, padding, groups=shape.groups, dilation=shape.dilation)
    if rng.random() < 0.5:
        backward(result)
