"""Working out the type of every value, from a model's inputs through each node in order.

One pass follows subgraphs and calls of local functions. It also computes the elements of small
tensors, since a Reshape's output shape depends on the elements of its second operand.

The pass has three uses, which differ in how they treat what is uncertain. Each is a subclass:
`graph/types` keeps what holds for every feed, `graph/shapes` guesses sizes for estimates, and
`roles/sizes` follows trial sizes to see which axes are linked.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, ValueInfoProto

from ..files.model import (
    Weight,
    attribute,
    bind_attributes,
    called_id,
    constant_value,
    copy_of,
    defined_names,
    names_read,
    rename,
    standard,
    subgraphs,
    weight_name,
)
from .arithmetic import (
    OPERATORS,
    Array,
    Known,
    Operation,
    evaluate,
    is_evaluable,
    measure,
    opsets_of,
)
from .flow import Flow
from .inference import Inference, Types
from .operators import SHAPE_READERS, is_standard
from .shape_rules import by_our_rules
from .value_type import ValueType, value_type

Found = tuple[ValueType | None, Array | None]
"""A value's type, and its elements if it is small."""

_NOTHING: Found = None, None
_SHAPED_BY_ELEMENTS = {
    *("AffineGrid", "BlackmanWindow", "CenterCropPad", "Col2Im", "ConstantOfShape", "DFT"),
    *("Compress", "Expand", "HammingWindow", "HannWindow", "MaxUnpool", "MelWeightMatrix"),
    *("OneHot", "Pad", "Range"),
    *("Reshape", "Resize", "Slice", "Split", "SplitToSequence", "Squeeze", "STFT", "Tile"),
    *("TopK", "Unsqueeze", "Upsample", "GroupQueryAttention", "If", "Loop"),
}
"""The operators, besides the reductions, whose output shapes depend on an operand's elements."""


class Propagation(ABC):
    """One pass over a model. The abstract methods say how to treat what is uncertain."""

    def __init__(self, flow: Flow, inference: Inference) -> None:
        self._flow, self._inference = flow, inference
        self._seen: dict[Hashable, Sequence[Found]] = {}

    @abstractmethod
    def believe(self, operation: Operation, inferred: ValueType) -> ValueType:
        """Return what to keep of a type that onnx inferred of a standard operator."""

    @abstractmethod
    def complete(
        self, known: Known, node: NodeProto, name: str, typed: ValueType | None
    ) -> ValueType | None:
        """Return the type of a node's output, given what was inferred of it."""

    @abstractmethod
    def either(self, first: ValueType, second: ValueType) -> ValueType:
        """Return the type of a value that comes from one of two branches."""

    @abstractmethod
    def loop_state(self, before: ValueType, after: ValueType) -> ValueType:
        """Return the type of a Loop's state, given its types before and after one iteration."""

    @abstractmethod
    def iterations(self, most: int | None, unconditional: bool) -> int | None:
        """Return how often a Loop runs, given its trip count and whether it cannot stop early."""

    def run(self, inputs: Mapping[str, ValueType]) -> dict[str, ValueType]:
        """Return the types of the main graph's values, given those of the model's inputs."""
        flow, header = self._flow, self._flow.model.header
        known = Known(
            opsets_of(header.opset_import), [*header.graph.value_info, *header.graph.output]
        )
        for name, weight in flow.weights.items():
            known.set_tensor(name, weight.proto)
        for name in (*flow.inputs, *flow.overridable):
            known.set(name, inputs.get(name))
        for index in flow.order:
            self._visit(known, flow.nodes[index], flow.reads[index])
        return known.types

    def _visit(self, known: Known, node: NodeProto, reads: Sequence[str]) -> None:
        """Add a node's outputs to what is `known` of its graph."""
        op, outputs = node.op_type, node.output[:]
        if op == "Constant" and outputs and (tensor := constant_value(node)) is not None:
            known.set_tensor(outputs[0], tensor)
            return
        found = self._outputs(known, node, reads)
        for name, (inferred, value) in zip(outputs, found, strict=False):
            if name and (typed := self.complete(known, node, name, inferred)):
                if value is None and (op in OPERATORS or op in SHAPE_READERS):
                    value = _computed(known, node, outputs.index(name), typed)
                known.set(name, typed, value)

    def _outputs(self, known: Known, node: NodeProto, reads: Sequence[str]) -> Sequence[Found]:
        """Return the type of each of a node's outputs, and its elements if they are found.

        Layers repeat, so the result is cached for nodes that are alike.
        """
        op, functions = node.op_type, self._flow.functions.items
        function = functions.get(called_id(node)) if functions else None
        values = {}
        if function or op in _SHAPED_BY_ELEMENTS or op.startswith("Reduce"):
            values = {name: value for name in reads if (value := known.value(name)) is not None}
        key = function, _signature(known, node, reads, values)
        if key not in self._seen:
            if function:
                found = self._call(known, node, function.proto)
            elif op == "If" and len(list(subgraphs(node))) == 2:
                found = self._if(known, node)
            elif op == "Loop" and isinstance(body := attribute(node, "body"), GraphProto):
                found = self._loop(known, node, body)
            elif op == "Scan" and known.opsets.get("", 0) > 8 and (body := attribute(node, "body")):
                found = self._scan(known, node, body)
            else:
                types = {name: known.types.get(name) for name in reads}
                operation = Operation(node, known.opsets, types, values)
                found = [(typed, None) for typed in self.infer(operation)]
            # A malformed node may name more outputs than its function or its subgraph gives.
            self._seen[key] = [*found, *[_NOTHING] * len(node.output)]
        return self._seen[key]

    def infer(self, operation: Operation) -> Types:
        """Return the output types of an operator that is neither a call nor control flow."""
        node, opsets, types, _ = operation
        if is_standard(node.domain, node.op_type):
            found = self._inference.by_onnx(node, opsets, types, operation.whole_values)
            found = [typed and self.believe(operation, typed) for typed in found]
        else:
            found = self._inference.by_onnxruntime(node, opsets, types)
        return by_our_rules(operation, found)

    def _call(self, outer: Known, call: NodeProto, function: FunctionProto) -> list[Found]:
        """Pass over a function's body, with the call's operands and attributes in place."""
        known = Known({**outer.opsets, **opsets_of(function.opset_import)}, function.value_info)
        for formal, actual in zip(function.input, call.input, strict=False):
            known.set(formal, outer.types.get(actual), outer.value(actual))
        given = {
            formal for formal, actual in zip(function.input, call.input, strict=False) if actual
        }
        omitted = dict.fromkeys(set(function.input) - given, "")
        body = [copy_of(node) for node in function.node]
        bind_attributes(body, call, function, self._flow.model.store)
        for node in body:
            rename(node, omitted)
            self._visit(known, node, names_read(node))
        return [(known.types.get(name), known.value(name)) for name in function.output]

    def _subgraph(
        self, outer: Known, node: NodeProto, graph: GraphProto, inputs: Sequence[Found] = ()
    ) -> list[Found]:
        """Pass over a node's subgraph, which also sees the `outer` values."""
        known, own = Known(outer.opsets, [*graph.value_info, *graph.output]), defined_names(graph)
        for name in set(names_read(node)) - own:
            known.set(name, outer.types.get(name), outer.value(name))
        weights: list[Weight] = [*graph.initializer, *graph.sparse_initializer]
        for weight in weights:
            known.set_tensor(weight_name(weight), weight)
        for value, given in zip(graph.input, inputs, strict=False):
            known.set(value.name, *given)
        for inner in graph.node:
            self._visit(known, inner, names_read(inner))
        return [(known.types.get(value.name), known.value(value.name)) for value in graph.output]

    def _if(self, known: Known, node: NodeProto) -> list[Found]:
        """Follow the branch that a known condition takes, or else combine the types of both."""
        then, otherwise = attribute(node, "then_branch"), attribute(node, "else_branch")
        if not (node.input and then and otherwise):
            return []
        if (condition := known.value(node.input[0])) is not None and condition.size == 1:
            return self._subgraph(known, node, then if condition.item() else otherwise)
        first, second = self._subgraph(known, node, then), self._subgraph(known, node, otherwise)
        return [
            (self.either(one, other) if one and other else None, None)
            for (one, _), (other, _) in zip(first, second, strict=False)
        ]

    def _loop(self, known: Known, node: NodeProto, body: GraphProto) -> list[Found]:
        """Pass over a Loop's body until the types of its state stop changing.

        The body reads the iteration's number, a condition and the state. It gives the next
        condition, the next state, and the scan outputs that the Loop stacks.
        """
        # onnxruntime gives the number and the condition the ranks that the body declares.
        declared_types = (value_type(value.type) for value in body.input)
        number, condition = next(declared_types, None), next(declared_types, None)
        true = np.ones([1] * len(condition.dims or ()) if condition else [], bool)
        state = [known.types.get(name) for name in node.input[2:]]
        while True:
            given: list[Found] = [(number, None), (condition, true)]
            outputs = self._subgraph(known, node, body, given + [(typed, None) for typed in state])
            made = [typed for typed, _ in outputs[1:]]
            next_state = [
                self.loop_state(before, after) if before and after else None
                for before, after in zip(state, made, strict=False)
            ]
            if next_state == state:
                break
            state = next_state
        iterations = self._iterations_of(known, node, outputs[0][1] if outputs else None)
        scanned = zip(made[len(state) :], body.output[1 + len(state) :], strict=True)
        stacked = [_stacked(each, declared, iterations) for each, declared in scanned]
        return [(typed, None) for typed in (*state, *stacked)]

    def _scan(self, known: Known, node: NodeProto, body: GraphProto) -> list[Found]:
        """Pass over a Scan's body once. Its state keeps one shape, and each input gives a slice."""
        types = [known.types.get(name) for name in node.input]
        states, length = len(types) - attribute(node, "num_scan_inputs", 0), None
        axes = [*attribute(node, "scan_input_axes", ()), *[0] * len(types)]
        for k, typed in enumerate(types[states:], states):
            if typed and typed.dims:
                dims = list(typed.dims)
                length = dims.pop(axes[k - states] % len(dims))
                types[k] = typed._replace(dims=tuple(dims))
        made = [typed for typed, _ in self._subgraph(known, node, body, [(t, None) for t in types])]
        axes = [*attribute(node, "scan_output_axes", ()), *[0] * len(made)]
        for k, typed in enumerate(made[states:], states):
            if typed and typed.dims is not None:
                place = axes[k - states] % (len(typed.dims) + 1)
                made[k] = typed._replace(dims=(*typed.dims[:place], length, *typed.dims[place:]))
        return [(typed, None) for typed in (*types[:states], *made[states:])]

    def _iterations_of(self, known: Known, loop: NodeProto, goes_on: Array | None) -> int | None:
        """Return how often a Loop runs, if that is known.

        `goes_on` is the condition that its body gives for the next iteration.
        """
        trip_count, first_condition, *_ = *loop.input, "", ""
        if (most := known.value(trip_count)) is None or most.size != 1:
            return None
        starts = not first_condition or _is_true(known.value(first_condition))
        return self.iterations(most.item(), unconditional=starts and _is_true(goes_on))


def _signature(
    known: Known, node: NodeProto, reads: Sequence[str], values: Mapping[str, Array]
) -> Hashable:
    """Return all that a node's output types depend on, so that equal nodes have equal keys."""
    operands, types = node.input[:], known.types
    key: list[Hashable] = [node.domain, node.op_type, known.opsets.get(node.domain)]
    if node.attribute:
        key += [each.SerializeToString() for each in node.attribute]
        if any(True for _ in subgraphs(node)):  # which read outer values by name
            operands += reads
            key += operands
    if values:
        key += [tuple(values[name].flat) if name in values else None for name in operands]
    key += [name and types.get(name) for name in operands]
    return (*key, *map(bool, node.output[:]))


def _is_true(condition: Array | None) -> bool:
    return condition is not None and bool(condition.all())


def _stacked(
    each: ValueType | None, declared: ValueInfoProto, iterations: int | None
) -> ValueType | None:
    """Return the type of a scan output, given its type in `each` iteration.

    If the Loop may not run at all, only what the body also declares is kept, since onnxruntime then
    gives an empty tensor of the declared shape.
    """
    if each and each.dims is not None and isinstance(iterations, int) and iterations > 0:
        return each._replace(dims=(iterations, *each.dims))
    stated = value_type(declared.type)
    if not (each and stated and each.dims is not None and stated.dims is not None):
        return each and each.element_only()
    dims = each.common(stated).dims
    return each._replace(dims=None if dims is None else (None, *dims))


def _computed(known: Known, node: NodeProto, output: int, typed: ValueType) -> Array | None:
    """Return the elements of a node's output, if it is part of the model's shape arithmetic."""
    if not is_evaluable(typed) or standard(node.domain) or not (inputs := node.input[:]):
        return None
    if node.op_type in SHAPE_READERS:
        measured = known.types.get(inputs[0])
        value = None if measured is None or measured.dims is None else measure(node, measured.dims)
    elif any(map(known.may_know, inputs)):
        operands = [known.value(name) for name in inputs]
        unknown = any(name and x is None for name, x in zip(inputs, operands, strict=True))
        value = None if unknown else evaluate(node, operands, output)
    else:
        return None
    fits = value is not None and value.shape == typed.dims and value.dtype.kind in "biufO"
    return value if fits else None
