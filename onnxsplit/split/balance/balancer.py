"""The balancer: divide a row of segments into spans, as evenly or as fully as can be.

A *segment* is the tasks between two neighbouring positions where a cut may fall. Spans may share
loads, devices may differ in speed, and a `Limit` may cap a load other than the balanced one.

A bisection finds the least load of the heaviest part. It tests a load by working out, part by part,
where the parts can end. Dynamic programming then finds the cuts with the least penalty among the
plans that are about as light.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .loads import AS_LIGHT, THE_BEST, Floats, Load, Span

_ROUNDING = 1e-12

Reachable = NDArray[np.bool_]


@dataclass(frozen=True)
class Limit:
    """The greatest load that each part may have."""

    load: Load
    caps: Sequence[float]
    forbidden: Sequence[Span] = ()
    """Spans that no part may contain, whatever their load."""

    def allows(self, part: int, start: int, stop: int) -> bool:
        if self.forbidden and stop >= self._forbidden_stops[start]:
            return False
        return self.load.between(start, stop) <= self.caps[part]

    def allows_alone(self, part: int) -> Reachable:
        """Tell, for each segment, whether a part may hold that segment alone."""
        allowed = self.load.alone <= self.caps[part]
        allowed[[start for start, stop in self.forbidden if stop == start + 1]] = False
        return allowed

    @cached_property
    def _forbidden_stops(self) -> Floats:
        """For each start, the first stop at which a part would contain a forbidden span."""
        stops = np.full(len(self.load) + 1, np.inf)
        for start, stop in self.forbidden:
            stops[: start + 1] = np.minimum(stops[: start + 1], stop)
        return stops


def best_cuts(
    load: Load, speeds: Sequence[float], limits: Sequence[Limit], penalties: Sequence[int]
) -> list[int] | None:
    """Return the cuts `[0, ..., len(load)]`, counted in segments, or None if none fit.

    A part weighs its load over its speed. Among plans within `AS_LIGHT` of the lightest, the one
    whose cuts have the least `penalties` wins.

    >>> best_cuts(Load.of([4, 1, 1, 2]), [1, 1], [], [0] * 5)
    [0, 1, 4]
    """
    best = least_max_load(load, speeds, limits)
    if best is None:
        return None
    if (levelled := _levelled(load, speeds)) is not None:
        # One segment decides the heaviest part, so the rest would be free to be lopsided.
        limits = [*limits, _at_most(load, speeds, best * AS_LIGHT)]
        load, best = levelled, least_max_load(levelled, speeds, limits) or 0.0
    tight, loose = (
        _least_penalty(load, speeds, [*limits, _at_most(load, speeds, max_load)], penalties)
        for max_load in (best, best * AS_LIGHT)
    )
    return min(tight, loose, key=lambda cuts: sum(penalties[cut] for cut in cuts))


def least_max_load(load: Load, speeds: Sequence[float], limits: Sequence[Limit]) -> float | None:
    """Return the least load over speed that the heaviest part can have, or None if no plan fits."""

    def within(max_load: float) -> float | None:
        cuts = any_plan([*limits, _at_most(load, speeds, max_load)])
        return None if cuts is None else max_load_of(load, speeds, cuts)

    low, best, margin = 0.0, within(np.inf), 2 * _noise(load) / min(speeds)
    # Each round first asks whether anything beats the best, so the result is exact.
    while best and (better := within(best - margin)) is not None:
        best = within(middle := (low + better) / 2)
        if best is None:
            low, best = middle, better
    return best


def max_load_of(load: Load, speeds: Sequence[float], cuts: Sequence[int]) -> float:
    """Return the greatest load over speed among the parts that the cuts give."""
    spans = zip(pairwise(cuts), speeds, strict=True)
    return max(load.between(*span) / speed for span, speed in spans)


def any_plan(limits: Sequence[Limit]) -> list[int] | None:
    """Return cuts that respect the limits, or None if there are none."""
    reachable = list(_reach(limits))
    cuts = [len(limits[0].load)]
    if not reachable[-1][cuts[0]]:
        return None
    for starts in reversed(reachable[:-1]):
        cuts.append(cuts[-1] - 1 - int(starts[: cuts[-1]][::-1].argmax()))
    return cuts[::-1]


def fewest_parts(limits: Sequence[Limit]) -> int | None:
    """Return the least number of parts that holds every segment, or None if no number does.

    The parts take the caps in order, so there are never more parts than caps.
    """
    if not limits:
        return 1
    for parts, reachable in enumerate(_reach(limits)):
        if reachable[-1]:
            return parts
        if not reachable.any():
            break
    return None


def _reach(limits: Sequence[Limit]) -> Iterator[Reachable]:
    """Yield, for zero parts, one part and so on, the positions at which that many parts can end.

    Taking the longest span each time would be wrong: it may leave a small device a large segment.
    """
    size = len(limits[0].load)
    reachable = np.zeros(size + 1, bool)
    reachable[0] = True
    yield reachable
    for part in range(len(limits[0].caps)):
        starts, reachable = reachable, np.zeros(size + 1, bool)
        reachable[1:] = starts[:-1]
        for limit in limits:
            reachable[1:] &= limit.allows_alone(part)
        # Any other end is best reached from the last start before it.
        for start in np.flatnonzero(reachable[1:] & ~starts[1:]).tolist():
            reachable[start + 1 : last_stop(limits, part, start) + 1] = True
        yield reachable


def _fits(limits: Sequence[Limit], part: int, start: int, stop: int) -> bool:
    return all(limit.allows(part, start, stop) for limit in limits)


def last_stop(limits: Sequence[Limit], part: int, start: int) -> int:
    """Return where the longest span that a part may hold from `start` on stops."""
    stops = range(start + 1, len(limits[0].load) + 1)
    return start + bisect_left(stops, True, key=lambda stop: not _fits(limits, part, start, stop))


def first_start(limits: Sequence[Limit], part: int, stop: int) -> int:
    """Return where the longest span that a part may hold up to `stop` starts."""
    return bisect_left(range(stop), True, key=lambda start: _fits(limits, part, start, stop))


def _noise(load: Load) -> float:
    """Return the allowance for rounding errors in the load of a span."""
    return _ROUNDING * load.ceiling


def _at_most(load: Load, speeds: Sequence[float], max_load: float) -> Limit:
    return Limit(load, [max_load * speed + _noise(load) for speed in speeds])


def _levelled(load: Load, speeds: Sequence[float]) -> Load | None:
    """Return a load in which each segment that outweighs an even part counts as one even part.

    Return None if there is nothing to level, the speeds differ, or there are under three parts.
    """
    descending = np.sort(load.alone)[::-1][: len(speeds)]
    left = load.alone.sum() - np.cumsum(descending) + descending
    even = left / (len(speeds) - np.arange(len(descending)))
    ordinary = descending <= even * AS_LIGHT
    if len(set(speeds)) > 1 or len(speeds) < 3 or ordinary[0] or not ordinary.any():
        return None
    return Load.of(np.minimum(load.alone, even[ordinary.argmax()]))


def _least_penalty(
    load: Load, speeds: Sequence[float], limits: Sequence[Limit], penalties: Sequence[int]
) -> list[int]:
    """Return the cuts with the least total penalty, by dynamic programming.

    Of equal plans, the most even one wins. Some plan must respect the limits.
    """
    windows = _windows(limits)
    ideals = (load.totals[-1] * np.cumsum(speeds) / sum(speeds)).tolist()
    prices = {0: (0, 0.0)}
    choices: list[dict[int, int]] = []
    for part, stops in enumerate(windows[1:]):
        starts, before, prices = deque(prices), prices, {}
        rising: deque[int] = deque()  # the starts worth keeping, cheapest first
        choices.append({})
        for stop in stops:
            while starts and starts[0] < stop:
                while rising and before[rising[-1]] >= before[starts[0]]:
                    rising.pop()
                rising.append(starts.popleft())
            while rising and not _fits(limits, part, rising[0], stop):
                rising.popleft()
            if rising:
                penalty, uneven = before[rising[0]]
                prices[stop] = (
                    penalty + penalties[stop],
                    uneven + abs(load.totals[stop] - ideals[part]),
                )
                choices[-1][stop] = rising[0]
    cuts = [len(load)]
    for chosen in reversed(choices):
        cuts.append(chosen[cuts[-1]])
    return cuts[::-1]


def _windows(limits: Sequence[Limit]) -> list[list[int]]:
    """Return, for each cut and both ends, a superset of the positions that fitting plans use."""
    reachable = list(_reach(limits))
    windows = [[len(limits[0].load)]]
    for part in reversed(range(len(reachable) - 1)):
        first = first_start(limits, part, windows[-1][0])
        windows.append((first + np.flatnonzero(reachable[part][first : windows[-1][-1]])).tolist())
    return windows[::-1]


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
