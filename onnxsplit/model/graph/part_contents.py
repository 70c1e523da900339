"""What each task brings to its part, and so what each part holds, reads and emits.

Nothing is chosen here. A value crosses a cut just if it is made before it and needed after it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnx import NodeProto, SparseTensorProto, TensorProto

from ..files.model import Item, dense_constant, weight_name
from ..files.store import LARGE
from .flow import Flow

SMALL_ELEMENTS = 32

_CALLER = -1
"""Stands for a part as the origin of the model's inputs. Any part can be fed those directly."""
_MOST_RELAYED_DEFAULTS = 0.1  # as a fraction of the model's bytes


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


@dataclass(frozen=True)
class PartContents:
    """What one part holds, reads and emits."""

    tasks: Sequence[int]
    items: set[Item[Any]]
    """Its nodes, weights and functions."""
    inputs: list[str]
    outputs: list[str]
    boundary: list[str]
    """The values that cross the cut after it, the main one first."""


def part_contents(
    flow: Flow,
    task_constants: TaskConstants,
    groups: Sequence[Sequence[int]],
    depth: Mapping[int, tuple[int, int]],
    relay: bool,
    named: Sequence[Sequence[str]],
) -> list[PartContents]:
    """Return the contents of the parts whose tasks are the `groups`.

    With `relay`, a value passes through every part between its origin and its readers. `named` has
    the tensors that the caller asked for at each cut, and `depth` how far along the trunk each task
    is. Those two only decide the order within a boundary.
    """
    items = [task_constants.items_of(tasks) for tasks in groups]
    items[-1].update(task_constants.leftovers)
    origin = _origins(flow, groups)
    returned = _returned(flow, origin, len(groups), relay)
    needs = _needs(flow, groups, origin, returned, relay)
    if relay:  # only the first part is fed by the caller
        origin |= dict.fromkeys([*flow.inputs, *_relay_defaults(flow, items, needs)], 0)
    input_index = {name: index for index, name in enumerate(flow.declared_inputs)}

    def prominence(cut: int, name: str) -> tuple[object, ...]:
        """Rank the values that cross a cut. The highest is the boundary's main tensor."""
        asked = list(named[cut]) if cut < len(named) else []
        return (
            len(asked) - asked.index(name) if name in asked else 0,
            origin[name] == cut,  # made just before the cut
            name in needs[cut + 1],  # read just after it
            depth.get(flow.producer[name], (0, 0)) if name in flow.producer else (0, 0),
            -input_index.get(name, 0),
        )

    parts: list[PartContents] = []
    for part, crossing in enumerate(_crossings(origin, needs)):
        boundary = sorted(sorted(crossing), key=partial(prominence, part), reverse=True)
        arriving = parts[-1].boundary if parts else []
        from_parts = [name for name in arriving if relay or name in needs[part]]
        from_caller = sorted(needs[part].difference(from_parts), key=input_index.__getitem__)
        emitted = [name for name in boundary if relay or origin[name] == part]
        outputs = list(dict.fromkeys(emitted + returned[part]))
        parts.append(
            PartContents(groups[part], items[part], from_parts + from_caller, outputs, boundary)
        )
    return parts


def _origins(flow: Flow, groups: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return the part that makes each value. A constant has no origin: its readers each hold it."""
    origin = dict.fromkeys(flow.inputs, _CALLER)
    for part, tasks in enumerate(groups):
        origin.update((name, part) for task in tasks for name in flow.writes[task])
    return origin


def _returned(flow: Flow, origin: Mapping[str, int], n_parts: int, relay: bool) -> list[list[str]]:
    """Return the model's outputs that each part gives back to the caller.

    That is the part which makes an output. The last part gives those that none makes, and with
    `relay` all of them.
    """
    returned: list[list[str]] = [[] for _ in range(n_parts)]
    for name in flow.declared_outputs:
        maker = origin.get(name, _CALLER)
        returned[-1 if relay or maker == _CALLER else maker].append(name)
    return returned


def _needs(
    flow: Flow,
    groups: Sequence[Sequence[int]],
    origin: Mapping[str, int],
    returned: Sequence[Sequence[str]],
    relay: bool,
) -> list[set[str]]:
    """Return the values that each part reads or gives back, and that come from elsewhere."""
    needs = []
    for part, tasks in enumerate(groups):
        used = {name for task in tasks for name in flow.reads[task]}.union(returned[part])
        needs.append({name for name in used if origin.get(name, part) != part})
    # An input that nothing reads is still required, so the first part takes it.
    needs[0].update(flow.inputs if relay else set(flow.inputs).difference(*needs))
    return needs


def _crossings(origin: Mapping[str, int], needs: Sequence[set[str]]) -> list[list[str]]:
    """Return the values that cross the cut after each part, on the way to their last reader."""
    last_reader = {name: part for part, names in enumerate(needs) for name in names}
    crossing: list[list[str]] = [[] for _ in needs]
    for name, last in last_reader.items():
        if origin[name] != _CALLER:
            for cut in range(origin[name], last):
                crossing[cut].append(name)
    return crossing


def _relay_defaults(flow: Flow, items: list[set[Item[Any]]], needs: list[set[str]]) -> set[str]:
    """Move overridable weights to the first part, which alone sees the feeds, and return them.

    Some exporters list every weight as an input. Those stay with their readers, or there would be
    nothing left to split.
    """
    total = sum(flow.weights[name].size for name in flow.overridable)
    if total > _MOST_RELAYED_DEFAULTS * flow.model.size:
        return set()
    for name in flow.overridable:
        weight = flow.weights[name]
        for held, needed in zip(items[1:], needs[1:], strict=True):
            if weight in held:
                held.remove(weight)
                needed.add(name)
        items[0].add(weight)
    return flow.overridable
