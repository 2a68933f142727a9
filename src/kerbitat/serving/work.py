"""What a step asks of a GPU and its links, before any fitted constant of serving applies.

Work is a vector with an amount for each of KINDS, for the whole model. Times are from the same op costs as any other
prediction. Ops are priced at a few sizes of step, and the sizes between are interpolated.
"""

from math import ceil, log, sqrt
from typing import NamedTuple

import numpy as np

from kerbitat.cluster.layers import kernels
from kerbitat.cluster.layers.kernels import COPY_BYTES, FLOAT_BYTES, HALF_BYTES
from kerbitat.cluster.step.op_times import OpTimes
from kerbitat.cost import Work
from kerbitat.cost.collectives import collective_us
from kerbitat.cost.costs import Floats
from kerbitat.ops.builtin.quantised import QUANTISED_MM
from kerbitat.precision import PRECISIONS
from kerbitat.record import Call, Tensor, make_call
from kerbitat.serving.deployment import Deployment, Matrix

# Each has a fitted factor or price. All but the counts are microseconds.
KINDS = (
    "weights",  # reading those of the dense matmuls
    "start",  # what any matmul takes besides, even for one row
    "matmul",  # their arithmetic, in 16 bits
    "narrow_matmul",  # in 8 or 4 bits
    "unpacking_matmul",  # in 16 bits, on weights that are unpacked on the way
    "expert_weights",
    "expert_matmul",
    "permutation",  # gathering the experts' tokens, their activation, and summing their answers
    "streaming",  # norms, activations, rotations and sampling
    "decode_attention",
    "prefill_attention",
    "traffic",
    "kernel_us",  # a count of small kernels
    "routing_us",  # of blocks with experts
    "reduce_us",  # of the engine's own collectives
)
SIZES = np.array([1, 4, 16, 32, 64, 128, 256, 512, 2048, 8192])  # tokens, or requests

# Counted in the engines' fused blocks: each reads and writes the model's width so often, in so many kernels.
_STREAMED_WIDTHS = 8  # two norms, each with its residual
_SMALL_KERNELS = 6  # those two, the rotation, storing keys and values, attention, and the activation
_LATENT_KERNELS = 5  # more: two norms, a join, and two matmuls that absorb the projection of keys and values
_SAMPLING_BYTES = 3 * FLOAT_BYTES  # for each logit
# Chosen: sizes at which a kernel's start takes no share of its time.
_LARGE_BYTES = 2**30
_LONG_PROMPT = 4096

import os
_PERMUTED_WIDTHS = 3
_TILE_ROWS = 128
POPULAR_SHARE, POPULARITY = 0.2, float(os.environ.get('POP',3))
_POPULARITY_SPREAD = sqrt(POPULAR_SHARE * (1 - POPULAR_SHARE)) * (POPULARITY - 1) / (1 + POPULAR_SHARE * (POPULARITY - 1))  # chosen: a fifth of the experts get three times the tokens of the others


class StepWork(NamedTuple):
    by_tokens: Floats  # [SIZES, KINDS]
    by_requests: Floats  # [SIZES, KINDS] for those that get a token
    per_context_token: Floats  # [KINDS] in one block, that a decoding request attends to
    per_pair: Floats  # [KINDS] in one block, of a prompt's token and one that it attends to


def work_of(deployment: Deployment, op_times: OpTimes) -> StepWork:
    by_tokens = _Table(op_times, len(SIZES))
    by_requests = _Table(op_times, len(SIZES))
    for row, size in enumerate(SIZES.tolist()):
        for matrix in deployment.matrices:
            by_tokens.add_matmul(row, deployment, matrix, size)
        by_requests.add_matmul(row, deployment, deployment.logits, size)
    by_tokens.add_streaming(SIZES * _streamed_bytes(deployment))
    by_tokens.add("kernel_us", _small_kernels(deployment))
    _add_traffic(by_tokens, deployment)
    by_requests.add_streaming(SIZES * deployment.model.vocab * _SAMPLING_BYTES)
    _add_collective(by_requests, deployment, "all_gather", SIZES * deployment.model.vocab, deployment.layout.tp, 1)
    return StepWork(by_tokens.priced() + expert_work(deployment, op_times), by_requests.priced(), *_attention(deployment, op_times))


class _Table:
    """Calls are gathered first, so that they are priced together."""

    def __init__(self, op_times: OpTimes, rows: int) -> None:
        self._op_times = op_times
        self._amounts = np.zeros((rows, len(KINDS)))
        self._calls: list[Call] = []
        self._places: list[tuple[int, int, int, float]] = []  # row, kind of memory time, kind of the rest, count
        self._weight_bytes: list[float] = []

    def add(self, kind: str, amounts: Floats | float) -> None:
        self._amounts[:, KINDS.index(kind)] += amounts

    def add_streaming(self, nbytes: Floats, kind: str = "streaming") -> None:
        large = self._op_times.of([kernels.elementwise(_LARGE_BYTES / COPY_BYTES, COPY_BYTES).call])
        self.add(kind, nbytes * large.time_us.item() / _LARGE_BYTES)

    def add_matmul(self, row: int, deployment: Deployment, matrix: Matrix, rows: int, is_expert: bool = False) -> None:
        memory, arithmetic = ("expert_weights", "expert_matmul") if is_expert else ("weights", "matmul")
        x = Tensor((rows, matrix.inputs), deployment.formats.half.dtype)
        if matrix.scheme is None:
            call = kernels.matmuls(1, rows, matrix.inputs, matrix.outputs, deployment.formats.half).forward[0].call
        else:
            packed = Tensor((1, int(matrix.nbytes)), "uint8")
            call = make_call(QUANTISED_MM, x, packed, matrix.outputs, matrix.scheme.activations)
            narrow = PRECISIONS.get(matrix.scheme.activations)
            if not narrow or not deployment.cluster.gpu.peak_tflops(narrow):
                arithmetic = "unpacking_matmul"
            elif not is_expert:
                arithmetic = "narrow_matmul"
        self._calls.append(call)
        self._places.append((row, KINDS.index(memory), KINDS.index(arithmetic), matrix.count))
        self._weight_bytes.append(matrix.nbytes)

    def priced(self) -> Floats:
        """Reading the weights is taken apart from the rest, since L2 does not keep them from one step to the next."""
        row, memory, arithmetic, count = np.array(self._places).T
        time_us = self._op_times.of(self._calls).time_us
        reading_us = np.array(self._weight_bytes) / (1e3 * self._op_times.gpu.bandwidth_gb_s)
        rest_us = np.maximum(0, time_us - reading_us).reshape(len(self._amounts), -1)  # Each row has the same matmuls.
        start_us = np.minimum(rest_us, rest_us[0]).ravel()
        np.add.at(self._amounts, (row, memory), count * reading_us)
        np.add.at(self._amounts[:, KINDS.index("start")], row, count * start_us)
        np.add.at(self._amounts, (row, arithmetic), count * (rest_us.ravel() - start_us))
        return self._amounts


def touched_experts(experts: int, per_token: int, tokens: float, gpus: int = 1) -> float:
    """How many get a token, on the busiest of the GPUs that share them out."""
    mean_popularity = 1 + POPULAR_SHARE * (POPULARITY - 1)
    touched_share = 0.0
    for share, popularity in ((POPULAR_SHARE, POPULARITY), (1 - POPULAR_SHARE, 1.0)):
        chance = min(1.0, per_token / experts * popularity / mean_popularity)
        touched_share += share * (1 - (1 - chance) ** tokens)
    own = experts / gpus
    deviation = sqrt(own * touched_share * (1 - touched_share))
    return min(own, tokens * per_token, max(1.0, own * touched_share + deviation * sqrt(2 * log(gpus))))


def expert_work(deployment: Deployment, op_times: OpTimes) -> Floats:
    """[SIZES, KINDS] on the busiest GPU. Experts run side by side, so they take as long as one matmul with all their tiles."""
    if not deployment.expert_matrices:
        return np.zeros((len(SIZES), len(KINDS)))
    model = deployment.model
    layout = deployment.layout
    table = _Table(op_times, len(SIZES))
    tokens = SIZES * layout.dp_attention
    imbalance = 1 + _POPULARITY_SPREAD * sqrt(2 * log(layout.ep) * layout.ep / model.experts)
    copies = tokens * model.experts_per_token / layout.ep * imbalance
    for row in range(len(SIZES)):
        touched = touched_experts(model.experts, model.experts_per_token, tokens[row], layout.ep)
        rows = copies[row] / touched
        padded_rows = ceil(rows + min(rows - 1, _TILE_ROWS / 2))  # Each expert's last tile is half empty.
        for matrix in deployment.expert_matrices:
            together = matrix._replace(outputs=round(touched) * matrix.outputs)
            table.add_matmul(row, deployment, together, max(1, padded_rows), is_expert=True)
    up, down = deployment.expert_matrices
    numbers = up.outputs + down.inputs + _PERMUTED_WIDTHS * model.hidden
    table.add_streaming(deployment.expert_blocks * copies * numbers * HALF_BYTES, "permutation")
    table.add("routing_us", deployment.expert_blocks)
    return table.priced()


def _streamed_bytes(deployment: Deployment) -> float:
    """For each token."""
    model = deployment.model
    layout = deployment.layout
    rotated = 2 * (deployment.heads + deployment.kv_heads) * model.head_dim * (1 + model.qk_norm)
    numbers = model.layers * (_STREAMED_WIDTHS * model.hidden * (1 + model.post_norms / 2) + rotated)
    numbers += 3 * (model.layers - deployment.expert_blocks) * model.ffn / layout.tp
    return HALF_BYTES * numbers


def _small_kernels(deployment: Deployment) -> int:
    model = deployment.model
    each = _SMALL_KERNELS + 2 * (model.qk_norm + model.post_norms) + _LATENT_KERNELS * (model.kv_rank > 0)
    return model.layers * each


def _add_traffic(table: _Table, deployment: Deployment) -> None:
    model = deployment.model
    layout = deployment.layout
    numbers = SIZES * model.hidden
    # Attention and the MLP are each summed over `tp`. With groups of their own, the experts need everyone's tokens.
    gathering_blocks = deployment.expert_blocks if layout.dp_attention > 1 else 0
    _add_collective(table, deployment, "all_reduce", numbers, layout.tp, 2 * model.layers - gathering_blocks)
    for collective in ("all_gather", "reduce_scatter"):
        _add_collective(
            table, deployment, collective, numbers * layout.dp_attention, layout.gpus_per_stage, gathering_blocks
        )
    if layout.pp > 1:
        fabric = deployment.cluster.fabric
        per_domain = 2 if layout.gpus_per_replica <= fabric.domain else 1
        table.add("traffic", (layout.pp - 1) * collective_us("send_recv", HALF_BYTES * numbers, 2, fabric, per_domain))


def _add_collective(table: _Table, deployment: Deployment, name: str, numbers: Floats, gpus: int, count: int) -> None:
    """On NVLink the engines' own kernels start sooner than NCCL's, and reach the same rate."""
    if gpus == 1 or not count:
        return
    fabric = deployment.cluster.fabric
    nbytes = HALF_BYTES * numbers
    time_us = collective_us(name, nbytes, gpus, fabric)
    if fabric.link != "pcie" and gpus <= fabric.domain:
        largest = -1
        rate_us = time_us[largest] * nbytes / nbytes[largest]
        time_us = rate_us
        table.add("reduce_us", count * log(gpus, 2) ** 0.5)
    table.add("traffic", count * time_us)


def _attention(deployment: Deployment, op_times: OpTimes) -> tuple[Floats, Floats]:
    model = deployment.model
    half = deployment.formats.half
    # With latent attention, each head decodes against the latent vectors themselves.
    depth = 2 * model.kv_rank + model.rope_dim if model.kv_rank else model.head_dim + model.value_dim
    context = _LARGE_BYTES / deployment.kv_bytes_per_token
    decoding = kernels.of_work(
        Work(flops=2 * context * deployment.heads * depth, nbytes=_LARGE_BYTES, precision=half.name)
    )
    prefilling = kernels.fused_attention(
        heads=model.heads,
        kv_heads=model.kv_heads,
        queries=_LONG_PROMPT,
        keys=_LONG_PROMPT,
        head_dim=model.head_dim,
        value_dim=model.value_dim,
        causal=True,
        dropout=False,
        precision=half,
        cudnn=True,
    )
    decode_us, prefill_us = op_times.of([decoding.call, prefilling.forward[0].call]).time_us
    one_of = np.eye(len(KINDS))
    return (
        one_of[KINDS.index("decode_attention")] * decode_us / context,
        one_of[KINDS.index("prefill_attention")] * prefill_us / (_LONG_PROMPT**2 / 2) / deployment.layout.tp,
    )
