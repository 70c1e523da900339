"""What an accelerator lacks: the operator types, nodes and scopes that the caller has named."""

import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import FunctionProto, NodeProto, defs

from ...arguments import option
from ...errors import InputError, suggest
from ...model.files.model import Item, all_nodes, every_node, standard
from ...model.graph.flow import Flow
from ...ort.library import import_ort
from .analysis import Analysis

Operator = tuple[str | None, str]
"""A domain, or None for any, and a type."""

_WITH_A_DOMAIN = re.compile(r"([\w.-]*)(?:::?|\.)(\w+)")


@dataclass(frozen=True)
class Unsupported:
    """The nodes that an accelerator cannot run, and that must therefore run on the CPU."""

    operators: frozenset[Operator]
    supported: frozenset[Operator] | None
    values: frozenset[str]
    """The outputs of the main graph's nodes that the caller named.

    Rewrites keep those names, and those nodes.
    """
    notes: Sequence[str] = ()

    def is_named(self, node: NodeProto) -> bool:
        """Tell whether the caller named a node of the main graph, or its type."""
        return bool(self.operators & _spellings(node)) or not self.values.isdisjoint(node.output)

    def found_in(self, items: Iterable[Item[Any]]) -> list[str]:
        """Return the types of the unsupported nodes among some nodes, subgraphs and functions."""
        found: set[str] = set()
        for item in items:
            found.update(node.op_type for node in _nodes_of(item) if self._lacks_the_type_of(node))
            if isinstance(item.proto, NodeProto) and self.is_named(item.proto):
                found.add(item.proto.op_type)
        return sorted(found)

    def _lacks_the_type_of(self, node: NodeProto) -> bool:
        """Tell whether a node's type is listed as unsupported, or missing from the supported ones.

        A Constant is data, which no list of supported operators needs to name.
        """
        spellings = _spellings(node)
        if self.operators & spellings:
            return True
        is_data = ("", "Constant") in spellings
        return self.supported is not None and not (is_data or self.supported & spellings)


def find_unsupported(
    analysis: Analysis, names: Sequence[str], supported: Sequence[str] | None
) -> Unsupported:
    """Look up the caller's lists of unsupported and supported names in a model.

    Each of `names` is an operator type if it can be, and otherwise a node, a tensor or a scope.
    Raise InputError if it is none of those.
    """
    nodes = list(every_node(analysis.model))
    present = {spelling for node in nodes for spelling in _spellings(node)}
    by_name = _holders(analysis.flow)
    operators, values = set(), set[str]()
    for name in names:
        if operator := _operator(name, present):
            operators.add(operator)
        elif made := by_name.get(name) or _made_in_scopes(analysis, name):
            values.update(filter(None, made))
        else:
            near = _near_operator(name, present)
            raise InputError(
                f"{name!r}, in {option('unsupported')}, is no operator, and the model has no "
                f"such node or scope.{suggest(name, [near] if near else by_name)}"
            )
    if supported is None:
        return Unsupported(frozenset(operators), None, frozenset(values))
    listed = {name: _operator(name, present) for name in supported}
    known = frozenset(filter(None, listed.values()))
    left = {node.op_type for node in nodes if not known & _spellings(node)}
    notes = [_on_a_stranger(name, present, left) for name in listed if not listed[name]]
    return Unsupported(frozenset(operators), known, frozenset(values), notes)


def _holders(flow: Flow) -> dict[str, list[str]]:
    """Map each node's or tensor's name to the outputs of the main-graph nodes that it stands for.

    A node in a subgraph or a function stands for the If, the Loop or the calls that it is in. A
    dequantiser also stands for its readers, since each will have a copy.
    """
    outer: dict[str, list[str]] = defaultdict(list)
    inner: dict[str, list[str]] = defaultdict(list)
    for index, item in enumerate(flow.model.nodes):
        made = list(flow.writes[index])
        if flow.ops[index] == "DequantizeLinear":
            made += [v for name in made for r in flow.readers.get(name, ()) for v in flow.writes[r]]
        functions = (flow.functions.items[each] for each in flow.functions.called_by(item.proto))
        for node in (node for each in (item, *functions) for node in _nodes_of(each)):
            for name in (node.name, *node.output):
                (outer if node is item.proto else inner)[name] += made
    return inner | outer


def _on_a_stranger(name: str, present: Collection[Operator], left: Collection[str]) -> str:
    """Return a note on a name in the supported list that is no operator.

    Vendors' tables have slips and operators of their own. So raise InputError only if the name
    looks like a misspelling of a type in `left`, which the model uses and the list leaves out.
    """
    near = _near_operator(name, present)
    remark = f"{name!r}, in {option('supported')}, is no operator."
    remark += f" Did you mean {near!r}?" if near else ""
    if near in left:
        raise InputError(remark)
    return remark


def _operator(name: str, present: Collection[Operator]) -> Operator | None:
    """Parse a name, with or without a domain, or return None if there is no such operator."""
    spelled = _WITH_A_DOMAIN.fullmatch(name)
    operator = (standard(spelled[1]), spelled[2]) if spelled else (None, name)
    return operator if operator in present or operator in _defined() else None


def _near_operator(name: str, present: Collection[Operator]) -> str | None:
    types = {op_type.lower(): op_type for _, op_type in (*_defined(), *present)}
    spelled = _WITH_A_DOMAIN.fullmatch(name)
    near = difflib.get_close_matches((spelled[2] if spelled else name).lower(), types, 1, 0.7)
    return types[near[0]] if near else None


@cache
def _defined() -> set[Operator]:
    """Return the operators of onnx and of onnxruntime."""
    contrib = import_ort().capi.onnxruntime_pybind11_state.get_all_operator_schema()
    schemas = [*defs.get_all_schemas(), *contrib]
    return {(domain, each.name) for each in schemas for domain in (None, each.domain)}


def _made_in_scopes(analysis: Analysis, name: str) -> list[str]:
    """Return the outputs of the tasks in every scope with this name.

    A scope that is known only by its weights also gets the tasks on the paths to its last task from
    its other tasks.
    """
    flow, tasks = analysis.flow, set()
    for scope in analysis.scopes.all_named(name):
        tasks.update(scope.tasks)
        if scope.by_weights:
            last = scope.tasks[-1]
            tasks.update(*(flow.between(first, last) for first in scope.tasks))
    return [value for task in tasks for value in flow.writes[task]]


def _spellings(node: NodeProto) -> set[Operator]:
    return {(None, node.op_type), (standard(node.domain), node.op_type)}


def _nodes_of(item: Item[Any]) -> Iterator[NodeProto]:
    if isinstance(item.proto, FunctionProto):
        return all_nodes(item.proto.node)
    return all_nodes([item.proto] if isinstance(item.proto, NodeProto) else [])
