"""Small pieces of arithmetic that several layers need."""

import numpy as np


def round_to_two_digits(value: float) -> float:
    """Two significant digits, so that a computed default reads well in config.toml."""
    return float(f"{value:.2g}")


def evenly_spaced(total: int, limit: int) -> list[int]:
    """Up to `limit` distinct indices, spread over `range(total)` from its first to its last."""
    return np.linspace(0, total - 1, min(limit, total)).round().astype(int).tolist()


def ratio(part: float, whole: float) -> float | None:
    """None where the whole is 0, as for a metric that the data does not define."""
    return float(part / whole) if whole else None


def format_score(value: float, decimals: int) -> str:
    """A regressor's errors may be tiny, and then keep their first digits."""
    return f"{value:.{decimals - 1}g}" if 0 < abs(value) < 0.01 else f"{value:.{decimals}f}"
