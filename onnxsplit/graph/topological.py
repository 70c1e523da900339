"""Putting the nodes of a directed graph in an order in which they can run."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import networkx as nx

Node = TypeVar("Node", bound=Hashable)


def topological_order(
    sources: Mapping[int, Collection[int]], priority: Callable[[int], Any]
) -> Iterator[int]:
    """Yield each node after its `sources`, taking the ready node of least `priority` first.

    A node's priority is asked for once the caller has taken its last source, so it may depend on
    what came before. Nodes on a cycle, and those after them, are never yielded.
    """
    readers = defaultdict(list)
    for node, own_sources in sources.items():
        for source in own_sources:
            readers[source].append(node)
    waiting = {node: len(own_sources) for node, own_sources in sources.items()}
    ready = sorted((priority(node), node) for node, count in waiting.items() if not count)
    while ready:
        _, node = heapq.heappop(ready)
        yield node
        for reader in readers[node]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, (priority(reader), reader))


def cycles_in_order(graph: "nx.DiGraph[Node]", priority: Callable[[Node], Any]) -> list[list[Node]]:
    """Group the nodes that share a cycle, and return the groups in topological order.

    A caller ties two nodes together by adding an edge back from the later one. The nodes within a
    group are sorted by `priority`.
    """
    groups = nx.condensation(graph)
    members = {group: sorted(groups.nodes[group]["members"], key=priority) for group in groups}
    order = topological_order(dict(groups.pred), lambda group: priority(members[group][0]))
    return [members[group] for group in order]
