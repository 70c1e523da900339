"""A model in memory, without its large payloads, and the ways to look into its nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.message import Message
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from .companions import ModelFolder
from .payloads import FileRange
from .store import Store, list_has_marker, loaded

M = TypeVar("M", bound=Message, covariant=True)
Copied = TypeVar("Copied", bound=Message)
Weight = TensorProto | SparseTensorProto
FunctionId = tuple[str, str, str]


@dataclass(slots=True, eq=False)
class Item(Generic[M]):
    """A node, weight or function, parsed and encoded. Neither form is ever changed."""

    proto: M
    encoded: bytes
    size: int
    """Its size in bytes, including its payloads."""


@dataclass(frozen=True, eq=False)
class Model:
    """An ONNX model whose large payloads wait in a store."""

    header: ModelProto
    """Everything but the graph's nodes and weights, and the functions."""
    nodes: Sequence[Item[NodeProto]]
    weights: Sequence[Item[Weight]]
    functions: Sequence[Item[FunctionProto]]
    store: Store
    path: Path | None = None
    data_files: tuple[Path, ...] = ()
    data_locations: tuple[str, ...] = ()
    """The paths that the model gives for its data files, relative to its folder."""
    folder: ModelFolder | None = None
    """Its folder, if the companions there are to be copied to the parts."""
    context_files: Mapping[str, FileRange] = field(default_factory=dict)
    """The files that its EPContext nodes name, by their paths relative to its folder."""

    @property
    def files(self) -> list[Path]:
        """All the files that it was read from, and its companions."""
        companions = self.folder.companions.taken.values() if self.folder else ()
        contexts = (each.path for each in self.context_files.values())
        return [self.path, *self.data_files, *contexts, *companions] if self.path else []

    @property
    def name(self) -> str:
        return self.path.name if self.path else self.header.graph.name or "model"

    @property
    def size(self) -> int:
        """The bytes of its nodes, weights and functions, including their payloads."""
        return sum(item.size for item in (*self.nodes, *self.weights, *self.functions))

    def opset(self, domain: str = "") -> int:
        """Return the version at which a domain is imported, or 0 if it is not."""
        imports = self.header.opset_import
        return max((i.version for i in imports if standard(i.domain) == domain), default=0)


def standard(domain: str) -> str:
    """Return a domain's name, with the default domain spelled as "" rather than `ai.onnx`."""
    return "" if domain == "ai.onnx" else domain


def is_sparse(weight: Item[Weight]) -> bool:
    return isinstance(weight.proto, SparseTensorProto)


def weight_name(weight: Weight) -> str:
    return weight.name if isinstance(weight, TensorProto) else weight.values.name


def weight_type(weight: Weight) -> int:
    return weight.data_type if isinstance(weight, TensorProto) else weight.values.data_type


def function_id(function: FunctionProto) -> FunctionId:
    return function.domain, function.name, function.overload


def called_id(node: NodeProto) -> FunctionId:
    """Return the id of the function that a node would call, if the model defined it."""
    return node.domain, node.op_type, node.overload


def copy_of(message: Copied) -> Copied:
    duplicate = type(message)()
    duplicate.CopyFrom(message)
    return duplicate


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of a node's attribute, or `default` if it is absent or is a reference.

    The attribute must be known to be short, since a long list is only a stub.
    """
    for candidate in node.attribute:
        if candidate.name == name and not candidate.ref_attr_name:
            return helper.get_attribute_value(candidate)
    return default


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """Yield the graphs in a node's own attributes, but not those nested within them."""
    for candidate in node.attribute:
        if candidate.HasField("g"):
            yield candidate.g
        yield from candidate.graphs


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes and, at every depth, those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_subgraphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in all_nodes(nodes):
        yield from subgraphs(node)


def all_tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    """Yield the dense tensors that the nodes hold, at every depth."""
    for node in all_nodes(nodes):
        for candidate in node.attribute:
            if candidate.HasField("t"):
                yield candidate.t
            yield from candidate.tensors
        for graph in subgraphs(node):
            yield from graph.initializer


def defined_names(graph: GraphProto) -> set[str]:
    """Return the names of a graph's own inputs, weights and node outputs."""
    names = {value.name for value in graph.input}
    names.update(map(weight_name, graph.initializer), map(weight_name, graph.sparse_initializer))
    names.update(name for node in graph.node for name in node.output)
    return names - {""}


def names_read(node: NodeProto) -> tuple[str, ...]:
    """Return a node's inputs, then the outer values that its subgraphs capture, each once."""
    names = dict.fromkeys(node.input)
    for graph in subgraphs(node):
        own = defined_names(graph)
        used = [name for inner in graph.node for name in names_read(inner)]
        used += [value.name for value in graph.output]
        names.update((name, None) for name in used if name not in own)
    names.pop("", None)
    return tuple(names)


def rename(
    node: NodeProto, names: Mapping[str, str], fresh: Callable[[str], str] | None = None
) -> None:
    """Rename, in place, the values that a node and its subgraphs read and write.

    A value that a subgraph defines gets a name from `fresh`. Without `fresh`, it is renamed only if
    it would hide one of the new names.
    """
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
    for spec in (spec for placed in node.device_configurations for spec in placed.sharding_spec):
        spec.tensor_name = names.get(spec.tensor_name, spec.tensor_name)
    for graph in subgraphs(node):
        hiding, visible = set(names.values()), dict(names)
        for name in sorted(defined_names(graph)):
            visible.pop(name, None)
            if fresh or name in hiding:
                visible[name] = fresh(name) if fresh else f"{name}/inner"
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = visible.get(value.name, value.name)
        for tensor in (*graph.initializer, *sparse):
            tensor.name = visible.get(tensor.name, tensor.name)
        for inner in graph.node:
            rename(inner, visible, fresh)


def _is_a_constant(node: NodeProto) -> bool:
    return node.op_type == "Constant" and not standard(node.domain) and len(node.attribute) == 1


def dense_constant(node: NodeProto) -> TensorProto | None:
    """Return the tensor of a Constant node that holds one."""
    if not _is_a_constant(node):
        return None
    return node.attribute[0].t if node.attribute[0].HasField("t") else None


def bind_attributes(
    nodes: Iterable[NodeProto], call: NodeProto, function: FunctionProto, store: Store
) -> None:
    """In a copy of a function's body, replace references to attributes with a call's values."""
    given = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    for node in list(all_nodes(nodes)):
        for index, each in reversed(list(enumerate(node.attribute))):
            if each.ref_attr_name in given:
                name = each.name
                each.CopyFrom(loaded(given[each.ref_attr_name], store))
                each.name = name
            elif each.ref_attr_name:
                del node.attribute[index]


def constant_value(node: NodeProto) -> Weight | None:
    """Return a Constant node's value as a tensor, unless it is text or a long list."""
    if not _is_a_constant(node):
        return None
    held = node.attribute[0]
    if held.name in ("value", "sparse_value"):
        return held.t if held.name == "value" else held.sparse_tensor
    if held.name not in (
        "value_int",
        "value_ints",
        "value_float",
        "value_floats",
    ) or list_has_marker(held):
        return None
    number = np.int64 if "int" in held.name else np.float32
    return numpy_helper.from_array(np.array(helper.get_attribute_value(held), number))


def every_node(model: Model) -> Iterator[NodeProto]:
    """Yield the nodes of a model's graph, its subgraphs and its functions."""
    yield from all_nodes(item.proto for item in model.nodes)
    for function in model.functions:
        yield from all_nodes(function.proto.node)


def fresh_name(name: str, taken: set[str]) -> str:
    """Add underscores to a name until it is not `taken`, and take it."""
    while name in taken:
        name += "_"
    taken.add(name)
    return name
