"""The GPUs that come with kerbitat."""

from functools import cache

import msgspec

from kerbitat.gpus.reading import shipped_entries
from kerbitat.gpus.spec import Gpu


@cache
def shipped() -> tuple[Gpu, ...]:
    """In the order of their ids."""
    return msgspec.convert(shipped_entries("catalogue.toml", "gpu"), tuple[Gpu, ...])
