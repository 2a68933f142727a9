"""A mixture of experts as it is trained: route, dispatch, multiply in groups, and combine.

A GPU sends `experts_per_token` copies of each of its tokens, and gets as many back from the others. Under expert tensor
parallelism it also gets those of its group, for its slice of each expert.
"""

from math import ceil

from msgspec import structs

from kerbitat.cluster.layers import kernels
from kerbitat.cluster.layers.kernels import COPY_BYTES, FLOAT_BYTES, FLOAT_COPY_BYTES, HALF_BYTES, Kernel, elementwise
from kerbitat.cluster.layers.layer import Exchange, Layer, Shard, backward_kernels, forward_kernels
from kerbitat.cluster.layers.linear import input_bytes
from kerbitat.cluster.layers.mlp import mlp
from kerbitat.cluster.layers.training import Training
from kerbitat.transformer.description import Model

DISPATCH = "dispatch"  # the layer before which the host waits to learn how many tokens each expert gets

# Chosen: softmax, top-k, sorting and the balancing loss make many small kernels over the router's scores.
_ROUTER_FORWARD_KERNELS = 8
_ROUTER_BACKWARD_KERNELS = 4
# Copies of the routed tokens on each way. NCCL needs them in the order of the GPUs, and the matmuls in that of the
# experts. DeepEP does the first as it sends, and HybridEP both.
_PERMUTATIONS = {"all-to-all": 2, "deepep": 1, "hybridep": 0}


def mixture_of_experts(model: Model, training: Training, shard: Shard) -> list[Layer]:
    """For the busiest GPU, whose experts all get as many tokens."""
    own_experts = model.experts // shard.ep
    rows_per_expert = ceil(_received_rows(model, training, shard) / own_experts)
    unsplit = Shard(shard.sequence, eager=shard.eager, keeps_fp8=shard.keeps_fp8)
    slices = mlp("expert", model, training, unsplit, model.expert_ffn // shard.expert_tp, rows_per_expert, own_experts)
    routed = [_dispatch(model, training, shard), *slices, _combine(model, training, shard)]
    return [_router(model, training, shard), *map(_as_routed, routed)]


def _sent_rows(model: Model, training: Training, shard: Shard) -> float:
    return shard.between(model.hidden).rows * model.experts_per_token * _load(training, shard)


def _load(training: Training, shard: Shard) -> float:
    """Of the busiest GPU, over the mean. One that holds every expert has no more to do than another."""
    return min(training.imbalance, shard.ep)


def _gathers_tokens(shard: Shard) -> bool:
    """Without sequence parallelism, the GPUs of the group have the same tokens already."""
    return shard.expert_tp > 1 and (shard.sequence_parallel or shard.tp == 1)


def _received_rows(model: Model, training: Training, shard: Shard) -> float:
    return _sent_rows(model, training, shard) * (shard.expert_tp if _gathers_tokens(shard) else 1)


def _as_routed(layer: Layer) -> Layer:
    forward = tuple(kernel._replace(is_routed=True) for kernel in forward_kernels(layer))
    backward = tuple(kernel._replace(is_routed=True) for kernel in backward_kernels(layer))
    return structs.replace(layer, forward=forward, backward=backward)


def _router(model: Model, training: Training, shard: Shard) -> Layer:
    shape = shard.between(model.hidden)
    scores = shape.rows * model.experts
    scoring = kernels.matmuls(1, shape.rows, shape.width, model.experts, training.half)
    choosing = elementwise(scores, FLOAT_COPY_BYTES)
    gates = model.experts + (model.shared_ffn > 0 and model.shared_gate)
    return Layer(
        name="router",
        forward=(*scoring.forward, choosing.times(_ROUTER_FORWARD_KERNELS)),
        backward=(*scoring.backward, choosing.times(_ROUTER_BACKWARD_KERNELS)),
        parameters=shape.width * gates + model.experts * model.router_bias,
        stored_bytes=scores * FLOAT_BYTES,
    )


def _dispatch(model: Model, training: Training, shard: Shard) -> Layer:
    elements = _received_rows(model, training, shard) * model.hidden
    permute = _permutations(model, training, shard)
    return Layer(
        name=DISPATCH,
        forward=permute,
        backward=permute,
        stored_bytes=elements * input_bytes(shard),
        scratch_bytes=2 * elements * HALF_BYTES,  # the tokens before and after a permutation
        exchanges=_exchanges(model, training, shard, towards_experts_backward=False),
    )


def _combine(model: Model, training: Training, shard: Shard) -> Layer:
    """It stores nothing, since each token's weight for an expert is applied with the activation."""
    permute = _permutations(model, training, shard)
    exchanges = _exchanges(model, training, shard, towards_experts_backward=True)
    return Layer(name="combine", forward=permute, backward=permute, exchanges=exchanges)


def _permutations(model: Model, training: Training, shard: Shard) -> tuple[Kernel, ...]:
    count = _PERMUTATIONS[shard.dispatcher] if shard.ep > 1 else 1
    copy = elementwise(_sent_rows(model, training, shard) * model.hidden, COPY_BYTES)
    return (copy.times(count),) if count else ()


def _exchanges(model: Model, training: Training, shard: Shard, towards_experts_backward: bool) -> tuple[Exchange, ...]:
    """Gradients go the other way than the tokens."""
    exchanges = []
    if shard.ep > 1:
        nbytes = _sent_rows(model, training, shard) * model.hidden * HALF_BYTES
        copies = 1 if shard.dispatcher == "all-to-all" else model.experts_per_token
        exchanges += [Exchange("all_to_all", "ep", nbytes, backward, copies=copies) for backward in (False, True)]
    if shard.expert_tp > 1:
        nbytes = _received_rows(model, training, shard) * model.hidden * HALF_BYTES
        summing = "reduce_scatter" if _gathers_tokens(shard) else "all_reduce"
        exchanges.append(Exchange(summing, "tp_expert", nbytes, backward=not towards_experts_backward))
        if _gathers_tokens(shard):
            exchanges.append(Exchange("all_gather", "tp_expert", nbytes, backward=towards_experts_backward))
    return tuple(exchanges)
