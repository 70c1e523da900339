"""Dropping what inference never reads."""

from collections.abc import Callable, Iterable, MutableSequence
from dataclasses import replace
from typing import Any, TypeVar

from onnx import FunctionProto, GraphProto, NodeProto

from ...model.files.model import Copied, Item, Model, copy_of, names_read, subgraphs, weight_name
from ...model.files.read import make_item
from ...model.graph.flow import Flow
from .editor import rebuilt
from .rewriter import Shrinker, Workspace

T = TypeVar("T")

_STATISTICS = ("nodes_hitrates", "nodes_hitrates_as_tensor")


class Strip(Shrinker):
    """The rewrite that drops what inference never reads."""

    kind = "strip"

    def shrink(self, workspace: Workspace) -> Model:
        return _strip(workspace.model())


def _strip(model: Model) -> Model:
    """Drop dead nodes, unused weights and functions, tree hit rates, doc strings and metadata.

    The model's own metadata stays, since applications read it.
    """
    flow = Flow(model)
    live = sorted(flow.live)
    nodes = [_edited(model, model.nodes[index], _strip_node) for index in live]
    read = {name for item in nodes for name in names_read(item.proto)}
    read |= flow.declared_outputs.keys() | flow.overridable
    weights = [_edited(model, w, _drop_remarks) for n, w in flow.weights.items() if n in read]
    called = {call for item in nodes for call in flow.functions.called_by(item.proto)}
    functions = [
        _edited(model, item, _strip_function)
        for call, item in flow.functions.items.items()
        if call in called
    ]
    header = copy_of(model.header)
    header.ClearField("doc_string")
    _drop_graph_remarks(header.graph)
    return rebuilt(replace(model, header=header, functions=functions), nodes, weights)


def _edited(model: Model, item: Item[Copied], edit: Callable[[Copied], None]) -> Item[Copied]:
    """Return an item with `edit` applied to a copy, or the item itself if that changes nothing."""
    proto = copy_of(item.proto)
    edit(proto)
    return item if proto == item.proto else make_item(proto, model.store)


def _drop_remarks(message: Any) -> None:
    for name in ("doc_string", "metadata_props"):
        if name in message.DESCRIPTOR.fields_by_name:
            message.ClearField(name)


def _drop_graph_remarks(graph: GraphProto) -> None:
    for message in (graph, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        _drop_remarks(message)


def _strip_node(node: NodeProto) -> None:
    if node.op_type.startswith("TreeEnsemble"):
        _keep(node.attribute, lambda attribute: attribute.name not in _STATISTICS)
    for message in (node, *node.attribute):
        _drop_remarks(message)
    for graph in subgraphs(node):
        _strip_subgraph(graph)


def _strip_subgraph(graph: GraphProto) -> None:
    needed = _strip_body(graph.node, [value.name for value in graph.output])
    needed.update(value.name for value in graph.input)
    _keep(graph.initializer, lambda weight: weight_name(weight) in needed)
    _keep(graph.sparse_initializer, lambda weight: weight_name(weight) in needed)
    _drop_graph_remarks(graph)


def _strip_function(function: FunctionProto) -> None:
    _strip_body(function.node, function.output)
    for message in (function, *function.value_info):
        _drop_remarks(message)


def _strip_body(nodes: MutableSequence[NodeProto], outputs: Iterable[str]) -> set[str]:
    """Keep and strip the nodes that the outputs need, and return the names that they read."""
    producers = {name: node for node in nodes for name in node.output}
    needed, pending = set(), list(outputs)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            if name in producers:
                _strip_node(producers[name])
                pending += names_read(producers[name])
    _keep(nodes, lambda node: not needed.isdisjoint(node.output))
    return needed


def _keep(messages: MutableSequence[T], wanted: Callable[[T], bool]) -> None:
    """Delete in place the messages that are not `wanted`."""
    for index in reversed(range(len(messages))):
        if not wanted(messages[index]):
            del messages[index]
