"""Balancing over prefixes, which finds cuts without fixing an order of the tasks first.

A stage holds the units that are in one prefix, its *stop*, but not in a smaller one, its *start*.
A *table* has a row for each start and a column for each stop. Given the prefixes to try for each
cut, dynamic programming over those tables finds the best chain of stages.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from .load import Floats, Positions
from .prefixes import Members, contains

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Shared:
    """Amounts that a stage pays once if it holds any of their units: tied weights, or tensors."""

    amounts: Floats
    units: Sequence[Sequence[int]]

    @cached_property
    def _lengths(self) -> Positions:
        return np.array([len(each) for each in self.units], np.int64)

    @cached_property
    def _flat(self) -> Positions:
        return np.array(list(chain(*self.units)), np.int64)

    def counts(self, prefixes: Members) -> Positions:
        """Return how many of each amount's units each prefix holds."""
        if not self.units:
            return np.zeros((len(prefixes), 0), np.int64)
        firsts = np.cumsum(self._lengths) - self._lengths
        return np.add.reduceat(prefixes[:, self._flat], firsts, axis=1, dtype=np.int64)

    def awaited(self, prefixes: Members) -> Members:
        """Tell, for each prefix and amount, whether one of its units is still to run."""
        return np.asarray(self.counts(prefixes) < self._lengths)

    def table(self, starts: Members, stops: Members, charged: Members | bool = True) -> Floats:
        """Return the table of what each stage pays.

        A stage holds one of an amount's units if its stop holds more of them than its start.
        `charged` tells, for each start and amount, whether the amount counts at all.
        """
        amount = np.repeat(np.arange(len(self.units)), self._lengths)
        count = np.arange(len(amount)) - (np.cumsum(self._lengths) - self._lengths)[amount]
        before = np.where(charged, self.counts(starts), -1)[:, amount] == count
        return _sums(before, self.counts(stops)[:, amount] > count, self.amounts[amount])


@dataclass(frozen=True)
class UnitLoad:
    """The load of any set of units: their own amounts, and the amounts that they share."""

    own: Floats
    shared: Shared

    @cached_property
    def least(self) -> Floats:
        """Each unit's own amount, plus an equal share of each amount that it shares.

        The sum of these over a set of units never exceeds the load of that set.
        """
        least = self.own.copy()
        for amount, units in zip(self.shared.amounts, self.shared.units, strict=True):
            least[list(units)] += amount / len(units)
        return least

    def table(self, starts: Members, stops: Members) -> Floats:
        own = (stops @ self.own)[None, :] - (starts @ self.own)[:, None]
        return own + self.shared.table(starts, stops) if self.shared.units else own


@dataclass(frozen=True)
class Tensors:
    """The tensors that pass between units."""

    producers: Positions
    readers: Shared

    def crossing(self, prefixes: Members) -> Members:
        """Tell, for each prefix and tensor, whether the tensor crosses the cut after the prefix."""
        return prefixes[:, self.producers] & self.readers.awaited(prefixes)

    def bytes_across(self, prefixes: Members) -> Floats:
        return self.crossing(prefixes) @ self.readers.amounts

    def moved(self, starts: Members, stops: Members, relay: bool) -> tuple[Floats, Floats]:
        """Return the bytes that each stage receives, and those that it sends."""
        if relay:
            return self.bytes_across(starts)[:, None], self.bytes_across(stops)[None, :]
        made_before = starts[:, self.producers]
        sent = _sums(~made_before, self.crossing(stops), self.readers.amounts)
        return self.readers.table(starts, stops, made_before), sent


@dataclass(frozen=True)
class Stages:
    """The stages to balance: their load, their speeds, their links and their caps."""

    load: UnitLoad
    speeds: Sequence[float]
    caps: Sequence[tuple[UnitLoad, Sequence[float]]]
    tensors: Callable[[], Tensors]
    """A function that lists the tensors. Only links and the choice among equal plans need them."""
    prices: Sequence[float]
    """The load that a byte puts on each link, if links count."""
    relay: bool

    def table(self, part: int, starts: Members, stops: Members) -> Floats:
        """Return the table of one part's load, over its speed and with its links.

        An entry is infinite where the start does not lie within the stop, or a cap is exceeded.
        """
        table = self.load.table(starts, stops) / self.speeds[part]
        if self.prices:
            received, sent = self.tensors().moved(starts, stops, self.relay)
            before, after = [0, *self.prices, 0][part : part + 2]
            table += received * before + sent * after
        for load, caps in self.caps:
            table[load.table(starts, stops) > caps[part]] = np.inf
        return np.where(contains(starts, stops), table, np.inf)

    def least_heaviest(self, places: Sequence[Members], below: float) -> float:
        """Return the least load that the heaviest stage can have, or infinity if none is `below`.

        `places` has the prefixes to try for each cut, and for both ends.
        """

        def heaviest(before: Floats, table: Floats, stops: Members) -> Floats:
            return np.where(table < below, np.maximum(before, table), np.inf)

        return self._best_row(places, heaviest)[0] if places else np.inf

    def narrowest_within(self, places: Sequence[Members], heaviest: float) -> list[int]:
        """Return the plan with the fewest bytes across its cuts, and no stage above `heaviest`.

        The plan is the index of the chosen prefix in each of the `places`.
        """

        def crossing(before: Floats, table: Floats, stops: Members) -> Floats:
            return np.where(table <= heaviest, before + self.tensors().bytes_across(stops), np.inf)

        return self._best_row(places, crossing)[1]

    def _best_row(
        self, places: Sequence[Members], extend: Callable[[Floats, Floats, Members], Floats]
    ) -> tuple[float, list[int]]:
        """Return the least score of any plan, and the index of its prefix in each of the `places`.

        This is dynamic programming. `extend` gives the scores of some plans after one more stage.
        """
        scores, best_starts = np.zeros(1), []
        for part, stops in enumerate(places[1:]):
            reached = np.flatnonzero(scores < np.inf)
            before, scores = scores, np.full(len(stops), np.inf)
            best_starts.append(np.zeros(len(stops), np.int64))
            for first in range(0, len(reached), _ROWS_AT_ONCE):
                rows = reached[first : first + _ROWS_AT_ONCE]
                table = extend(
                    before[rows, None], self.table(part, places[part][rows], stops), stops
                )
                best = table.min(0)
                best_starts[-1] = np.where(best < scores, rows[table.argmin(0)], best_starts[-1])
                scores = np.minimum(scores, best)
        if scores[0] == np.inf:
            return np.inf, []
        chosen = [0]
        for starts in reversed(best_starts):
            chosen.append(int(starts[chosen[-1]]))
        return float(scores[0]), chosen[::-1]


def _sums(left: Members, right: Members, amounts: Floats) -> NDArray[np.float64]:
    """Return, for each row of `left` and each of `right`, the sum of the amounts that both have."""
    used = left.any(0) & right.any(0)
    return np.asarray((left[:, used] * amounts[used]) @ right[:, used].T, np.float64)
