"""Listing the prefixes of a graph, each of which is a place for a cut.

A *unit* is some tasks that move together. A *prefix* is a set of units that can run first, since it
holds all that its units read. Tarnawski et al. (NeurIPS 2020) call them ideals. A unit is *ready*
if it is outside a prefix that holds all that it reads. A set of units is the bits of an integer.
"""

from bisect import bisect_right, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Members = NDArray[np.bool_]
"""A row for each prefix, and a column for each unit."""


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
