"""The room for routed tokens, which has to be fixed before a CUDA graph can hold the experts."""

from kerbitat.cluster.layers.training import Training

_HEADROOM = 1.25  # chosen: the busiest GPU's load varies from step to step


def capacity_over_mean(training: Training) -> float:
    """The size of HybridEP's buffer on a GPU, over the tokens that an even routing would send there."""
    return _HEADROOM * training.imbalance


def capacity_note(setting: str) -> str:
    return (
        f"A CUDA graph needs fixed shapes, so {setting} limits the tokens that the experts take, and those above the "
        "limit may be dropped. It follows training.imbalance."
    )
