"""Moving nodes to later levels, where that lets fewer bytes cross the cuts between levels.

The levels come from `islands`, which puts each node as early as it can be.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import networkx as nx

from .islands import ACCELERATOR, Levels

_MOVES, _STAYS = "moves", "stays"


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
