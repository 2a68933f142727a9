"""The credit for prices."""

from kerbitat.gpus.prices import CREDIT, price_table


def credit(price_sources: list[str | None]) -> str:
    """The licence of the prices that ship asks for this wherever they are shown."""
    shipped = tuple(price.source for price in price_table().values())
    return f" Indicative {CREDIT}." if any((source or "").startswith(shipped) for source in price_sources) else ""
