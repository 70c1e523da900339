"""Balancing where a stage also pays for what it receives and sends.

A longer span may then be the lighter one, and a tensor that skips a stage costs that stage nothing.
So the load of every span is put in a table, and dynamic programming finds the best chain of spans.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from .balancer import Limit, any_plan, last_stop
from .loads import Floats, Load, Positions

MOST_POSITIONS = 800
"""The number of segments up to which every position is tried, so that the result is exact."""

_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Transfers:
    """Tensors that spans receive, or that they send.

    A span transfers a tensor if its start lies in one range of positions and its stop in another.
    """

    sizes: Floats
    ranges: Positions
    """The half-open ranges, in four rows: the two ends of the starts, then those of the stops."""

    @classmethod
    def of(cls, rows: ArrayLike) -> "Transfers":
        """Build transfers from rows that each have a size, and then the four ends of its ranges."""
        table = np.array(rows, np.float64).reshape(-1, 5)
        return cls(table[:, 0], table[:, 1:].T.astype(np.int64))

    def merged(self, positions: Positions) -> "Transfers":
        """Return the same transfers, with ranges counted in the segments between `positions`."""
        return Transfers(self.sizes, positions.searchsorted(self.ranges))

    def table(self, positions: Positions) -> Floats:
        """Return the bytes of each span, by the indices of its start and stop in `positions`."""
        top, bottom, left, right = self.merged(positions).ranges
        corners = np.zeros((len(positions) + 1, len(positions) + 1))
        np.add.at(corners, (top, left), self.sizes)
        np.add.at(corners, (bottom, right), self.sizes)
        np.subtract.at(corners, (top, right), self.sizes)
        np.subtract.at(corners, (bottom, left), self.sizes)
        return np.asarray(np.maximum(corners.cumsum(0).cumsum(1)[:-1, :-1], 0))


@dataclass(frozen=True)
class Links:
    """What spans receive and send, and the load that one byte puts on each link."""

    received: Transfers
    sent: Transfers
    prices: Sequence[float]

    def merged(self, positions: Positions) -> "Links":
        return Links(self.received.merged(positions), self.sent.merged(positions), self.prices)

    def tables(self, positions: Positions) -> Iterator[Floats]:
        """Yield, for each part in turn, what each span would pay as that part."""
        received, sent = self.received.table(positions), self.sent.table(positions)
        for before, after in pairwise([0, *self.prices, 0]):
            yield received * before + sent * after

    def paid(self, cuts: Sequence[int]) -> list[float]:
        """Return what each part pays for its links, with these cuts."""
        return [float(table[k, k + 1]) for k, table in enumerate(self.tables(np.array(cuts)))]


def best_cuts_with_links(
    load: Load,
    speeds: Sequence[float],
    limits: Sequence[Limit],
    penalties: Sequence[int],
    links: Links,
) -> list[int] | None:
    """Return the cuts `[0, ..., len(load)]` with the fastest slowest stage, or None if none fit.

    A long row of segments is solved on a sample of its positions, and then again on all the
    positions near the first answer.
    """
    fitting = any_plan([*limits, Limit(load, [np.inf] * len(speeds))])
    if fitting is None:
        return None
    if len(load) <= MOST_POSITIONS:
        return _best_among(np.arange(len(load) + 1), load, speeds, limits, links)
    sample = np.union1d(fitting, _narrowest_of_each_stretch(load, penalties))
    rough = _best_among(sample, load, speeds, limits, links)
    reach = MOST_POSITIONS // (2 * len(speeds))
    near = np.add.outer(rough, np.arange(-reach, reach + 1)).clip(0, len(load))
    return _best_among(np.unique(near), load, speeds, limits, links)


def _narrowest_of_each_stretch(load: Load, penalties: Sequence[int]) -> list[int]:
    """Sample the positions, taking the one with the least penalty from each stretch of the row.

    Each stretch is short both in load and in segments.
    """
    progress = np.array(load.totals) / (load.totals[-1] or 1) + np.linspace(0, 1, len(load) + 1)
    edges = np.unique(progress.searchsorted(np.linspace(0, 2, MOST_POSITIONS))).tolist()
    return [min(range(*stretch), key=penalties.__getitem__) for stretch in pairwise(edges)]


def _best_among(
    places: Positions, load: Load, speeds: Sequence[float], limits: Sequence[Limit], links: Links
) -> list[int]:
    """Return the cuts among `places` with the fastest slowest stage.

    Of equal plans, the one with the least sum of squared stage loads wins.
    """
    totals = np.array(load.totals)[places]
    work = totals[None, :] - totals[:, None]
    last_stops: dict[tuple[float, ...], Positions] = {}

    def stage_tables() -> Iterator[Floats]:
        for part, (speed, paid) in enumerate(zip(speeds, links.tables(places), strict=True)):
            if (caps := tuple(limit.caps[part] for limit in limits)) not in last_stops:
                stops = [last_stop(limits, part, at) if limits else len(load) for at in places]
                last_stops[caps] = np.array(stops)
            fits = (places[:, None] < places) & (places <= last_stops[caps][:, None])
            yield np.where(fits, work / speed + paid, np.inf)

    slowest = squares = np.where(places == 0, 0, np.inf)
    for table in stage_tables():
        slowest = np.maximum(slowest[:, None], table).min(0)
    starts = []
    for table in stage_tables():
        sums = squares[:, None] + np.where(table <= slowest[-1] * _ROUNDING, table**2, np.inf)
        starts.append(sums.argmin(0))
        squares = sums.min(0)
    cuts = [len(places) - 1]
    for best_start in reversed(starts):
        cuts.append(best_start[cuts[-1]])
    return list(places[cuts[::-1]].tolist())
