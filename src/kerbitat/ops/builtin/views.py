"""Ops that launch nothing: views, allocations and bookkeeping."""

from kerbitat.ops.builtin.steps import nothing
from kerbitat.ops.registry import define
from kerbitat.ops.spec import BatchAxis

GRADIENT_STORE = "torch::autograd::AccumulateGrad"  # Only a trace shows it, around the ops that it may run.
SYNCHRONIZE = "cuda::synchronize"  # A dry run's name for any of torch.cuda's waits,
WAIT = "cuda::wait"  # for a stream's wait for another,
KEPT_WIDE = "kerbitat::float"  # and for `.float()` on a tensor that is float32 already.
ALIAS = "aten::alias"

define(
    """view _unsafe_view reshape _reshape_alias view_as t transpose permute expand expand_as slice select narrow squeeze
    unsqueeze split split_with_sizes unsafe_split unsafe_split_with_sizes unsafe_chunk chunk unbind unfold diagonal
    as_strided alias detach lift lift_fresh view_as_real view_as_complex _conj _neg_view flatten unflatten movedim""",
    lowering=nothing,
    is_view=True,
)
define("empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize set", lowering=nothing)
define(
    """record_stream is_same_size is_pinned _pin_memory _efficientzerotensor _has_compatible_shallow_copy_type
    _use_cudnn_ctc_loss _fused_sdp_choice _assert_async _assert_tensor_metadata sym_size sym_stride sym_numel
    _cudnn_init_dropout_state _cudnn_rnn_flatten_weight profiler::* prim::* _c10d_functional::wait_tensor""",
    lowering=nothing,
)
define(KEPT_WIDE, lowering=nothing, is_view=True)
define(SYNCHRONIZE, lowering=nothing, waits_for_gpu=True)
define(WAIT, lowering=nothing)
define(GRADIENT_STORE, arguments="gradient", batch_axis=BatchAxis.NONE)
