"""Scopes: the modules, such as `layers.15`, that a model's nodes were exported from."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from onnx import NodeProto

from ...errors import InputError
from ...model.files.model import subgraphs
from ...model.graph.flow import Flow
from ...model.graph.part_contents import TaskConstants, item_name

Source = Callable[[int], str | None]
"""A function that returns a task's scope as a *path*, with a dot around each component.

An example is `.model.layers.15.`.
"""

_TORCH_KEY = "pkg.torch.onnx.name_scopes"
_NAMED_AFTER_THEIR_INPUT = ("DequantizeLinear", "DynamicQuantizeLinear")
_BEFORE_THE_LAST = re.compile(r"(.+)[./]", re.DOTALL)
_MOST_CHOICES = 8
_NEARBY = 500  # tasks


class Members(NamedTuple):
    """The tasks in a scope."""

    tasks: list[int]
    by_weights: bool
    """Whether the scope was found in weights' names, so that tasks without weights are missing."""


class Scopes:
    """A model's scopes, from node names, else torch's node metadata, else weight names."""

    def __init__(self, flow: Flow, task_constants: TaskConstants) -> None:
        self._flow, self._task_constants = flow, task_constants
        self._sources: list[Source] = [self._by_node_name, self._by_metadata, self._by_weight_name]
        self._listed: dict[Source, dict[int, str]] = {}

    def members(self, name: str) -> Members | None:
        """Return the tasks of the named scope, or None. Raise InputError if several match."""
        scopes, source = self._matching(name)
        if len(scopes) > 1:
            paths = self._paths(source).values()
            choices = [repr(_spelled(scope, paths)) for scope in scopes[:_MOST_CHOICES]]
            more = " and more" if len(scopes) > _MOST_CHOICES else ""
            raise InputError(
                f"{self._flow.model.name!r} has {len(scopes)} scopes like {name!r}: "
                f"{', '.join(choices)}{more}. Name one of them."
            )
        return self._members(scopes[0], source) if scopes else None

    def all_named(self, name: str) -> list[Members]:
        """Return the tasks of each scope with this name."""
        scopes, source = self._matching(name)
        return [self._members(scope, source) for scope in scopes]

    def _members(self, scope: str, source: Source) -> Members:
        tasks = [task for task, path in self._paths(source).items() if path.startswith(scope)]
        return Members(tasks, by_weights=source == self._by_weight_name)

    def _matching(self, name: str) -> tuple[list[str], Source]:
        """Return the scopes that match a name in the first source with any, and that source."""
        for source in self._sources:
            if scopes := _matches(name, self._paths(source).values()):
                break
        return scopes, source

    def has_named_weight(self, task: int) -> bool:
        return task in self._weight_paths

    def place(self, tasks: Sequence[int], cut: int) -> str | None:
        """Say where the cut before `tasks[cut]` is: after a scope, or in one."""
        earlier, later = tasks[max(cut - _NEARBY, 0) : cut], tasks[cut : cut + _NEARBY]
        for source in self._sources:
            backwards = (path for task in earlier[::-1] for path in self._of(task, source)[::-1])
            if before := next(backwards, None):
                after = next((path for task in later for path in self._of(task, source)), ".")
                shared = _shared(before, after)
                known = {*self._paths(source).values(), *chain(*self._within_subgraphs.values())}
                if ended := re.match(r"[^.]+\.(\d+\.)?", before[len(shared) :]):
                    return f"after {_spelled(shared + ended[0], known)}"
                return f"in {_spelled(before, known)}"
        return None

    def _of(self, task: int, source: Source) -> list[str]:
        """Return the paths of a task: those within its subgraphs, or else its own if it has one."""
        return self._within_subgraphs.get(task) or list(filter(None, [source(task)]))

    def _paths(self, source: Source) -> dict[int, str]:
        if source not in self._listed:
            self._listed[source] = {
                task: path for task in self._flow.tasks if (path := source(task))
            }
        return self._listed[source]

    def _by_node_name(self, task: int) -> str | None:
        node = self._flow.nodes[task]
        return None if node.op_type in _NAMED_AFTER_THEIR_INPUT else _parent(node.name)

    def _by_metadata(self, task: int) -> str | None:
        return _torch_module(self._flow.nodes[task])

    def _by_weight_name(self, task: int) -> str | None:
        return self._weight_paths.get(task)

    @cached_property
    def _weight_paths(self) -> dict[int, str]:
        """Each task's path, from its weight's name. A tied weight counts for its first reader."""
        flow, users = self._flow, self._task_constants.users
        return {
            users[item][0]: path
            for item in flow.model.weights
            if item in users
            and users[item][0] not in flow.control_flow
            and (path := _parent(item_name(item)))
        }

    @cached_property
    def _within_subgraphs(self) -> dict[int, list[str]]:
        """For each task with subgraphs, the paths of the Conv, Gemm and MatMul nodes in them.

        Only the first subgraph that gives any paths counts. This places the pieces of an opened If.
        """
        found: dict[int, list[str]] = {}
        for task in self._flow.control_flow:
            for graph in subgraphs(self._flow.nodes[task]):
                products = (
                    node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")
                )
                paths = (_parent(node.name) or _torch_module(node) for node in products)
                found[task] = found.get(task) or list(filter(None, paths))
        return found


def _path(name: str) -> str:
    return re.sub(r"[./]+", ".", f".{name}.")


def _shared(first: str, second: str) -> str:
    """Return the innermost scope that holds both paths."""
    while not second.startswith(first):
        first = first[:-1].rpartition(".")[0] + "."
    return first


def _parent(name: str) -> str | None:
    """Return the scope of a node or a weight: all but the last component of its name."""
    found = _BEFORE_THE_LAST.match(str(name))
    return found and _path(found[1])


def _torch_module(node: NodeProto) -> str | None:
    """Return the path of the innermost module in a node's torch metadata, if there is one.

    torch lists the modules from the outermost in, and then the node itself.
    """
    for entry in node.metadata_props:
        if entry.key == _TORCH_KEY:
            modules = re.findall(r"'([^']*)'", entry.value)[:-1]
            return _path(modules[-1]) if modules and modules[-1] else None
    return None


def _matches(name: str, paths: Collection[str]) -> list[str]:
    """Return the distinct scopes among some paths that end in `name`.

    Only whole components match. A leading slash anchors the name at the model's root.
    """
    wanted, anchored = _path(name), name.startswith("/")
    holding = (path for path in paths if wanted in path and wanted != ".")
    scopes = dict.fromkeys(path[: path.index(wanted)] + wanted for path in holding)
    return [scope for scope in scopes if not anchored or scope == wanted]


def _spelled(scope: str, paths: Collection[str]) -> str:
    """Return a short name for a scope, which matches no other scope among the `paths`.

    The name starts at the first numbered module, such as `layers.15`, or as much earlier as needed.
    """
    components = scope.strip(".").split(".")
    numbered = next((k for k, component in enumerate(components) if component.isdecimal()), 0)
    for first in reversed(range(max(numbered, 1))):
        if _matches(name := ".".join(components[first:]), paths) == [scope]:
            return name
    return "/" + ".".join(components)
