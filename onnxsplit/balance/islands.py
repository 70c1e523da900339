"""Sorting a graph into levels that alternate between the CPU and an accelerator.

No node has a lower level than what it reads. An island is one of the accelerator's levels.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

CPU, ACCELERATOR = 0, 1
Side = int | None
"""Where a node must run, or None if either will do."""

GIVEN_BACK = 0.01
"""The share of the cost that islands may hold together, and still go to the CPU unasked."""
_GIVEN_BACK_AT_AN_END = 0.0025
"""The same for the first or the last level, whose going saves one part and not two."""
_LIGHT = 0.001
"""The share of the cost in the lightest nodes, which may run on either side."""


class Levels(NamedTuple):
    """Each node's level, which is the CPU's if it is even, and the side that it is to stay on."""

    of_node: list[int]
    sides: list[Side]


@dataclass(frozen=True)
class Islands:
    """A graph whose nodes are numbered in an order in which they can run."""

    needs: Sequence[Sequence[int]]
    costs: Sequence[float]
    unsupported: Sequence[bool]

    def levels(self, most: int | None) -> Levels:
        """Return the most cost on the accelerator in the fewest levels, and in `most` at most.

        Each node is as early as it can be. The ends of the graph are tried on both sides, since an
        island there saves only one level.
        """
        ends = product([CPU, ACCELERATOR], repeat=2)
        tried = (self._between(first, last, most) for first, last in ends)
        fitting = [found for found in tried if len(set(found.of_node)) <= (most or len(self.costs))]
        on_the_cpu = Levels([CPU] * len(self.costs), [CPU] * len(self.costs))
        return min(fitting, key=self._rank, default=on_the_cpu)

    def _rank(self, levels: Levels) -> tuple[float, int, float]:
        pairs = zip(self.costs, levels.of_node, self._sides, strict=True)
        lost = sum(cost for cost, at, side in pairs if side == ACCELERATOR and at % 2 == CPU)
        return lost if lost >= self._allowance else 0, len(set(levels.of_node)), lost

    def _between(self, first: int, last: int, most: int | None) -> Levels:
        """Give back the lightest islands, as far as the allowance goes or `most` asks."""
        sides, lost = list(self._sides), 0.0
        while True:
            earliest = self._earliest(sides, first)
            latest = self._latest(sides, top := _on_side(max(earliest), last))
            levels = self._settled(sides, first, latest)
            used = set(levels.of_node)
            surplus = 0 if most is None else len(used) - most
            islands = self._held_by_each_island(sides, earliest, latest)
            weights = {level: sum(self.costs[n] for n in nodes) for level, nodes in islands.items()}
            ends = (min(used), max(used)) if surplus <= 0 else ()
            heavy_ends = {end for end in ends if weights.get(end, 0) > self._end_allowance}
            may_go = sorted(islands.keys() - {first, top} - heavy_ends, key=weights.__getitem__)
            if not (going := list(self._to_give_back(may_go, weights, lost, surplus))):
                return levels
            # An island that goes may leave its neighbours other nodes, so only some go at once.
            for level in going[: len(going) // 4 + 1]:
                lost += weights[level]
                for node in islands[level]:
                    sides[node] = None

    def _to_give_back(
        self, lightest_first: Sequence[int], weights: dict[int, float], lost: float, surplus: int
    ) -> Iterator[int]:
        for level in lightest_first:
            lost += weights[level]
            if lost >= self._allowance and surplus <= 0:
                return
            surplus -= 2
            yield level

    def _held_by_each_island(
        self, sides: Sequence[Side], earliest: Sequence[int], latest: Sequence[int]
    ) -> dict[int, list[int]]:
        """Return the nodes that have no other island to go to."""
        islands = defaultdict(list)
        for node, side in enumerate(sides):
            if side == ACCELERATOR and earliest[node] == latest[node]:
                islands[earliest[node]].append(node)
        return islands

    def _settled(self, sides: Sequence[Side], first: int, latest: Sequence[int]) -> Levels:
        """A node that was given back returns to the accelerator, if another island has room."""
        levels, settled = list[int](), list(sides)
        for node, needed in enumerate(self.needs):
            level = max((levels[each] for each in needed), default=first)
            if self._sides[node] == ACCELERATOR and _on_side(level, ACCELERATOR) <= latest[node]:
                settled[node] = ACCELERATOR
            levels.append(_on_side(level, settled[node]))
        # A level that nothing must be in, as the first may be, is no part.
        needed_levels = [at for at, side in zip(levels, settled, strict=True) if side is not None]
        lowest = min(needed_levels, default=ACCELERATOR)
        return Levels([max(level, lowest) for level in levels], settled)

    def _earliest(self, sides: Sequence[Side], first: int) -> list[int]:
        levels: list[int] = []
        for needed, side in zip(self.needs, sides, strict=True):
            levels.append(_on_side(max((levels[each] for each in needed), default=first), side))
        return levels

    def _latest(self, sides: Sequence[Side], top: int) -> list[int]:
        levels = [top] * len(sides)
        for node in reversed(range(len(sides))):
            if sides[node] not in (None, levels[node] % 2):
                levels[node] -= 1
            for each in self.needs[node]:
                levels[each] = min(levels[each], levels[node])
        return levels

    @cached_property
    def _allowance(self) -> float:
        return GIVEN_BACK * sum(self.costs) - self._light_cost

    @cached_property
    def _end_allowance(self) -> float:
        return _GIVEN_BACK_AT_AN_END * sum(self.costs)

    @cached_property
    def _light_cost(self) -> float:
        return sum(cost for cost, side in zip(self.costs, self._sides, strict=True) if side is None)

    @cached_property
    def _sides(self) -> list[Side]:
        sides: list[Side] = [CPU if lacking else ACCELERATOR for lacking in self.unsupported]
        room = _LIGHT * sum(self.costs)
        for node in sorted(range(len(sides)), key=self.costs.__getitem__):
            if sides[node] == ACCELERATOR and (room := room - self.costs[node]) >= 0:
                sides[node] = None
        return sides


def _on_side(level: int, side: Side) -> int:
    """Return the first level from this one on that is on a side."""
    return level if side in (None, level % 2) else level + 1
