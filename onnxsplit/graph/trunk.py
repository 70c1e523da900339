"""The trunk of a model, and the tensors at which it narrows to one.

The trunk is the data flow without constants and side values. Side values are the masks, positions
and shapes that bypass it: they come from Shape nodes, or from the inputs through a negligible
share of the model's weight.
"""

from collections.abc import Iterable
from functools import cached_property

import networkx as nx

from .flow import Flow
from .luggage import Luggage, is_small
from .operators import SHAPE_READERS

NEGLIGIBLE = 0.01
"""A share of the model's weight."""

_START, _END = -1, -2
_HEAVY_NODE = 1024


class Trunk:
    def __init__(self, flow: Flow, luggage: Luggage) -> None:
        self._flow = flow
        self._steps = [step for step in flow.steps if step in flow.live]
        self._feeders = {
            step: [] if flow.ops[step] in SHAPE_READERS else flow.sources[step]
            for step in self._steps
        }
        self._weight = {step: _weight(flow, luggage, step) for step in self._steps}
        self._negligible = NEGLIGIBLE * sum(self._weight.values())
        self.depth: dict[int, tuple[int, int]] = {}
        """For each step, the weight and the length of the heaviest path that ends there."""
        for step in self._steps:
            weight, length = max(map(self.depth.__getitem__, self._feeders[step]), default=(0, 0))
            self.depth[step] = weight + self._weight[step], length + 1
        main_path = self._main_path()
        self.steps = self._without_side_values(main_path)
        self._ends = self._find_ends(main_path)
        self.core = self._upstream(self._ends, self.steps)
        """The trunk's steps between its start and its end, without the twigs that hang off it."""

    @cached_property
    def cutting_points(self) -> list[str]:
        """The tensors whose removal separates the trunk's start from its end, in order."""
        flow, core = self._flow, self.core
        graph: nx.Graph[int | str] = nx.Graph()
        graph.add_edges_from(self._edges())
        # Every vertex lies on a path from start to end, so each articulation point parts the two.
        points = set(nx.articulation_points(graph))
        return [
            name
            for step in self._steps
            if step in core and step not in self._ends
            for name in flow.writes[step]
            if (name if len(flow.writes[step]) > 1 else step) in points
        ]

    def _edges(self) -> Iterable[tuple[int | str, int | str]]:
        """A step with one output stands for that tensor, which halves the graph."""
        flow, core = self._flow, self.core
        for step in core:
            feeders = [feeder for feeder in self._feeders[step] if feeder in core]
            if not feeders:
                yield _START, step
            for feeder in feeders:
                if len(flow.writes[feeder]) == 1:
                    yield feeder, step
                    continue
                for name in set(flow.writes[feeder]).intersection(flow.reads[step]):
                    yield feeder, name
                    yield name, step
        yield from ((end, _END) for end in self._ends)

    def _main_path(self) -> list[int]:
        path, choices = [], self._steps
        while choices:
            path.append(max(choices, key=self.depth.__getitem__))
            choices = self._feeders[path[-1]]
        return path[::-1]

    def _without_side_values(self, main_path: list[int]) -> set[int]:
        """Light steps count only if they lead to the main path's first weight, or follow it."""
        anchor = [step for step in main_path if self._weight[step]][:1] or main_path[-1:]
        trunk = set(anchor)
        for step in self._steps:
            weight = self.depth[step][0]
            if (weight and weight >= self._negligible) or not trunk.isdisjoint(self._feeders[step]):
                trunk.add(step)
        ops, main = self._flow.ops, set(main_path)
        data: set[int] = set()  # what is not computed from shapes alone
        for step in self._steps:
            feeders = self._feeders[step]
            if ops[step] not in SHAPE_READERS and (not feeders or not data.isdisjoint(feeders)):
                data.add(step)
        leads = self._upstream(anchor, data) if self._negligible else data
        return trunk | leads | main

    def _find_ends(self, main_path: list[int]) -> set[int]:
        """The main path's end, and the end of each other head that has weight of its own."""
        main = self._upstream(main_path[-1:], self.steps)
        own: dict[int, int] = {}
        for step in self._steps:
            if step in self.steps and step not in main:
                before = max((own.get(feeder, 0) for feeder in self._feeders[step]), default=0)
                own[step] = before + self._weight[step]
        feeding = {feeder for step in own for feeder in self._feeders[step]}
        heads = {step for step, weight in own.items() if weight >= self._negligible}
        return {*main_path[-1:], *(heads - feeding)}

    def _upstream(self, steps: Iterable[int], within: set[int]) -> set[int]:
        found = set(steps)
        for step in reversed(self._steps):
            if step in found:
                found.update(within.intersection(self._feeders[step]))
        return found


def _weight(flow: Flow, luggage: Luggage, step: int) -> int:
    """Return a step's bytes, less those that every node has and small constants."""
    weight = sum(i.size for i in luggage.of[step] if not is_small(i)) if step in luggage.of else 0
    if flow.model.nodes[step].size >= _HEAVY_NODE:
        node = flow.nodes[step]
        remarks = len(node.doc_string) + sum(len(entry.value) for entry in node.metadata_props)
        own = flow.model.nodes[step].size - remarks
        weight += own if own >= _HEAVY_NODE else 0
    return weight
