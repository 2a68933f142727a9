"""Scaled dot-product attention, under the backend that the target would choose."""

from math import ceil
from typing import NamedTuple

from kerbitat.cost.backends import attention_backend
from kerbitat.cost.parts import TILE, Part, Rule, Target, describe
from kerbitat.cost.rules import pointwise, rows
from kerbitat.cost.rules.matmul import matrix_product
from kerbitat.cost.rules.tensors import NoShapesError, stored_bytes, tensor
from kerbitat.gpus import architecture
from kerbitat.record import Call, Tensor, make_call


class Schema(NamedTuple):
    """Where an op keeps its arguments. Key and value follow the query."""

    backend: str
    query: int
    mask: int | None
    dropout: int
    causal: int
    heads_first: bool = True


SCHEMAS = {
    "scaled_dot_product_attention": Schema("", 0, 3, 4, 5),
    "scaled_dot_product_attention_backward": Schema("", 0, 3, 4, 5),
    "_flash_attention_forward": Schema("flash", 0, None, 7, 8, heads_first=False),
    "_flash_attention_backward": Schema("flash", 1, None, 10, 11, heads_first=False),
    "_efficient_attention_forward": Schema("efficient", 0, 3, 8, 9, heads_first=False),
    "_efficient_attention_backward": Schema("efficient", 1, 4, 11, 14, heads_first=False),
    "_cudnn_attention_forward": Schema("cudnn", 0, 3, 9, 10),
    "_cudnn_attention_backward": Schema("cudnn", 1, 8, 13, 14),
    "_scaled_dot_product_cudnn_attention": Schema("cudnn", 0, 3, 5, 6),
    "_scaled_dot_product_cudnn_attention_backward": Schema("cudnn", 1, 8, 13, 14),
    "_scaled_dot_product_flash_attention": Schema("flash", 0, None, 3, 4),
    "_scaled_dot_product_flash_attention_backward": Schema("flash", 1, None, 10, 11),
    "_scaled_dot_product_efficient_attention": Schema("efficient", 0, 3, 5, 6),
    "_scaled_dot_product_efficient_attention_backward": Schema("efficient", 1, 4, 9, 11),
}


class Attention(NamedTuple):
    """Tensors are [batch, heads, length, width]."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: bool
    causal: bool
    backward: bool


def _read(call: Call, schema: Schema) -> Attention:
    def arranged(given: Tensor) -> Tensor:
        if len(given.shape) != 4 and schema.backend:
            raise NoShapesError  # packed sequences, whose lengths the trace does not hold
        heads, length, width = (1, 1, *given.shape)[-3:]
        batch = given.numel // max(1, heads * length * width)
        return Tensor(
            (batch, heads, length, width) if schema.heads_first else (batch, length, heads, width), given.dtype
        )

    query, key, value = (arranged(tensor(call, schema.query + offset)) for offset in range(3))
    mask = None if schema.mask is None else call.tensor(schema.mask)
    flags = bool(call.value(schema.dropout)), bool(call.value(schema.causal)), call.name.endswith("backward")
    return Attention(query, key, value, mask if mask and mask.shape else None, *flags)


def backends(call: Call, target: Target) -> tuple[str, str]:
    """The backend that the call names, or "", and the one that runs on the target."""
    schema = SCHEMAS[call.name.removeprefix("aten::")]
    if not schema.backend:
        return "", attention_backend(call, target.gpu)
    if target.as_recorded:
        return schema.backend, schema.backend
    query, key, value, mask, dropout, causal, _ = _read(call, schema)
    grouped = query.shape[1] != key.shape[1]
    plain = make_call(
        "aten::scaled_dot_product_attention", query, key, value, mask, 0.1 * dropout, causal, None, grouped
    )
    return schema.backend, attention_backend(plain, target.gpu)


def fused(attention: Attention, backend: str, precision: str, outdated: bool) -> Part:
    """An `outdated` kernel issues Ampere's instructions on a later SM, which runs them little faster."""
    query, key, value, mask, dropout, causal, backward = attention
    (batch, heads, queries, width), keys, value_width = query.shape, key.shape[2], value.shape[3]
    unmasked = 1 - min(queries, keys) / (2 * keys) if causal and queries > 1 else 1.0
    scores = batch * heads * queries * keys * unmasked
    # Backward makes the scores again and four gradients: five products, to the forward's two.
    flops = 2 * scores * (3 * width + 2 * value_width if backward else width + value_width)
    nbytes = (query.nbytes * (1 + value_width / width) + key.nbytes + value.nbytes) * (2 if backward else 1)
    sizes = {"rows": batch * heads, "queries": queries, "keys": keys, "width": width, "itemsize": query.itemsize}
    features = describe(
        [backend, "tensor cores" if precision in ("fp16", "bf16") else precision],
        sizes | {"sharing": heads / key.shape[1]},
        backward=backward,
        causal=causal,
        masked=mask is not None,
        dropout=dropout,
        outdated=outdated,
        query_fill=queries / (ceil(queries / TILE) * TILE),
        key_fill=keys / (ceil(keys / TILE) * TILE),
        width_fill=width / (ceil(width / 64) * 64),
    )
    tiles = batch * heads * ceil((keys if backward else queries) / TILE)
    nbytes += stored_bytes(mask) if mask else 0
    cycles = scores / (8 if backward else 16) + nbytes / 96  # an SM takes 16 exponentials a cycle
    part = Part("attention", features, nbytes, cycles, tiles, flops, precision, tiles, flops / tiles, 1 + 2 * backward)
    return part._replace(fixed_cycles=outdated * flops / (2560 if query.itemsize == 2 else 400))


def _unfused(attention: Attention, target: Target) -> list[Part]:
    """PyTorch's math backend, which works in fp32 and writes the scores out."""
    (batch, heads, queries, width), keys = attention.query.shape, attention.key.shape[2]
    dtype = "float64" if attention.query.dtype == "float64" else "float32"
    count, precision = batch * heads, target.precision(dtype, target.settings.matmul_tf32)
    scores, inputs = Tensor((count, queries, keys), dtype), Tensor((count, 2 * (queries + keys), width), dtype)
    times = 2 if attention.backward else 1
    products = [
        matrix_product(Tensor((count, queries, width), dtype), Tensor((count, width, keys), dtype), precision),
        matrix_product(scores, Tensor((count, keys, width), dtype), precision),
    ]
    if attention.backward:
        softmax = rows.RULES["_softmax_backward_data"](make_call("_softmax_backward_data", scores, scores, -1), target)
    else:
        softmax = rows.RULES["_softmax"](make_call("_softmax", scores, -1), target)
    # Adding the mask, guarding rows that are all masked and dropout are each a pass over the scores.
    extra = 1 + attention.dropout + (not attention.backward) * (1 + (attention.causal or attention.mask is not None))
    sweeps = [pointwise.elementwise("mul", [scores])._replace(repeats=extra), pointwise.elementwise("mul", [inputs])]
    return [*(part._replace(repeats=times) for part in products), *softmax, *sweeps]


def _attention(call: Call, target: Target) -> list[Part]:
    attention = _read(call, SCHEMAS[call.name.removeprefix("aten::")])
    if not attention.query.numel or not attention.key.numel:
        return []
    backend = backends(call, target)[1]
    if backend == "math":
        return _unfused(attention, target)
    outdated = backend != "cudnn" and architecture(target.gpu.compute_capability).half_flops_per_cycle > 2048
    return [fused(attention, backend, target.precision(attention.query.dtype, tf32=True), outdated)]


RULES: dict[str, Rule] = dict.fromkeys(SCHEMAS, _attention)
