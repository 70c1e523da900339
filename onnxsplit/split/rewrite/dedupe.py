"""Storing byte-identical weights once, and merging the nodes that then compute the same."""

from collections import Counter
from collections.abc import Hashable, Iterator

from onnx import GraphProto, NodeProto, TensorProto, helper

from ...model.files.model import Item, Model, all_subgraphs, copy_of, dense_constant, rename
from ...model.files.read import is_unloaded, make_item
from ...model.files.store import has_markers
from ...model.graph.flow import Flow
from .editor import Editor, rebuilt
from .rewriter import DuplicateFinder, Shrinker, Workspace


class Dedupe(Shrinker):
    """The rewrite that stores byte-identical weights once."""

    kind = "dedupe"

    def shrink(self, workspace: Workspace) -> Model:
        return _dedupe(workspace.model(), workspace.duplicates)


def _dedupe(model: Model, duplicates: DuplicateFinder) -> Model:
    """Merge equal constants, and then the pure nodes that do the same with what was merged."""
    flow = Flow(_hoist_duplicates(model, duplicates))
    aliases = _equal_constants(flow, duplicates)
    merged = set(aliases.values())
    computed: dict[Hashable, NodeProto] = {}
    kept: dict[int, Item[NodeProto]] = {}
    for index in flow.order:
        item = flow.model.nodes[index]
        if not aliases.keys().isdisjoint(flow.writes[index]):
            continue
        if not aliases.keys().isdisjoint(flow.reads[index]):
            node = copy_of(item.proto)
            rename(node, aliases)
            item = make_item(node, model.store)
        node = item.proto
        if not merged.isdisjoint(node.input) and flow.functions.is_pure(node):
            first = computed.setdefault(_computation(node), node)
            if first is not node and flow.declared_outputs.keys().isdisjoint(node.output):
                aliases.update(
                    pair for pair in zip(node.output, first.output, strict=True) if pair[0]
                )
                merged.update(filter(None, first.output))
                continue
        kept[index] = item
    weights = [item for name, item in flow.weights.items() if name not in aliases]
    return rebuilt(flow.model, list(kept.values()), weights)


def _computation(node: NodeProto) -> Hashable:
    """Return a key that is equal for nodes of one operator, inputs, attributes and stage."""
    attributes = sorted(attribute.SerializeToString() for attribute in node.attribute)
    operator = node.domain, node.op_type, node.overload
    stages = tuple(placed.pipeline_stage for placed in node.device_configurations)
    return operator, tuple(node.input), tuple(map(bool, node.output)), tuple(attributes), stages


def _top_level(flow: Flow) -> dict[str, TensorProto]:
    """Return the constants that may be merged: weights first, then Constant nodes in order."""
    found = {name: item.proto for name, item in flow.weights.items()}
    tensors = {n: t for n, t in found.items() if isinstance(t, TensorProto)}
    for index in flow.order:
        if flow.ops[index] == "Constant" and (tensor := dense_constant(flow.nodes[index])):
            tensors[flow.nodes[index].output[0]] = tensor
    return {n: t for n, t in tensors.items() if n not in flow.overridable and not is_unloaded(t)}


def _equal_constants(flow: Flow, duplicates: DuplicateFinder) -> dict[str, str]:
    """Map each duplicate constant to the first that equals it, unless it is a model's output."""
    tensors = _top_level(flow)
    firsts: dict[Hashable, str] = {}
    aliases = {}
    for name, key in zip(tensors, duplicates.classes(list(tensors.values())), strict=True):
        if firsts.setdefault(key, name) != name and name not in flow.declared_outputs:
            aliases[name] = firsts[key]
    return aliases


def _hoist_duplicates(model: Model, duplicates: DuplicateFinder) -> Model:
    """Move a subgraph's large tensors to the main graph, if they have a duplicate to merge with."""
    holders = [item for item in model.nodes if has_markers(item.encoded)]
    copies = {item: copy_of(item.proto) for item in holders if item.proto.op_type != "Constant"}
    nested = [
        (item, graph, name, tensor)
        for item, node in copies.items()
        for graph in all_subgraphs([node])
        for name, tensor in _large_tensors(graph)
    ]
    if not nested:
        return model
    keys = duplicates.classes(
        [*(tensor for *_, tensor in nested), *_top_level(Flow(model)).values()]
    )
    counts, editor, changed = Counter(keys), Editor(model), {}
    for (item, graph, name, tensor), key in zip(nested, keys, strict=False):
        if counts[key] > 1:
            weight = copy_of(tensor)
            weight.name = editor.fresh(f"{name}/shared")
            _read_from_outside(graph, name, editor.add_weight(weight))
            changed[item] = copies[item]
    for item, node in changed.items():
        editor.replace(item, [node])
    return editor.finish()


def _large_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    inputs = {value.name for value in graph.input}
    named = [(tensor.name, tensor) for tensor in graph.initializer if tensor.name not in inputs]
    named += [(n.output[0], tensor) for n in graph.node if (tensor := dense_constant(n))]
    return ((name, t) for name, t in named if has_markers(t.SerializeToString()))


def _read_from_outside(graph: GraphProto, name: str, outer: str) -> None:
    """Replace the constant `name` in a subgraph with an Identity of the value `outer`."""
    identity = helper.make_node("Identity", [outer], [name])
    for index, tensor in enumerate(graph.initializer):
        if tensor.name == name:
            del graph.initializer[index]
            graph.node.insert(0, identity)
            return
    next(node for node in graph.node if name in node.output).CopyFrom(identity)
