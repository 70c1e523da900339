"""Scopes: the modules, such as `layers.15`, that a model's nodes were exported from."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from onnx import NodeProto

from ..errors import InputError
from ..graph.flow import Flow
from ..graph.step_constants import StepConstants, item_name
from ..model.walk import subgraphs

Paths = dict[int, str]
"""The scope of each step that has one, with a dot around each component: `.model.layers.15.`"""

_NAMED_AFTER_THEIR_INPUT = ("DequantizeLinear", "DynamicQuantizeLinear")
_MOST_CHOICES = 8


class Members(NamedTuple):
    """The steps in a scope."""

    steps: list[int]
    by_weights: bool
    """Whether only weights have names, so that the steps without any are missing."""


class Scopes:
    """Finds scopes in node names, else in torch's node metadata, else in weight names."""

    def __init__(self, flow: Flow, step_constants: StepConstants) -> None:
        self._flow, self._step_constants = flow, step_constants

    def members(self, name: str) -> Members | None:
        """Match whole components. A leading slash anchors them at the model's root."""
        for paths in self._sources():
            scopes = _matches(name, paths.values())
            if len(scopes) > 1:
                choices = ", ".join(
                    repr(_spelled(scope, paths.values())) for scope in scopes[:_MOST_CHOICES]
                )
                more = " and more" if len(scopes) > _MOST_CHOICES else ""
                raise InputError(
                    f"{self._flow.model.name!r} has {len(scopes)} scopes like {name!r}: "
                    f"{choices}{more}. Name one of them."
                )
            if scopes:
                steps = [step for step, path in paths.items() if path.startswith(scopes[0])]
                return Members(steps, paths is self._by_weight_name)
        return None

    def has_named_weight(self, step: int) -> bool:
        return step in self._by_weight_name

    def place(self, steps: Sequence[int], cut: int) -> str | None:
        """Say where the cut before `steps[cut]` is: after a scope, or in one."""
        for paths in self._sources():
            earlier = (
                path for step in reversed(steps[:cut]) for path in self._of(step, paths)[::-1]
            )
            later = (path for step in steps[cut:] for path in self._of(step, paths))
            if before := next(earlier, None):
                shared = _shared(before, next(later, "."))
                known = {*paths.values(), *chain(*self._within_subgraphs.values())}
                ended = re.match(r"[^.]+\.(\d+\.)?", before[len(shared) :])
                if ended:
                    return f"after {_spelled(shared + ended[0], known)}"
                return f"in {_spelled(before, known)}"
        return None

    def _of(self, step: int, paths: Paths) -> list[str]:
        return self._within_subgraphs.get(step) or ([paths[step]] if step in paths else [])

    def _sources(self) -> Iterator[Paths]:
        yield self._by_node_name
        yield self._by_metadata
        yield self._by_weight_name

    @cached_property
    def _by_node_name(self) -> Paths:
        flow = self._flow
        named = (step for step in flow.steps if flow.ops[step] not in _NAMED_AFTER_THEIR_INPUT)
        return {step: path for step in named if (path := _parent(flow.nodes[step].name))}

    @cached_property
    def _by_metadata(self) -> Paths:
        nodes = self._flow.nodes
        return {step: path for step in self._flow.steps if (path := _torch_module(nodes[step]))}

    @cached_property
    def _by_weight_name(self) -> Paths:
        """A tied weight is named after its first reader."""
        flow, users = self._flow, self._step_constants.users
        return {
            users[item][0]: path
            for item in flow.model.weights
            if item in users
            and users[item][0] not in flow.control_flow
            and (path := _parent(item_name(item)))
        }

    @cached_property
    def _within_subgraphs(self) -> dict[int, list[str]]:
        """The piece of an opened If goes by the products in its first branch that has any."""
        found: dict[int, list[str]] = {}
        for step in self._flow.control_flow:
            for graph in subgraphs(self._flow.nodes[step]):
                products = (
                    node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")
                )
                paths = (_parent(node.name) or _torch_module(node) for node in products)
                found[step] = found.get(step) or list(filter(None, paths))
        return found


def _path(name: str) -> str:
    return re.sub(r"[./]+", ".", f".{name}.")


def _shared(first: str, second: str) -> str:
    """Return the innermost scope that holds both."""
    while not second.startswith(first):
        first = first[:-1].rpartition(".")[0] + "."
    return first


def _parent(name: str) -> str | None:
    """Return the scope of a node or a weight: all but the last component of its name."""
    end = max(str(name).rfind("/"), str(name).rfind("."))
    return _path(str(name)[:end]) if end > 0 else None


def _torch_module(node: NodeProto) -> str | None:
    """torch lists the modules from the outermost in, and then the node itself."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            modules = re.findall(r"'([^']*)'", entry.value)[:-1]
            return _path(modules[-1]) if modules and modules[-1] else None
    return None


def _matches(name: str, paths: Collection[str]) -> list[str]:
    wanted, anchored = _path(name), name.startswith("/")
    holding = (path for path in paths if wanted in path and wanted != ".")
    scopes = dict.fromkeys(path[: path.index(wanted)] + wanted for path in holding)
    return [scope for scope in scopes if not anchored or scope == wanted]


def _spelled(scope: str, paths: Collection[str]) -> str:
    """Name a scope from its first numbered module on, or from as early as makes it the only one."""
    components = scope.strip(".").split(".")
    numbered = next((k for k, component in enumerate(components) if component.isdecimal()), 0)
    for first in reversed(range(max(numbered, 1))):
        if _matches(name := ".".join(components[first:]), paths) == [scope]:
            return name
    return "/" + ".".join(components)
