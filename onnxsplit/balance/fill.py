"""Filling each part with all that fits, before the next gets any."""

from collections.abc import Sequence

import numpy as np

from .balancer import Limit, Reachable, first_start, last_stop
from .load import THE_BEST, Load


def fullest_cuts(load: Load, limits: Sequence[Limit], penalties: Sequence[int]) -> list[int] | None:
    """Return the cuts `[0, ..., len(load)]`, each as late as can be, or None if none fit.

    >>> load = Load.of([2, 2, 2, 2])
    >>> fullest_cuts(load, [Limit(load, [7, 100])], [0] * 5)
    [0, 3, 4]
    """
    starts, cuts = _starts_that_finish(limits), [0]
    if not starts[0][0]:
        return None
    for part, next_starts in enumerate(starts[1:]):
        stops = np.flatnonzero(next_starts[: last_stop(limits, part, cuts[-1]) + 1]).tolist()
        least = load.between(cuts[-1], stops[-1]) / THE_BEST
        full = (s for s in reversed(stops) if s > cuts[-1] and load.between(cuts[-1], s) >= least)
        cuts.append(min(full, key=penalties.__getitem__))
    return cuts


def _starts_that_finish(limits: Sequence[Limit]) -> list[Reachable]:
    """Return, for each part and for the end, the starts from which the remaining segments fit."""
    size = len(limits[0].load)
    starts = [np.arange(size + 1) == size]
    for part in reversed(range(len(limits[0].caps))):
        stops, found = starts[-1], np.append(starts[-1][1:], False)
        for limit in limits:
            found[:-1] &= limit.allows_alone(part)
        # Any other start does best with the first stop after it.
        for stop in (np.flatnonzero(found[:-1] & ~stops[:-1]) + 1).tolist():
            found[first_start(limits, part, stop) : stop] = True
        starts.append(found)
    return starts[::-1]
