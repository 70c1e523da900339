"""Replacing some nodes of a model with others."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, OperatorSetIdProto, helper, numpy_helper

from ...model.files.model import (
    Item,
    Model,
    Weight,
    all_subgraphs,
    copy_of,
    defined_names,
    fresh_name,
    function_id,
    is_sparse,
    names_read,
    standard,
    weight_name,
)
from ...model.files.read import make_item


class Editor:
    """A set of pending edits to a model. `finish` gives a new model; the old one is unchanged."""

    def __init__(self, model: Model) -> None:
        self.model, self.store = model, model.store
        self.weights = {weight_name(item.proto): item for item in model.weights}
        self.producers = {name: item for item in model.nodes for name in item.proto.output}
        self.functions = {function_id(item.proto): item.proto for item in model.functions}
        self._header = copy_of(model.header)
        self._inputs = {value.name for value in model.header.graph.input}
        self._replacements: dict[Item[NodeProto], list[Item[NodeProto]]] = {}
        self._taken = {*self.weights, *self.producers, *self._inputs}
        self._taken.update(item.proto.name for item in model.nodes)
        for graph in all_subgraphs(item.proto for item in model.nodes):
            self._taken |= defined_names(graph)

    def fresh(self, name: str) -> str:
        """Reserve and return an unused name: `name`, with underscores added if it is taken."""
        return fresh_name(name, self._taken)

    def is_overridable(self, name: str) -> bool:
        """Tell whether a feed may override the weight `name`, which ONNX allows from IR 4 on."""
        return self._header.ir_version >= 4 and name in self._inputs

    def add_weight(self, weight: Weight) -> str:
        """Add a weight under its own name, and return that name."""
        self.weights[weight_name(weight)] = make_item(weight, self.store)
        return weight_name(weight)

    def add_array(self, name: str, array: NDArray[Any] | np.generic) -> str:
        """Add an array as a weight, and return the fresh name that it gets."""
        return self.add_weight(numpy_helper.from_array(np.asarray(array), self.fresh(name)))

    def node(
        self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any
    ) -> NodeProto:
        """Make a node that is named after its one output. It is not yet added to the model."""
        name = self.fresh(f"{output}/{op_type}")
        return helper.make_node(op_type, inputs, [output], name, **attributes)

    def opset(self, domain: str = "") -> int:
        """Return the version in which the edited model imports a domain, or 0 if it does not."""
        return replace(self.model, header=self._header).opset(domain)

    def import_opset(self, opset: OperatorSetIdProto) -> None:
        """Import an opset, unless the model already has some version of its domain."""
        if not self.opset(standard(opset.domain)):
            self._header.opset_import.append(opset)

    def replace(self, old: Item[NodeProto], new: Iterable[NodeProto]) -> None:
        """Put the nodes `new` in the place of `old`. They may themselves be replaced later."""
        nodes = (_placed_as(old.proto, node) for node in new)
        items = self._replacements[old] = [make_item(node, self.store) for node in nodes]
        self.producers |= {name: item for item in items for name in item.proto.output}

    def finish(self) -> Model:
        """Return the edited model, less the weights and nodes that only replaced nodes needed."""
        nodes = list(self._flattened(self.model.nodes))
        reads = {item: names_read(item.proto) for item in nodes}
        uses = dict.fromkeys((value.name for value in self._header.graph.output), 1)
        for name in (name for names in reads.values() for name in names):
            uses[name] = uses.get(name, 0) + 1
        orphans = [name for old in self._replacements for name in names_read(old.proto)]
        while orphans:
            name = orphans.pop()
            item = self.producers.get(name)
            if name in self.weights and not uses.get(name) and not self.is_overridable(name):
                del self.weights[name]
            elif item in reads and not any(map(uses.get, item.proto.output)):
                for read in reads.pop(item):
                    uses[read] -= 1
                    orphans.append(read)
        return rebuilt(replace(self.model, header=self._header), list(reads), self.weights.values())

    def _flattened(self, items: Iterable[Item[NodeProto]]) -> Iterator[Item[NodeProto]]:
        """Yield the nodes in order, with each replaced one giving way to its replacements."""
        for item in items:
            if item in self._replacements:
                yield from self._flattened(self._replacements[item])
            else:
                yield item


def _placed_as(old: NodeProto, new: NodeProto) -> NodeProto:
    """Return a node in the pipeline stage of the one that it replaces.

    A sharding spec stays only if the node has the tensor that it names.
    """
    if not (old.device_configurations or new.device_configurations):
        return new
    node = copy_of(new)
    if not node.device_configurations:
        node.device_configurations.extend(old.device_configurations)
    for placed in node.device_configurations:
        kept = [s for s in placed.sharding_spec if s.tensor_name in (*node.input, *node.output)]
        del placed.sharding_spec[:]
        placed.sharding_spec.extend(kept)
    return node


def rebuilt(
    model: Model, nodes: Sequence[Item[NodeProto]], weights: Iterable[Item[Weight]]
) -> Model:
    """Return a model with other nodes and weights. A dropped weight is dropped as an input too."""
    # Dense weights come before sparse ones, as they do when a file is read.
    kept = sorted(weights, key=is_sparse)
    gone = {weight_name(w.proto) for w in model.weights} - {weight_name(w.proto) for w in kept}
    header = copy_of(model.header)
    del header.graph.input[:]
    header.graph.input.extend(v for v in model.header.graph.input if v.name not in gone)
    return replace(model, header=header, nodes=nodes, weights=kept)
