"""Balancing over prefixes: a stage runs from one prefix to a larger one, whatever the order."""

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
    """Amounts that a stage pays once if it holds any of some units: tied weights, or tensors."""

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
        """A stage holds one of the units if its stop holds more of them than its start."""
        amount = np.repeat(np.arange(len(self.units)), self._lengths)
        count = np.arange(len(amount)) - (np.cumsum(self._lengths) - self._lengths)[amount]
        before = np.where(charged, self.counts(starts), -1)[:, amount] == count
        return _sums(before, self.counts(stops)[:, amount] > count, self.amounts[amount])


@dataclass(frozen=True)
class UnitLoad:
    """What a set of units weighs."""

    own: Floats
    shared: Shared

    @cached_property
    def least(self) -> Floats:
        """Weights that add up, and never to more than this load: each unit's fair share."""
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
    """What each stage would weigh, with its speed, its links and its caps."""

    load: UnitLoad
    speeds: Sequence[float]
    caps: Sequence[tuple[UnitLoad, Sequence[float]]]
    tensors: Callable[[], Tensors]
    """Only links and the choice among equal plans need them."""
    prices: Sequence[float]
    """The load that a byte puts on each link, if links count."""
    relay: bool

    def table(self, part: int, starts: Members, stops: Members) -> Floats:
        """It is infinite where a start does not lie within a stop, or a stage passes a cap."""
        table = self.load.table(starts, stops) / self.speeds[part]
        if self.prices:
            received, sent = self.tensors().moved(starts, stops, self.relay)
            before, after = [0, *self.prices, 0][part : part + 2]
            table += received * before + sent * after
        for load, caps in self.caps:
            table[load.table(starts, stops) > caps[part]] = np.inf
        return np.where(contains(starts, stops), table, np.inf)

    def least_heaviest(self, places: Sequence[Members], below: float) -> float:
        """`places` has the prefixes for each cut, and both ends. Infinite if none is `below`."""

        def heaviest(before: Floats, table: Floats, stops: Members) -> Floats:
            return np.where(table < below, np.maximum(before, table), np.inf)

        return self._best_row(places, heaviest)[0] if places else np.inf

    def narrowest_within(self, places: Sequence[Members], heaviest: float) -> list[int]:
        """Return the index of each place, in the plan with the fewest bytes across its cuts."""

        def crossing(before: Floats, table: Floats, stops: Members) -> Floats:
            return np.where(table <= heaviest, before + self.tensors().bytes_across(stops), np.inf)

        return self._best_row(places, crossing)[1]

    def _best_row(
        self, places: Sequence[Members], extend: Callable[[Floats, Floats, Members], Floats]
    ) -> tuple[float, list[int]]:
        """Dynamic programming. `extend` gives the score of some plans after one more stage."""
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
    """Return, for each row of `left` and each of `right`, the amounts that both have."""
    used = left.any(0) & right.any(0)
    return np.asarray((left[:, used] * amounts[used]) @ right[:, used].T, np.float64)
