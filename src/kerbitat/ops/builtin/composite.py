"""Ops that are priced as the ops inside them. A trace shows them around those, and autocast acts on them."""

from kerbitat.ops.registry import define
from kerbitat.ops.spec import Autocast, BatchAxis, ShowsBatch

_NORM = {"arguments": "input _ weight bias", "weights": "weight bias", "autocast": Autocast.FLOAT32}

define(
    "conv1d conv2d conv3d _convolution conv_transpose1d conv_transpose2d conv_transpose3d",
    batch_axis=BatchAxis.IMAGES,
    shows_batch=ShowsBatch.CONVOLUTION,
    arguments="input weight",
    weights="weight",
    autocast=Autocast.LOWER,
)
define("linear", arguments="input weight", weights="weight", autocast=Autocast.LOWER, shows_batch=ShowsBatch.ROWS)
define(
    """conv_tbc prelu addr matmul einsum linalg_vecdot chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell""",
    autocast=Autocast.LOWER,
)

define("layer_norm", shows_batch=ShowsBatch.TOKENS, **_NORM)
define(
    "rms_norm", arguments="input _ weight", weights="weight", autocast=Autocast.FLOAT32, shows_batch=ShowsBatch.TOKENS
)
define("group_norm", **_NORM)
define("batch_norm instance_norm", arguments="input weight bias mean variance", weights="weight bias mean variance")
define("softmax log_softmax", arguments="input", autocast=Autocast.FLOAT32_RESULT, shows_batch=ShowsBatch.TOKENS)
define(
    """frobenius_norm nuclear_norm cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
    hinge_embedding_loss kl_div l1_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss triplet_margin_loss
    multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm""",
    autocast=Autocast.FLOAT32,
)
define("linalg_matrix_norm", autocast=Autocast.FLOAT32_RESULT)
define("bilinear cross grid_sampler tensordot", autocast=Autocast.WIDEST)
