"""The largest batch that fits. Memory is nearly linear in the batch, so a secant finds it in a few tries."""

from collections.abc import Callable
from typing import NamedTuple

_LARGEST_BATCH = 2**24
_SECANTS = 8  # then halving, which always ends
_LEAP = 8  # while no batch is known that is too large


class _Try(NamedTuple):
    batch: int
    spare_bytes: int


def largest_batch(spare_bytes_at: Callable[[int], int | None], first_guess: int) -> int | None:
    """0 if none fits. None if the memory is not known, or if nothing that was recorded grows with the batch."""
    fitting, too_large = 0, _LARGEST_BATCH
    batch = first_guess
    tries: list[_Try] = []
    while too_large - fitting > 1:
        spare_bytes = spare_bytes_at(batch)
        if spare_bytes is None:
            return None
        if spare_bytes >= 0:
            fitting = batch
        else:
            too_large = batch
        tries.append(_Try(batch, spare_bytes))
        guess = _next_guess(tries, fitting, too_large)
        batch = min(max(guess, fitting + 1), too_large - 1)
    return fitting if too_large < _LARGEST_BATCH else None


def _next_guess(tries: list[_Try], fitting: int, too_large: int) -> int:
    if 2 <= len(tries) <= _SECANTS:
        earlier, latest = tries[-2:]
        more_samples = latest.batch - earlier.batch
        more_bytes = earlier.spare_bytes - latest.spare_bytes
        if more_samples * more_bytes > 0:
            return latest.batch + latest.spare_bytes * more_samples // more_bytes
    return _LEAP * fitting if too_large == _LARGEST_BATCH else (fitting + too_large) // 2
