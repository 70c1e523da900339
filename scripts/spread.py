"""How the benchmarks give a figure."""

import statistics
from collections.abc import Iterable


def with_spread(ratios: Iterable[float]) -> str:
    """Spell the median of some repeats, then the least and the greatest."""
    ordered = sorted(ratios)
    return f"{statistics.median(ordered):.2f} ({ordered[0]:.2f}-{ordered[-1]:.2f})"
