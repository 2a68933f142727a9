"""How long a PyTorch step takes on NVIDIA GPUs you don't have, whether it fits, what it costs and why.

The names in `__all__` and `kerbitat.compat` are the public API. Each is imported on first use, so that importing
kerbitat costs nothing and never imports torch.
"""

from importlib import import_module
from typing import Any

from kerbitat import display
from kerbitat.errors import KerbitatError
from kerbitat.version import VERSION

__version__ = VERSION

_HOMES = {
    "load": "readers",
    "Profile": "record",
    "profile": "capture.live",
    "recording": "capture.live",
    "dry_run": "capture.dry",
    "dry_run_model": "capture.models",
    "predict": "prediction",
    "predict_all": "prediction",
    "Prediction": "prediction",
    "compare": "prediction",
    "choose": "prediction",
    "register_cost": "cost",
    "Work": "cost",
    "estimate": "cluster",
    "search": "cluster",
    "Estimate": "cluster",
    "sweep": "cluster",
    "Layer": "cluster",
    "Exchange": "cluster",
    "estimate_serving": "serving",
    "search_serving": "serving",
    "ServingEstimate": "serving",
    "bench": "measure.bench",
    "inspect_kernels": "measure.kernels",
    "Kerbitat": "compat.original",
    "GPU_TYPE": "compat.original",
}
__all__ = ["KerbitatError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kerbitat' has no attribute {name!r}")
    return getattr(import_module(f"kerbitat.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _render_in_notebook(result: object) -> str | None:
    from kerbitat.report.html.notebook import fragment

    return fragment(result)


display.set_renderer(_render_in_notebook)
