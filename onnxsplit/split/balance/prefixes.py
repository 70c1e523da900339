"""Balancing over a graph's prefixes, which finds cuts without fixing an order of the tasks first.

A *unit* is some tasks that move together. A *prefix* is a set of units that can run first, since it
holds all that its units read. Tarnawski et al. (NeurIPS 2020) call them ideals. A unit is *ready*
if it is outside a prefix that holds all that it reads. A set of units is the bits of an integer.

A stage holds the units that are in one prefix, its *stop*, but not in a smaller one, its *start*.
A *table* has a row for each start and a column for each stop. Given the prefixes to try for each
cut, dynamic programming over those tables finds the best chain of stages.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .loads import Floats, Positions

Members = NDArray[np.bool_]
"""A row for each prefix, and a column for each unit."""

_ROWS_AT_ONCE = 256


class _Prefix(NamedTuple):
    """A prefix, with the units by which it can grow and shrink."""

    units: int
    weight: float
    ready: int
    last: int
    """The units that no other unit of the prefix reads."""


@dataclass(frozen=True)
class Precedence:
    """The units that each unit reads. Units are numbered in a topological order.

    Every other unit depends on the first.
    """

    needs: Sequence[int]

    @cached_property
    def readers(self) -> list[int]:
        readers = [0] * len(self.needs)
        for unit, needed in enumerate(self.needs):
            for each in _units_in(needed):
                readers[each] |= 1 << unit
        return readers

    def prefixes_near(
        self,
        start: int,
        weights: Sequence[float],
        lightest: float,
        heaviest: float,
        most: int,
        enough: int,
    ) -> tuple[list[int], bool]:
        """Return the prefixes within a range of weights, and whether the list is complete.

        Those nearest to `start` come first. The search adds or removes a unit at a time. Any prefix
        in the range leads to any other by way of prefixes that lie less than one unit outside it.
        So the search stays between two articulation points if the range does.

        It gives up after `most` prefixes. It gives up after only `enough` once so many units are
        ready that their subsets outnumber `most`.
        """
        found = [self._described(start, weights)]
        seen = {start}
        for prefix in found:
            if 2 ** prefix.ready.bit_count() > most:
                most = enough
            for other in self._neighbours(prefix, weights, lightest, heaviest, seen):
                if len(found) >= most:
                    return _within(found, lightest, heaviest), False
                seen.add(other.units)
                found.append(other)
        return _within(found, lightest, heaviest), True

    def filled(self, weights: Sequence[float], rooms: Sequence[float]) -> list[int]:
        """Fill one stage after another, and return the prefix at which each ends.

        A stage keeps taking the heaviest ready unit that fits in what is left of its room.
        """
        ready, prefix, prefixes = [(weights[0], 0)], 0, []
        for room in rooms:
            while fitting := bisect_right(ready, (room, len(weights))):
                weight, unit = ready.pop(fitting - 1)
                room, prefix = room - weight, prefix | 1 << unit
                for reader in _units_in(self._ready_among(self.readers[unit], prefix)):
                    insort(ready, (weights[reader], reader))
            prefixes.append(prefix)
        return prefixes

    def members(self, prefixes: Sequence[int]) -> Members:
        """Unpack prefixes into a table that tells which units each one holds."""
        width = len(self.needs) // 8 + 1
        packed = b"".join(prefix.to_bytes(width, "little") for prefix in prefixes)
        rows = np.frombuffer(packed, np.uint8).reshape(len(prefixes), width)
        return np.unpackbits(rows, axis=1, count=len(self.needs), bitorder="little").view(bool)

    def _described(self, units: int, weights: Sequence[float]) -> _Prefix:
        inside, everything = list(_units_in(units)), (1 << len(self.needs)) - 1
        ready = self._ready_among(everything & ~units, units)
        return _Prefix(
            units, sum(weights[u] for u in inside), ready, self._last_among(units, units)
        )

    def _neighbours(
        self, prefix: _Prefix, weights: Sequence[float], low: float, high: float, seen: set[int]
    ) -> Iterator[_Prefix]:
        """Yield the prefixes not yet `seen` that have one unit more or one fewer.

        A prefix above the weight `high` does not grow, and one below `low` does not shrink.
        """
        units, weight, ready, last = prefix
        for unit in _units_in(ready if weight <= high else 0):
            if (more := units | 1 << unit) not in seen:
                now_ready = ready & ~more | self._ready_among(self.readers[unit], more)
                now_last = last & ~self.needs[unit] | 1 << unit
                yield _Prefix(more, weight + weights[unit], now_ready, now_last)
        for unit in _units_in(last if weight >= low else 0):
            if (fewer := units & ~(1 << unit)) not in seen:
                now_ready = ready & ~self.readers[unit] | 1 << unit
                now_last = last & fewer | self._last_among(self.needs[unit], fewer)
                yield _Prefix(fewer, weight - weights[unit], now_ready, now_last)

    def _ready_among(self, units: int, prefix: int) -> int:
        return sum(1 << unit for unit in _units_in(units) if not self.needs[unit] & ~prefix)

    def _last_among(self, units: int, prefix: int) -> int:
        return sum(1 << unit for unit in _units_in(units) if not self.readers[unit] & prefix)


def contains(smaller: Members, larger: Members) -> Members:
    """Tell, for each prefix of `smaller`, which prefixes of `larger` contain it."""
    doubtful = smaller.any(0) & ~larger.all(0)
    inside, outside = smaller[:, doubtful], ~larger[:, doubtful]
    return np.asarray(inside.astype(np.float32) @ outside.T.astype(np.float32) == 0)


def _within(prefixes: Sequence[_Prefix], lightest: float, heaviest: float) -> list[int]:
    return [prefix.units for prefix in prefixes if lightest <= prefix.weight <= heaviest]


def _units_in(units: int) -> Iterator[int]:
    while units:
        unit = units.bit_length() - 1
        units ^= 1 << unit
        yield unit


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
