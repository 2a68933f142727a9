"""What DDP, FSDP and DTensor need of a GPU, beyond its streams and collectives."""

import torch

from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.patches import Patches


def install_wrappers(run: Dispatcher, patches: Patches) -> None:
    patches.replace(torch.distributed.Logger, "set_runtime_stats_and_log", lambda _: None)  # DDP has no clock here.
