"""Errors as the figures and tables that the docs show."""

import numpy as np

from kerbitat.cluster.uncertainty import NINE_IN_TEN

COVERAGE = 0.9  # the share of the errors that a range should hold


def percent(log_errors: np.ndarray) -> np.ndarray:
    """|estimated - measured| / measured, from ln(estimated / measured)."""
    return 100 * np.abs(np.expm1(log_errors))


def sigma_of(log_errors: np.ndarray, weights: np.ndarray) -> float:
    """The spread of a normal law whose 90% range holds 90% of these errors."""
    half_width = np.quantile(np.abs(log_errors), COVERAGE, weights=weights, method="inverted_cdf")
    return float(f"{half_width / NINE_IN_TEN:.3g}")


def markdown(header: list[str], rows: list[list[object]]) -> str:
    """A float is shown as a percentage."""
    lines = [header, ["---"] * len(header)]
    for row in rows:
        lines.append([f"{cell:.1f}%" if isinstance(cell, float) else str(cell) for cell in row])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
