"""bitsandbytes' paged optimizers, which get their memory from the CUDA driver and not from PyTorch."""

from functools import partial
from typing import Any

import torch

from kerbitat.capture.dry.dispatch import Dispatcher
from kerbitat.capture.patches import Patches
from kerbitat.notices import NoticeKind, Weight

_PAGED = NoticeKind(
    "paged_optimizer", Weight.MINOR, "a paged optimizer's state is counted as if all of it stayed on the GPU."
)


def _paged_tensor(run: Dispatcher, *shape: int, dtype: torch.dtype = torch.float32, device: Any = None) -> torch.Tensor:
    run.tape.note(_PAGED())
    return torch.empty(shape, dtype=dtype, device="cuda")


def install_paging(run: Dispatcher, patches: Patches) -> None:
    def install(functional: Any) -> None:
        patches.replace(functional, "get_paged", partial(_paged_tensor, run))
        patches.replace(functional, "fill", lambda tensor, value, *_, **__: tensor.fill_(value))

    patches.when_imported("bitsandbytes.functional", install)
