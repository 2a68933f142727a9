"""Whole-number arithmetic for cutting things into equal parts."""

from functools import lru_cache


@lru_cache(maxsize=1024)
def divisors(number: int) -> tuple[int, ...]:
    """In rising order."""
    small = [divisor for divisor in range(1, int(number**0.5) + 1) if number % divisor == 0]
    large = [number // divisor for divisor in small]
    return tuple(sorted({*small, *large}))


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
