"""What each task brings to its part: weights, the nodes that prepare them, and functions."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from onnx import NodeProto, SparseTensorProto, TensorProto

from ..model.model import Item, weight_name
from ..model.tensors import LARGE
from ..model.walk import dense_constant
from .flow import Flow

SMALL_ELEMENTS = 32


class TaskConstants:
    """The constants and functions that each task needs. A part holds each of them once."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._behind: dict[str, list[Item[Any]]] = {}
        self.needed_by: dict[int, list[Item[Any]]] = {}
        """The items that each task needs. A task that needs none may have no entry."""
        constants = flow.constants
        for task in flow.tasks:
            if flow.functions.items or not constants.isdisjoint(flow.reads[task]):
                read = [name for name in flow.reads[task] if name in constants]
                self.needed_by[task] = self.behind(read, [task])
        self.users: dict[Item[Any], list[int]] = defaultdict(list)
        """The tasks that need each item."""
        for task, items in self.needed_by.items():
            for item in items:
                self.users[item].append(task)
        self.leftovers = self._leftovers()
        """Constants that the model returns, or that nothing reads: they go in the last part."""
        held = self.users.keys() | self.leftovers
        self.total_size = sum(i.size for i in held) + sum(
            flow.model.nodes[task].size for task in flow.tasks
        )
        """The bytes of all that some part holds, counted once."""
        self.task_sizes = [item.size for item in flow.model.nodes]
        """Each task's bytes, with all of its items."""
        for task, items in self.needed_by.items():
            self.task_sizes[task] += sum(item.size for item in items)

    def items_of(self, tasks: Iterable[int]) -> set[Item[Any]]:
        """Return the nodes of some tasks, with all that they need."""
        nodes, needed_by = self._flow.model.nodes, self.needed_by
        return {item for task in tasks for item in (nodes[task], *needed_by.get(task, ()))}

    def behind(self, constants: Iterable[str], callers: Iterable[int] = ()) -> list[Item[Any]]:
        """Return the items that make the constants, and the functions of the calling nodes."""
        flow = self._flow
        items: list[Item[Any]] = []
        for name in constants:
            items += [flow.weights[name]] if name in flow.weights else self._computing(name)
        for node in callers if flow.functions.items else ():
            items += map(
                flow.functions.items.__getitem__, flow.functions.called_by(flow.nodes[node])
            )
        return list(dict.fromkeys(items))

    def _computing(self, name: str) -> list[Item[Any]]:
        """Return the nodes that compute a constant, with the weights and functions they need."""
        if name not in self._behind:
            flow = self._flow
            nodes = sorted(flow.ancestors([name]))
            weights = [read for node in nodes for read in flow.reads[node] if read in flow.weights]
            self._behind[name] = [flow.model.nodes[n] for n in nodes] + self.behind(weights, nodes)
        return self._behind[name]

    def _leftovers(self) -> list[Item[Any]]:
        """Return the items behind the constants that the model returns, or that no task needs."""
        flow, tasks = self._flow, set(self._flow.tasks)
        spare = [
            node
            for node, item in enumerate(flow.model.nodes)
            if node not in tasks and item not in self.users
        ]
        unread = [name for name, item in flow.weights.items() if item not in self.users]
        ends = [name for node in spare for name in flow.writes[node] if name not in flow.readers]
        silent = [node for node in spare if not flow.writes[node]]
        read = [name for node in silent for name in flow.reads[node]]
        returned = [name for name in flow.declared_outputs if name in flow.constants]
        items = self.behind([*unread, *ends, *read, *returned], silent)
        return items + [flow.model.nodes[node] for node in silent]


def is_small(item: Item[Any]) -> bool:
    """Tell whether an item is small enough to copy freely, with no charge to a plan."""
    proto = dense_constant(item.proto) if isinstance(item.proto, NodeProto) else item.proto
    few = not isinstance(proto, TensorProto) or math.prod(proto.dims) < SMALL_ELEMENTS
    return few and item.size < LARGE


def item_name(item: Item[Any]) -> str:
    """Return the value that a weight or node defines, or a function's name."""
    if isinstance(item.proto, TensorProto | SparseTensorProto):
        return str(weight_name(item.proto))  # protobuf gives bytes for a name that is not UTF-8
    names = item.proto.output if isinstance(item.proto, NodeProto) else []
    return str(next(filter(None, names), item.proto.name))
