"""Sorting a graph into levels that alternate between the CPU and an accelerator.

Even *levels* are the CPU's and odd ones the accelerator's, and no node has a lower level than the
nodes that it reads. An *island* is one of the accelerator's levels. To save levels, a light island
is *given back*: the nodes that fit in no other island may then run on the CPU.

Each node first goes in the earliest level that it can. Some then move to later levels, where that
lets fewer bytes cross.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import networkx as nx

CPU, ACCELERATOR = 0, 1
Side = int | None
"""Where a node must run, or None if either will do."""

GIVEN_BACK = 0.01
"""The share of the total cost that may be given back even if the levels are within their limit."""
_GIVEN_BACK_AT_AN_END = 0.0025
"""The same share for the first or the last level, whose removal saves one part and not two."""
_LIGHT = 0.001
"""The share of the cost in the lightest nodes, which may run on either side."""

_MOVES, _STAYS = "moves", "stays"


class Levels(NamedTuple):
    """The level of each node, and the side that it must stay on. Even levels are the CPU's."""

    of_node: list[int]
    sides: list[Side]


@dataclass(frozen=True)
class Islands:
    """A graph to sort into levels, whose nodes are numbered in a topological order."""

    needs: Sequence[Sequence[int]]
    """For each node, the nodes that it reads."""
    costs: Sequence[float]
    unsupported: Sequence[bool]

    def levels(self, most: int | None) -> Levels:
        """Return the fewest levels that keep nearly all of the supported cost on the accelerator.

        With `most`, more cost goes to the CPU until there are that many levels at most. Each node
        is as early as it can be. The ends of the graph are tried on both sides, since giving back
        an island there saves only one level.
        """
        ends = product([CPU, ACCELERATOR], repeat=2)
        tried = (self._between(first, last, most) for first, last in ends)
        fitting = [found for found in tried if len(set(found.of_node)) <= (most or len(self.costs))]
        on_the_cpu = Levels([CPU] * len(self.costs), [CPU] * len(self.costs))
        return min(fitting, key=self._rank, default=on_the_cpu)

    def _rank(self, levels: Levels) -> tuple[float, int, float]:
        """Rank levels by the cost lost to the CPU, if it reaches the allowance, then by number."""
        pairs = zip(self.costs, levels.of_node, self._sides, strict=True)
        lost = sum(cost for cost, at, side in pairs if side == ACCELERATOR and at % 2 == CPU)
        return lost if lost >= self._allowance else 0, len(set(levels.of_node)), lost

    def _between(self, first: int, last: int, most: int | None) -> Levels:
        """Return the levels of a graph that may start on the side `first` and end on `last`.

        The lightest islands are given back, as far as the allowance goes or `most` requires.
        """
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
            # Giving back an island changes what its neighbours hold, so only some go at once.
            for level in going[: len(going) // 4 + 1]:
                lost += weights[level]
                for node in islands[level]:
                    sides[node] = None

    def _to_give_back(
        self, lightest_first: Sequence[int], weights: dict[int, float], lost: float, surplus: int
    ) -> Iterator[int]:
        """Yield islands for as long as the allowance lasts, or a `surplus` of levels remains."""
        for level in lightest_first:
            lost += weights[level]
            if lost >= self._allowance and surplus <= 0:
                return
            surplus -= 2
            yield level

    def _held_by_each_island(
        self, sides: Sequence[Side], earliest: Sequence[int], latest: Sequence[int]
    ) -> dict[int, list[int]]:
        """Return, by the level of each island, its nodes that have no other island to go to."""
        islands = defaultdict(list)
        for node, side in enumerate(sides):
            if side == ACCELERATOR and earliest[node] == latest[node]:
                islands[earliest[node]].append(node)
        return islands

    def _settled(self, sides: Sequence[Side], first: int, latest: Sequence[int]) -> Levels:
        """Put each node in the earliest level that its side allows.

        A node that was given back returns to the accelerator, if it can join another island.
        """
        levels, settled = list[int](), list(sides)
        for node, needed in enumerate(self.needs):
            level = max((levels[each] for each in needed), default=first)
            if self._sides[node] == ACCELERATOR and _on_side(level, ACCELERATOR) <= latest[node]:
                settled[node] = ACCELERATOR
            levels.append(_on_side(level, settled[node]))
        # Leading levels that no node has to be in are merged into the next, to save parts.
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
        """The cost that may be given back just to save levels, less that of the lightest nodes."""
        return GIVEN_BACK * sum(self.costs) - self._light_cost

    @cached_property
    def _end_allowance(self) -> float:
        return _GIVEN_BACK_AT_AN_END * sum(self.costs)

    @cached_property
    def _light_cost(self) -> float:
        return sum(cost for cost, side in zip(self.costs, self._sides, strict=True) if side is None)

    @cached_property
    def _sides(self) -> list[Side]:
        """Each node's side before any island is given back. Very light nodes may have none."""
        sides: list[Side] = [CPU if lacking else ACCELERATOR for lacking in self.unsupported]
        room = _LIGHT * sum(self.costs)
        for node in sorted(range(len(sides)), key=self.costs.__getitem__):
            if sides[node] == ACCELERATOR and (room := room - self.costs[node]) >= 0:
                sides[node] = None
        return sides


def _on_side(level: int, side: Side) -> int:
    """Return the first level, from `level` on, that belongs to `side`."""
    return level if side in (None, level % 2) else level + 1


class Tensor(NamedTuple):
    """A value that passes between nodes."""

    size: int
    producer: int
    readers: Sequence[int]


def with_fewer_crossings(levels: Levels, tensors: Sequence[Tensor]) -> list[int]:
    """Return each node's level, after the moves to later levels that let fewer bytes cross.

    For each level in turn, a minimum cut chooses which nodes of the two levels before move to it.
    """
    level_of, members = list(levels.of_node), defaultdict(set)
    touching: dict[int, list[Tensor]] = defaultdict(list)
    for node, level in enumerate(level_of):
        members[level].add(node)
    for tensor in tensors:
        for node in (tensor.producer, *tensor.readers):
            touching[node].append(tensor)
    for target in sorted(members)[1:]:
        nearby = members[target - 1] | members[target - 2]
        movable = {node for node in nearby if levels.sides[node] in (None, target % 2)}
        for node in sorted(movable, reverse=True):  # a node cannot move past its readers
            read_by = (r for each in touching[node] if each.producer == node for r in each.readers)
            if any(level_of[reader] < target and reader not in movable for reader in read_by):
                movable.remove(node)
        touched = {id(each): each for node in movable for each in touching[node]}
        for node in _worth_moving(movable, list(touched.values()), level_of, target):
            members[level_of[node]].remove(node)
            members[target].add(node)
            level_of[node] = target
    return level_of


def _worth_moving(
    movable: set[int], tensors: Sequence[Tensor], level_of: Sequence[int], target: int
) -> set[int]:
    """Return the `movable` nodes that should move to the level `target`, by a minimum cut.

    A tensor counts once for each cut between its producer and its last reader. Where the bytes are
    equal, nodes go to the accelerator.
    """
    graph: nx.DiGraph[Hashable] = nx.DiGraph()
    graph.add_nodes_from([_MOVES, _STAYS])
    scale = len(movable) + 1
    gains: dict[Hashable, int] = {
        node: (target % 2 == ACCELERATOR) - (level_of[node] % 2 == ACCELERATOR) for node in movable
    }
    for index, (size, producer, readers) in enumerate(tensors):
        moving = [reader for reader in readers if reader in movable]
        last = max(level_of[reader] for reader in readers)
        if producer in movable:
            gains[producer] += scale * size * (target - level_of[producer])
            graph.add_edges_from((producer, reader) for reader in moving)  # of infinite capacity
        if moving and last < target:
            gains["read later", index] = -scale * size * (target - last)
            graph.add_edges_from((reader, ("read later", index)) for reader in moving)
    for vertex, gain in gains.items():
        graph.add_edge(*((_MOVES, vertex) if gain > 0 else (vertex, _STAYS)), capacity=abs(gain))
    _, (moves, _) = nx.minimum_cut(graph, _MOVES, _STAYS)
    return movable.intersection(moves)
