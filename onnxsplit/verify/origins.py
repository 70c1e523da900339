"""Tracing a value back to the node, weight or input that gives it, which is its *origin*.

The trace goes through all that only passes a value on: Identity nodes, calls of local functions,
captures by subgraphs, and the pieces of an opened If.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import NamedTuple

from onnx import AttributeProto, FunctionProto, NodeProto

from ..errors import MAX_NODES
from ..model.files.model import FunctionId, Model, Weight, called_id, standard, weight_name
from ..model.graph.arithmetic import opsets_of
from ..model.graph.flow import Flow

_HANDED_ON = re.compile(r".*/handed_*", re.DOTALL)
"""The names of the values between an opened If's pieces. A match says only where to look."""


class Value(NamedTuple):
    """A name within one body."""

    body: "Body"
    name: str

    @property
    def node(self) -> NodeProto | None:
        found = self.body.producers.get(self.name)
        return None if found is None else self.body.nodes[found]

    @property
    def tensor(self) -> Weight | None:
        """The tensor that it holds, if it is a weight or the output of a Constant node."""
        node = self.node
        if node is None or (standard(node.domain), node.op_type) != ("", "Constant"):
            return self.body.weights.get(self.name)
        held = self.body.attributes_of(node).get("value")
        return held and held.proto.t


class Attribute(NamedTuple):
    """An attribute's value, and the body in which it is written."""

    proto: AttributeProto
    home: "Body"


@dataclass(eq=False)
class Body:
    """A model's graph, a subgraph, or a function's body for one call."""

    model: Model
    functions: Mapping[FunctionId, FunctionProto]
    opsets: Mapping[str, int]
    nodes: Sequence[NodeProto]
    outputs: Sequence[str]
    inputs: Sequence[str] = ()
    weights: Mapping[str, Weight] = field(default_factory=dict)
    outer: "Body | None" = None
    """The body whose values a subgraph may capture."""
    branch: tuple[str, str] | None = None
    """For a branch of an If, the condition's name and which branch it is."""
    arguments: Mapping[str, Value] = field(default_factory=dict)
    call_attributes: Mapping[str, Attribute] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.producers = {name: k for k, node in enumerate(self.nodes) for name in node.output}
        self.own = {*self.producers, *self.inputs, *self.weights}
        self.origins: dict[str, Value] = {}
        """The origin of each name that has been traced."""
        self._inner: dict[Hashable, Body] = {}

    @classmethod
    def of(cls, flow: Flow) -> "Body":
        """Return the body of a model's main graph."""
        return cls(
            flow.model,
            {name: item.proto for name, item in flow.functions.items.items()},
            opsets_of(flow.model.header.opset_import),
            flow.nodes,
            list(flow.declared_outputs),
            [*flow.inputs, *flow.overridable],
            {name: item.proto for name, item in flow.weights.items()},
        )

    def attributes_of(self, node: NodeProto) -> dict[str, Attribute]:
        """Return a node's attributes, with any references to a call's attributes resolved."""
        found = {
            each.name: self.call_attributes.get(each.ref_attr_name)
            if each.ref_attr_name
            else Attribute(each, self)
            for each in node.attribute
        }
        return {name: each for name, each in found.items() if each}

    def subgraphs(self, index: int, name: str) -> list["Body"]:
        """Return the graphs in one attribute of a node."""
        node = self.nodes[index]
        held, home = self.attributes_of(node)[name]
        graphs = [held.g] if held.HasField("g") else held.graphs
        for place, graph in enumerate(graphs):
            if (index, name, place) not in self._inner:
                weights: list[Weight] = [*graph.initializer, *graph.sparse_initializer]
                self._inner[index, name, place] = replace(
                    home,
                    nodes=graph.node,
                    outputs=[value.name for value in graph.output],
                    inputs=[value.name for value in graph.input],
                    weights={weight_name(weight): weight for weight in weights},
                    outer=home,
                    branch=(node.input[0], name) if node.op_type == "If" and home is self else None,
                    arguments={},
                )
        return [self._inner[index, name, place] for place in range(len(graphs))]

    def called(self, index: int) -> "Body":
        """Return the body of the function that a node calls."""
        if index not in self._inner:
            node = self.nodes[index]
            function = self.functions[called_id(node)]
            actuals = zip_longest(function.input, node.input[: len(function.input)], fillvalue="")
            defaults = {each.name: Attribute(each, self) for each in function.attribute_proto}
            self._inner[index] = Body(
                self.model,
                self.functions,
                {**self.opsets, **opsets_of(function.opset_import)},
                function.node,
                function.output,
                arguments={formal: Value(self, actual) for formal, actual in actuals},
                call_attributes=defaults | self.attributes_of(node),
            )
        return self._inner[index]


def origin(value: Value) -> Value | None:
    """Return the origin of a value, or None for an optional input that is left out.

    Raise LookupError if nothing gives the value.
    """
    taken: dict[Value, str] = {}  # within a branch, each If on that condition takes the same side
    passed: list[Value] = []
    for _ in range(MAX_NODES):
        if not value.name:
            return None
        if not taken:  # so that a long row of Identity nodes is walked once
            value = value.body.origins.get(value.name, value)
            passed.append(value)
        if (before := _handed_on_from(value, taken)) is None:
            for body, name in passed:
                body.origins[name] = value
            return value
        value = before
    raise LookupError(f"nothing gives {value.name!r}")


def _handed_on_from(value: Value, taken: dict[Value, str]) -> Value | None:
    """Return the value that `value` only passes on, or None if it is an origin.

    `taken` has the branch that is known to run for each condition. It gains one whenever the trace
    leaves a branch.
    """
    (body, name), node = value, value.node
    if name in body.arguments:
        return body.arguments[name]
    if name not in body.own:
        if body.outer is None:
            raise LookupError(f"nothing gives {name!r}")
        if body.branch:
            taken[Value(body.outer, body.branch[0])] = body.branch[1]
        return Value(body.outer, name)
    if node is None:
        return None
    if called_id(node) in body.functions:
        inner = body.called(body.producers[name])
        return Value(inner, inner.outputs[slot_of(value)])
    if (standard(node.domain), node.op_type) == ("", "Identity"):
        return Value(body, node.input[0])
    side = taken.get(Value(body, node.input[0])) if node.op_type == "If" else None
    if side and _HANDED_ON.fullmatch(str(name)):
        (inner,) = body.subgraphs(body.producers[name], side)
        return Value(inner, inner.outputs[slot_of(value)])
    return None


def slot_of(value: Value) -> int:
    """Return the index of a value among its node's outputs."""
    return list(value.body.nodes[value.body.producers[value.name]].output).index(value.name)
