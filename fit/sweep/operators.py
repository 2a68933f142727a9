"""Single operators at random shapes, for the sizes and kinds that whole models seldom reach."""

import contextlib
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from fit.sweep.convolutions import convolution, image_convolution, odd_convolution
from fit.sweep.draws import DTYPES, HALF_DTYPES, MOSTLY_FP32, Elements, backward, random_size, random_tensor
from kerbitat.common.integers import round_up


class _MatmulShape(NamedTuple):
    batch: int
    m: int
    n: int
    k: int


class _AttentionShape(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    width: int


_MATMUL_ELEMENTS = Elements(1e5, 1.5e8)
_LARGE_LINEAR_ELEMENTS = Elements(1e7, 2.2e8)
_ATTENTION_ELEMENTS = Elements(1e5, 6e7)
_ROWS_ELEMENTS = Elements(1e5, 1.2e8)
_FEATURE_MAP_ELEMENTS = Elements(2e5, 1e8)

# These keep a draw short.
_MOST_FP32_MULTIPLY_ADDS = 6e10
_MOST_HALF_MULTIPLY_ADDS = 8e11
_MOST_ATTENTION_SCORES = 6e8
_MOST_WRITTEN_SCORES = 2e8
_MOST_PICKED_ROWS = 16384
_MOST_SORTED_ELEMENTS = 2**22
# By the number of spatial axes:
_LONGEST_FEATURE_MAP_SIDE = {1: 4096, 2: 256, 3: 64}
_LINEAR_INTERPOLATION = {1: "linear", 2: "bilinear", 3: "trilinear"}

# What PyTorch's kernels ask of sizes.
_FP8_ALIGNMENT = 16
_MASK_ALIGNMENT = 8

_INT8_SPREAD = 30  # the standard deviation of quantised values


def _matmul_shape(rng: random.Random, dtype: torch.dtype) -> _MatmulShape:
    batch = rng.choice([1, 1, 1, random_size(rng, 2, 4096)])
    longest = 65536 if batch == 1 else 4096
    most_multiply_adds = _MOST_FP32_MULTIPLY_ADDS if dtype == torch.float32 else _MOST_HALF_MULTIPLY_ADDS
    while True:
        m = random_size(rng, 1, longest)
        n = random_size(rng, 16, longest)
        k = random_size(rng, 16, longest)
        elements = batch * (m * n + m * k + n * k)
        if _MATMUL_ELEMENTS.admits(elements) and batch * m * n * k < most_multiply_adds:
            return _MatmulShape(batch, m, n, k)


def matmul(rng: random.Random) -> None:
    dtype = rng.choice([*DTYPES, torch.bfloat16, torch.float32])
    batch, m, n, k = _matmul_shape(rng, dtype)
    if batch > 1:
        if rng.random() < 0.5:
            right = random_tensor(batch, n, k, dtype=dtype, grad=True).mT
        else:
            right = random_tensor(batch, k, n, dtype=dtype)
        left = random_tensor(batch, m, k, dtype=dtype, grad=True)
        backward(left @ right)
    else:
        _linear(m, n, k, dtype, rng)


def large_linear(rng: random.Random) -> None:
    """The fp32 and TF32 layers of large models, which take longer than `matmul` allows."""
    while True:
        m = random_size(rng, 2048, 131072)
        n = random_size(rng, 768, 16384)
        k = random_size(rng, 768, 16384)
        if _LARGE_LINEAR_ELEMENTS.admits(m * n + m * k + n * k) and m * n * k > _MOST_FP32_MULTIPLY_ADDS:
            break
    _linear(m, n, k, torch.float32, rng)


def _linear(m: int, n: int, k: int, dtype: torch.dtype, rng: random.Random) -> None:
    x = random_tensor(m, k, dtype=dtype, grad=True)
    weight = random_tensor(n, k, dtype=dtype, grad=True)
    bias = random_tensor(n, dtype=dtype) if rng.random() < 0.5 else None
    backward(F.linear(x, weight, bias))

    if dtype == torch.bfloat16 and n % _FP8_ALIGNMENT == 0 and k % _FP8_ALIGNMENT == 0:
        scale = torch.ones((), device="cuda")
        fp8_x = x.detach().to(torch.float8_e4m3fn)
        fp8_weight = weight.detach().to(torch.float8_e4m3fn)
        torch._scaled_mm(fp8_x, fp8_weight.T, scale, scale, out_dtype=dtype)


def _attention_shape(rng: random.Random) -> _AttentionShape:
    while True:
        batch = random_size(rng, 1, 1024)
        heads = rng.choice([4, 8, 12, 16, 32])
        keys = random_size(rng, 32, 16384)
        width = rng.choice([32, 64, 64, 80, 128, 128])
        # Self-attention, decoding or cross-attention.
        queries = rng.choice([keys] * 5 + [1, random_size(rng, 16, 4096)])
        elements = batch * heads * max(keys, queries) * width
        if _ATTENTION_ELEMENTS.admits(elements) and batch * heads * keys * queries < _MOST_ATTENTION_SCORES:
            return _AttentionShape(batch, heads, queries, keys, width)


def attention(rng: random.Random) -> None:
    backend = rng.choice([SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])
    dtype = rng.choice(DTYPES if backend == SDPBackend.EFFICIENT_ATTENTION else HALF_DTYPES)
    shape = _attention_shape(rng)

    def projected(tokens: int) -> torch.Tensor:
        """With the strides that a model's projection gives it."""
        return random_tensor(shape.batch, tokens, shape.heads, shape.width, dtype=dtype, grad=True).transpose(1, 2)

    query = projected(shape.queries)
    key = projected(shape.keys)
    value = projected(shape.keys)

    takes_mask = backend != SDPBackend.FLASH_ATTENTION and shape.keys % _MASK_ALIGNMENT == 0
    masked = takes_mask and rng.random() < 0.3
    mask = random_tensor(shape.batch, 1, shape.queries, shape.keys, dtype=dtype) if masked else None
    causal = not masked and shape.queries == shape.keys and rng.random() < 0.6
    dropout = rng.choice([0, 0, 0.1])
    with sdpa_kernel(backend):
        result = F.scaled_dot_product_attention(query, key, value, mask, dropout, causal)
    if shape.queries > 1:
        backward(result)


def recurrent(rng: random.Random) -> None:
    module_class = rng.choice([torch.nn.LSTM, torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN])
    dtype = rng.choice([torch.float32, torch.float16])
    width = random_size(rng, 32, 2048)
    hidden = random_size(rng, 64, 2048)
    layers = rng.choice([1, 1, 2, 4])
    bidirectional = rng.random() < 0.3
    time_steps = random_size(rng, 8, 48)
    batch = random_size(rng, 1, 512)

    model = module_class(width, hidden, layers, bidirectional=bidirectional, device="cuda", dtype=dtype)
    x = random_tensor(time_steps, batch, width, dtype=dtype, grad=True)
    output = model(x)[0]
    backward(output)


def _matrix(rng: random.Random) -> torch.Tensor:
    while True:
        row_count = random_size(rng, 8, 500000)
        row_length = random_size(rng, 16, 300000)
        if _ROWS_ELEMENTS.admits(row_count * row_length):
            return random_tensor(row_count, row_length, dtype=rng.choice(MOSTLY_FP32), grad=True)


def rows(rng: random.Random) -> None:
    """Reductions, norms and indexing on a matrix."""
    x = _matrix(rng)
    row_count, row_length = x.shape
    axis = rng.choice([0, 1, 1, 1])
    weight = random_tensor(row_length, dtype=x.dtype, grad=True)
    picked_rows = torch.randint(row_count, (min(row_count, _MOST_PICKED_ROWS),), device="cuda")
    labels = torch.randint(row_length, (row_count,), device="cuda")
    sorted_row_count = _MOST_SORTED_ELEMENTS // row_length + 1

    choices: list[Callable[[], torch.Tensor]] = [
        lambda: x.softmax(axis),
        lambda: x.log_softmax(axis),
        lambda: F.layer_norm(x, (row_length,), weight, bias=weight),
        lambda: F.rms_norm(x, (row_length,), weight),
        lambda: x.sum(axis),
        lambda: x.mean(axis),
        lambda: x.amax(axis),
        lambda: x.max(axis).values,
        lambda: x.var(axis),
        lambda: x.norm(dim=axis),
        lambda: x.cumsum(1),
        x.sum,
        lambda: F.cross_entropy(x, labels),
        lambda: F.embedding(picked_rows, x),
        lambda: x[picked_rows],
        lambda: x.index_select(0, picked_rows),
        lambda: x.gather(1, labels[:, None]),
        lambda: x.topk(4).values,
        lambda: x[:sorted_row_count].sort().values,
        lambda: torch.cat([x, x], axis),
        lambda: x.T.contiguous(),
        lambda: x.roll(3, axis),
        x.tril,
        lambda: x.flip(axis),
        lambda: x.softmax(1),
    ]
    for choice in rng.sample(choices, k=5):
        backward(choice())
    x.argmax(axis)


def _feature_map(rng: random.Random, rank: int) -> torch.Tensor:
    """[batch, channels], and then `rank` equal sides."""
    while True:
        batch = random_size(rng, 1, 256)
        channels = random_size(rng, 4, 1024)
        side = random_size(rng, 4, _LONGEST_FEATURE_MAP_SIDE[rank])
        if _FEATURE_MAP_ELEMENTS.admits(batch * channels * side**rank):
            break
    x = random_tensor(batch, channels, *[side] * rank, dtype=rng.choice(MOSTLY_FP32))
    if rank == 2 and rng.random() < 0.4:
        x = x.contiguous(memory_format=torch.channels_last)
    return x.requires_grad_()


def spatial(rng: random.Random) -> None:
    """Pooling, norms, resampling and padding on a feature map."""
    rank = rng.choice([1, 2, 2, 2, 3])
    x = _feature_map(rng, rank)
    channels = x.shape[1]
    window, stride = rng.choice([(2, 2), (3, 2), (3, 1), (4, 4)])
    scale = random_tensor(channels, dtype=torch.float32, grad=True)
    mean = random_tensor(channels, dtype=torch.float32)
    axis_order = rng.sample(range(x.dim()), x.dim())
    train = rng.random() < 0.7
    groups = math.gcd(channels, rng.choice([1, 8, 32]))
    an_eighth = x[: len(x) // 8 + 1]  # upsampling makes it up to eight times as large
    spatial_axes = tuple(range(2, x.dim()))

    choices: list[Callable[[], torch.Tensor]] = [
        lambda: getattr(F, f"max_pool{rank}d")(x, window, stride),
        lambda: x.permute(axis_order).contiguous(),
        lambda: getattr(F, f"avg_pool{rank}d")(x, window, stride),
        lambda: x.mean(spatial_axes),
        lambda: getattr(F, f"adaptive_avg_pool{rank}d")(x, 3),
        lambda: x.softmax(1),
        lambda: x.sum(1),
        lambda: F.batch_norm(x, mean, running_var=mean.abs(), weight=scale, bias=scale, training=train),
        lambda: F.instance_norm(x),
        lambda: F.group_norm(x, groups, weight=scale.to(x.dtype), bias=scale.to(x.dtype)),
        lambda: x.min(1).values,
        lambda: F.interpolate(an_eighth, scale_factor=2),
        lambda: F.interpolate(an_eighth, scale_factor=2, mode=_LINEAR_INTERPOLATION[rank]),
        lambda: F.pad(x, (1, 1) * rank),
        lambda: F.pad(x, (1, 1) * rank, "reflect"),
        lambda: torch.cat([x, x], 1),
    ]
    for choice in rng.sample(choices, k=4):
        backward(choice())


def pointwise(rng: random.Random) -> None:
    feature_map = _feature_map(rng, rank=rng.choice([1, 2]))
    other_dtype = rng.choice([feature_map.dtype, feature_map.dtype, torch.float32])
    broadcast_shape = [rng.choice([1, size]) for size in feature_map.shape]
    other = random_tensor(*broadcast_shape, dtype=other_dtype)

    functions: list[Callable[[torch.Tensor], torch.Tensor]] = [
        F.relu, F.gelu, F.silu, F.mish, F.elu, F.softplus, F.hardswish, F.hardsigmoid, F.hardtanh, F.leaky_relu,
        F.dropout, torch.tanh, torch.sigmoid, torch.exp, torch.log, torch.sqrt, torch.rsqrt, torch.abs, torch.sin,
        torch.erf,
        lambda x: x**3,
        lambda x: x**1.7,
        lambda x: x * other,
        lambda x: x + other,
        lambda x: x / other,
        lambda x: x - x,
        lambda x: x.masked_fill(other > 0, 0),
        lambda x: torch.where(x > 0, x, other),
        lambda x: x.double(),
        lambda x: x * 2,
        lambda x: x[..., ::2] * x[..., ::2],
        lambda x: F.mse_loss(x, x.detach()),
    ]  # fmt: skip
    for function in rng.sample(functions, k=6):
        backward(function(feature_map))


def indexing(rng: random.Random) -> None:
    """Rows of a table that are read and summed in random order, as in graph networks and recommenders."""
    while True:
        row_count = random_size(rng, 1000, 1000000)
        row_length = random_size(rng, 1, 4096)
        picked_count = random_size(rng, 4000, 4000000)
        if _ROWS_ELEMENTS.admits(picked_count * row_length) and row_count * row_length < _ROWS_ELEMENTS.below:
            break
    table = random_tensor(row_count, row_length, dtype=rng.choice(MOSTLY_FP32), grad=True)
    picked = random_tensor(picked_count, row_length, dtype=table.dtype, grad=True)
    index = torch.randint(row_count, (picked_count,), device="cuda")
    for_each_element = index[:, None].expand_as(picked)
    bag_starts = torch.arange(0, picked_count, random_size(rng, 2, 64), device="cuda")

    choices: list[Callable[[], torch.Tensor]] = [
        lambda: table.index_select(0, index),
        lambda: table[index],
        lambda: table.gather(0, for_each_element),
        lambda: F.embedding(index, table),
        lambda: F.embedding_bag(index, table, bag_starts, mode="sum"),
        lambda: table.detach().scatter_add(0, for_each_element, picked),
        lambda: table.detach().scatter_reduce(0, for_each_element, picked, "amax"),
        lambda: table.detach().index_add(0, index, picked),
        lambda: table.detach().index_put((index,), picked),
    ]
    for choice in rng.sample(choices, k=3):
        backward(choice())


def experts(rng: random.Random) -> None:
    """Grouped matmuls, and the integer ones of quantised layers."""
    groups = rng.choice([4, 8, 16, 64, 128])
    while True:
        rows_each = round_up(random_size(rng, 8, 8192), _FP8_ALIGNMENT)
        n, k = (round_up(random_size(rng, 256, 8192), _FP8_ALIGNMENT) for _ in range(2))
        elements = groups * (rows_each * (n + k) + n * k)
        if _MATMUL_ELEMENTS.admits(elements / 2) and groups * rows_each * n * k < _MOST_HALF_MULTIPLY_ADDS:
            break
    x = random_tensor(groups * rows_each, k, dtype=torch.bfloat16, grad=True)
    weights = random_tensor(groups, n, k, dtype=torch.bfloat16, grad=True)
    ends = torch.arange(1, groups + 1, device="cuda", dtype=torch.int32) * rows_each
    backward(F.grouped_mm(x, weights.mT, offs=ends))
    torch._int_mm((x.detach() * _INT8_SPREAD).char(), (weights[0].detach() * _INT8_SPREAD).char().T)


def scores(rng: random.Random) -> None:
    """Attention as two batched matmuls, with the scores written out between them."""
    while True:
        batch, heads, queries, keys, width = _attention_shape(rng)
        if batch * heads * queries * keys < _MOST_WRITTEN_SCORES:
            break
    dtype = rng.choice(DTYPES)
    query = random_tensor(batch, heads, queries, width, dtype=dtype, grad=True)
    key, value = (random_tensor(batch, heads, keys, width, dtype=dtype, grad=True) for _ in range(2))
    bias = random_tensor(*rng.choice([(batch, 1, 1, keys), (1, heads, queries, keys)]), dtype=dtype)
    weights = (query @ key.mT / math.sqrt(width) + bias).softmax(-1, dtype=rng.choice([dtype, torch.float32]))
    backward(F.dropout(weights.to(dtype), rng.choice([0.0, 0.1])) @ value)


class Bundle(NamedTuple):
    operator: Callable[[random.Random], None]
    draws: int


BUNDLES = {
    "matmul": Bundle(matmul, draws=50),
    "convolution": Bundle(convolution, draws=22),
    "attention": Bundle(attention, draws=10),
    "recurrent": Bundle(recurrent, draws=6),
    "rows": Bundle(rows, draws=14),
    "spatial": Bundle(spatial, draws=14),
    "pointwise": Bundle(pointwise, draws=10),
    "indexing": Bundle(indexing, draws=12),
    "experts": Bundle(experts, draws=12),
    "scores": Bundle(scores, draws=8),
    "odd_convolution": Bundle(odd_convolution, draws=22),
    "image_convolution": Bundle(image_convolution, draws=22),
    "large_linear": Bundle(large_linear, draws=4),
}


def bundle(name: str, rng: random.Random) -> Callable[[], None]:
    """A step of several draws of one operator, the same ones every time it runs."""
    operator, draws = BUNDLES[name]
    seeds = [rng.random() for _ in range(draws)]
    torch.backends.cuda.matmul.allow_tf32 = rng.random() < 0.4

    def step() -> None:
        for seed in seeds:
            with contextlib.suppress(RuntimeError):  # a draw that PyTorch has no kernel or no memory for
                operator(random.Random(seed))

    return step
