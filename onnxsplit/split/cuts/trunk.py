"""The trunk of a model, and the points at which it narrows to one tensor or one node.

The *trunk* is the data flow without constants and side values. *Side values* are the masks,
positions and shapes that bypass it: they come from Shape nodes, or from the inputs through a
negligible fraction of the model's weights.

The *main path* is the path with the most bytes of weights. The trunk's *core* is the tasks that
lead to the end of that path, or to the end of another *head*, which is a branch with weights of its
own. The other tasks of the trunk are *twigs*.
"""

from collections.abc import Iterable
from functools import cached_property

import networkx as nx

from ...model.graph.flow import Flow
from ...model.graph.operators import SHAPE_READERS
from ...model.graph.part_contents import TaskConstants, is_small

NEGLIGIBLE = 0.01
"""The fraction of the bytes of a model's weights below which a path counts as light."""

Point = tuple[str, ...]
"""An articulation point: one tensor, or all the outputs of one node that the trunk's core reads."""

Vertex = int | str
_START, _END = -1, -2
_HEAVY_NODE = 1024  # bytes


class Trunk:
    """A model's main data flow, without constants and side values."""

    def __init__(self, flow: Flow, task_constants: TaskConstants) -> None:
        self._flow = flow
        live = flow.live
        self._tasks = [task for task in flow.tasks if task in live]
        self.feeders = [
            [] if op in SHAPE_READERS else sources
            for op, sources in zip(flow.ops, flow.sources, strict=True)
        ]
        """For each task, the tasks whose data it reads. Reading a shape does not count."""
        self._size = _task_sizes(flow, task_constants)
        self._negligible = NEGLIGIBLE * sum(self._size[task] for task in self._tasks)
        self.depth: dict[int, tuple[int, int]] = {}
        """For each task, the bytes and the length of the heaviest path that ends there."""
        self._measurements: set[int] = set()
        """Tasks that compute with shapes alone."""
        main_path = self._measure_paths()
        self.tasks = self._without_side_values(main_path)
        main = self._upstream(main_path[-1:], self.tasks)
        heads = self._other_heads(main)
        self._ends = {*main_path[-1:], *heads}
        self.core = main | self._upstream(heads, self.tasks)
        """The trunk's tasks between its start and its end, without the twigs that hang off it."""

    @cached_property
    def articulation_points(self) -> list[Point]:
        """The tensors and nodes whose removal separates the trunk's two ends, in order."""
        graph: nx.Graph[Vertex] = nx.Graph()
        vertex_of, edges = self._reduced_graph()
        graph.add_edges_from(edges)
        # Every vertex lies on a path from start to end, so any articulation point separates them.
        points, writes = set(nx.articulation_points(graph)), self._flow.writes
        return [
            tuple(writes[task] if len(writes[task]) == 1 else filter(graph.has_node, writes[task]))
            for task, vertex in vertex_of.items()
            if vertex in points and task not in self._ends
        ]

    def has_weights(self, task: int) -> bool:
        return task in self.depth and self._size[task] > 0

    def _reduced_graph(self) -> tuple[dict[int, int], list[tuple[Vertex, Vertex]]]:
        """Reduce the core to an undirected graph. Return each task's vertex, and the edges.

        A task with one output stands for that tensor. A chain of such tasks with no fork or join is
        one vertex, since either all of them are articulation points or none is.
        """
        flow, core = self._flow, self.core
        vertex_of: dict[int, int] = {}
        edges: list[tuple[Vertex, Vertex]] = [(end, _END) for end in self._ends]
        in_a_chain = set()
        for task in (task for task in self._tasks if task in core):
            feeders = [feeder for feeder in self.feeders[task] if feeder in core]
            writes, vertex_of[task] = flow.writes[task], task
            if (
                len(feeders) == len(writes) == len(flow.readers.get(writes[0], ())) == 1
                and task not in self._ends
            ):
                in_a_chain.add(task)
                if feeders[0] in in_a_chain:
                    vertex_of[task] = vertex_of[feeders[0]]
                    continue
            for feeder in feeders or [_START]:
                if feeder == _START or len(flow.writes[feeder]) == 1:
                    edges.append((vertex_of.get(feeder, _START), task))
                    continue
                for name in set(flow.writes[feeder]).intersection(flow.reads[task]):
                    edges += [(feeder, name), (name, task)]
        return vertex_of, edges

    def _measure_paths(self) -> list[int]:
        """Fill in `depth` and `_measurements`, and return the main path."""
        depth, before = self.depth, {}
        for task in self._tasks:
            depth[task] = (0, 0)
            if self._only_measures(task):
                self._measurements.add(task)
                continue
            heaviest = (0, 0)
            for feeder in self.feeders[task]:
                if depth[feeder] > heaviest:
                    heaviest, before[task] = depth[feeder], feeder
            depth[task] = heaviest[0] + self._size[task], heaviest[1] + 1
        path = [max(depth, key=depth.__getitem__)] if depth else []
        while path and path[-1] in before:
            path.append(before[path[-1]])
        return path[::-1]

    def _only_measures(self, task: int) -> bool:
        """Tell whether a task reads a shape, or computes from shapes and small constants alone."""
        flow, feeders = self._flow, self.feeders[task]
        if not feeders:
            return flow.ops[task] in SHAPE_READERS
        if self._size[task] or not self._measurements.issuperset(feeders):
            return False
        return flow.declared_inputs.keys().isdisjoint(set(flow.reads[task]) - flow.constants)

    def _without_side_values(self, main_path: list[int]) -> set[int]:
        """Return the tasks of the trunk.

        A task with only negligible weights behind it counts only if it leads to the main path's
        first task with weights, or reads the data of a task of the trunk.
        """
        anchor = [task for task in main_path if self._size[task]][:1] or main_path[-1:]
        trunk = set(anchor)
        light = set()
        for task, (size, _) in self.depth.items():
            feeders = self.feeders[task]
            if (size and size >= self._negligible) or not trunk.isdisjoint(feeders):
                trunk.add(task)
            elif task not in self._measurements:
                light.add(task)
        return trunk.union(main_path, self._upstream(anchor, light) if self._negligible else light)

    def _other_heads(self, main: set[int]) -> set[int]:
        """Return the end of each branch that leaves the main one and has weights of its own."""
        own: dict[int, int] = {}
        for task in sorted(self.tasks - main, key=self.depth.__getitem__):
            before = max((own.get(feeder, 0) for feeder in self.feeders[task]), default=0)
            own[task] = before + self._size[task]
        feeding = {feeder for task in own for feeder in self.feeders[task]}
        return {task for task, size in own.items() if size >= self._negligible} - feeding

    def _upstream(self, tasks: Iterable[int], within: set[int]) -> set[int]:
        pending = list(tasks)
        found = set(pending)
        while pending:
            for feeder in self.feeders[pending.pop()]:
                if feeder in within and feeder not in found:
                    found.add(feeder)
                    pending.append(feeder)
        return found


def _task_sizes(flow: Flow, task_constants: TaskConstants) -> list[int]:
    """Return the bytes of each task's weights.

    Small constants are left out. The node's own bytes count only if it is large even without its
    doc string and metadata, as when its attributes hold weights.
    """
    sizes = [0] * len(flow.nodes)
    for item, tasks in task_constants.users.items():
        for task in () if is_small(item) else tasks:
            sizes[task] += item.size
    for task, item in enumerate(flow.model.nodes):
        if item.size >= _HEAVY_NODE:
            node = item.proto
            remarks = len(node.doc_string) + sum(len(entry.value) for entry in node.metadata_props)
            sizes[task] += item.size - remarks if item.size - remarks >= _HEAVY_NODE else 0
    return sizes
