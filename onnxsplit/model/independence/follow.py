"""One pass through a graph, which applies each operator's rule and denies what has none."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, TensorProto

from ..files.model import (
    Weight,
    bind_attributes,
    called_id,
    constant_value,
    copy_of,
    names_read,
    rename,
    standard,
    weight_name,
)
from ..files.store import to_array
from ..graph import arithmetic
from ..graph.arithmetic import opsets_of
from ..graph.flow import Flow
from ..graph.operators import is_random
from ..graph.value_type import ValueType
from . import elementwise, fused, indexing, layers, reshaping
from .pieces import EITHER, UNBOUNDED, ZERO, Interval, Pieces, Slots, hull, varies
from .symbolic import (
    Array,
    Node,
    NotShown,
    Shape,
    Tensor,
    are_alike,
    compact,
    free_factors,
    is_followed,
    static_shape,
)

Tensors = MutableMapping[str, Tensor]

_RULES = elementwise.RULES | fused.RULES | indexing.RULES | layers.RULES | reshaping.RULES
_LARGEST_TABLE, _LARGEST_MEASURED = 1 << 26, 1 << 16
"""The most elements of a constant that is loaded to be sliced, and to find its bounds."""
_GIVE_BOOLS = {
    *("And", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual", "Not"),
    *("Or", "Xor"),
}
_KEEP_THE_TYPE = {*reshaping.RULES, *indexing.RULES, "Identity"} - {"OneHot", "Shape", "Size"}
_MALFORMED = (ArithmeticError, IndexError, KeyError, RecursionError, TypeError, ValueError)


class Follower:
    """A pass for one way of running in pieces."""

    def __init__(
        self, flow: Flow, pieces: Pieces, types: Callable[[], Mapping[str, ValueType]]
    ) -> None:
        """`types` gives the sizes that hold for every feed. It is slow, and called only at need."""
        self._flow, self._pieces, self._types = flow, pieces, types
        self._extended: dict[str, set[int]] = {}
        self._scopes = 0

    def follow(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """Return all tensors of the main graph, given its inputs."""
        flow = self._flow
        tensors = {name: self._weight(item.proto, name) for name, item in flow.weights.items()}
        tensors |= inputs
        opset = opsets_of(flow.model.header.opset_import).get("", 0)
        self._visit_all((flow.nodes[k] for k in flow.order), tensors, opset, "")
        return tensors

    def _weight(self, weight: Weight, name: str) -> Tensor:
        tensor = Tensor(static_shape(weight.dims), name=name)
        if isinstance(weight, TensorProto) and weight.data_type != TensorProto.STRING:
            tensor.is_bool = weight.data_type == TensorProto.BOOL
            _make_constant(tensor, lambda: to_array(weight, self._flow.model.store))
        return tensor

    def _visit_all(
        self, nodes: Iterable[NodeProto], tensors: Tensors, opset: int, scope: str
    ) -> None:
        for proto in nodes:
            for name, tensor in zip(
                proto.output, self._visit(proto, tensors, opset, scope), strict=False
            ):
                tensors[name] = replace(tensor, name=f"{scope}{name}") if tensor.name else tensor
                tensors[name].name = f"{scope}{name}"

    def _visit(
        self, proto: NodeProto, tensors: Tensors, opset: int, scope: str
    ) -> Sequence[Tensor]:
        if (weight := constant_value(proto)) is not None:
            return [self._weight(weight, "")]
        operands = [tensors[name] if name else None for name in proto.input]
        node = Node(proto, operands, self._pieces, opset, self._extended, scope)
        domain, count = standard(proto.domain), len(proto.output)
        try:
            if function := self._flow.functions.items.get(called_id(proto)):
                return self._call(node, function.proto)
            if (domain, proto.op_type) == ("", "If"):
                return self._branches(node, tensors)
            rule = _RULES.get(f"{domain}.{proto.op_type}" if domain else proto.op_type)
            if rule is None or is_random(proto):
                raise NotShown("draws random numbers" if is_random(proto) else "has no rule")
            made = rule(node)
            results = [replace(made) for _ in range(count)] if isinstance(made, Tensor) else [*made]
            results += [
                Tensor(None, f"{node.label} has outputs with no rule") for _ in range(count)
            ]
            inherited = _inherited_fault(node)
            return [self._settled(node, results[k], k, inherited) for k in range(count)]
        except NotShown as cause:
            return self._unknown(node, tensors, str(cause))
        except _MALFORMED:
            return self._unknown(node, tensors, "has operands that its rule does not expect")

    def _unknown(self, node: Node, tensors: Tensors, cause: str) -> list[Tensor]:
        """Return the outputs of a node with no rule, which are aligned if nothing in it varies."""
        read = [tensors[name] for name in names_read(node.proto) if name]
        fault = next((_as_read_by(node, x) for x in read if x.fault), "")
        is_steady = not any(x.is_followed or x.is_last for x in read)
        if fault or not (is_steady and self._flow.functions.is_pure(node.proto)):
            return [Tensor(None, fault or f"{node.label} {cause}") for _ in node.proto.output]
        return [Tensor(self._inferred(node, k, None)) for k in range(len(node.proto.output))]

    def _inferred(self, node: Node, output: int, shape: Shape | None) -> Shape | None:
        """Return a shape with the sizes that type inference knows, where the rule did not."""
        typed = None if node.scope else self._types().get(node.proto.output[output])
        if not typed or typed.dims is None or (shape is not None and len(shape) != len(typed.dims)):
            return shape
        axes = shape or [node.unknown_axis((output, k)) for k in range(len(typed.dims))]
        return tuple(
            self._pieces.axis_of(dim) if isinstance(dim, int) and not is_followed(axis) else axis
            for dim, axis in zip(typed.dims, axes, strict=True)
        )

    def _settled(self, node: Node, result: Tensor, output: int, inherited: str) -> Tensor:
        """Complete what a rule gave: whether it is spoilt, a constant, or of the last token.

        A result is spoilt with its operands, unless its value is known without them: as a constant,
        as steady formulas, or as one number for each kind of slot. So all three must be true of
        every run, also where the result is spoilt.
        """
        pieces, operands = self._pieces, [node.operand(place) for place in node.places]
        result.fault = inherited or result.fault or node.fault
        result.is_last |= any(node.operand(place).is_last for place in node.as_data)
        result.is_bool = _is_bool(node)
        if node.needs_inference and not result.fault and result.formulas is None:
            result.shape = self._inferred(node, output, result.shape)
        if result.shape is None:
            return result
        free = free_factors(result.shape)
        if not free and self._is_constant(node, result, output, operands):
            result.fault, result.formulas = "", None
            return result
        followed = [factor for factor in free if varies(factor)]
        if len(set(followed)) < len(followed):
            result.fault = result.fault or f"{node.label} pairs each row or token with every other"
            result.formulas = None
        elif result.is_last and followed:
            result.fault = result.fault or f"{node.label} hands the last token to the others"
        elif (formulas := result.formulas) is not None:
            is_steady = all(map(pieces.is_steady, formulas.flat))
            result.fault = "" if is_steady else f"{node.label} gives a length or a position"
            result.bounds = cache(
                lambda slots: hull(pieces.bounds(x, slots) for x in [*formulas.flat] or [0])
            )
        elif result.fault and all(result.bounds(slots).is_point for slots in pieces.regions):
            result.fault = ""  # whatever it was made of, each kind of slot has just one value
        return result

    def _is_constant(
        self, node: Node, result: Tensor, output: int, operands: Sequence[Tensor]
    ) -> bool:
        """Give a result its constant value if it has one, to be computed when it is needed."""
        formulas, shape = result.formulas, compact(result.axes)
        if (
            node.op in arithmetic.OPERATORS
            and all(x.constant for x in operands)
            and not node.proto.domain
        ):

            def evaluate() -> Array | None:
                given = [x.constant() if x and x.constant else None for x in node.operands]
                if any(given[place] is None for place in node.places):
                    return None
                array = arithmetic.evaluate(node.proto, given, output)
                return array if array is not None and array.shape == shape else None

            _make_constant(result, evaluate)
        elif formulas is not None and all(isinstance(size, int) for size in formulas.flat):
            array = formulas.astype(bool if result.is_bool else np.int64)
            _make_constant(result, lambda: array)
        return result.constant is not None

    def _call(self, node: Node, function: FunctionProto) -> list[Tensor]:
        given = zip(function.input, node.operands, strict=False)
        tensors = {name: operand for name, operand in given if operand}
        body = [copy_of(each) for each in function.node]
        bind_attributes(body, node.proto, function, self._flow.model.store)
        for each in body:
            rename(each, dict.fromkeys(set(function.input) - tensors.keys(), ""))
        opset = opsets_of(function.opset_import).get("", node.opset)
        self._visit_all(body, tensors, opset, self._new_scope())
        return [tensors[name] for name in function.output]

    def _branches(self, node: Node, outer: Tensors) -> list[Tensor]:
        """Follow the branch that an If always takes, or else both, if all pieces take the same."""
        condition = node.operand(0)
        low, high = condition.bounds(Slots.ALL) if not condition.is_followed else EITHER
        graphs = node.attribute("then_branch"), node.attribute("else_branch")
        if low > 0 or Interval(low, high) == ZERO:
            return self._subgraph(graphs[low <= 0], outer, node.opset)
        if condition.fault or condition.is_followed or condition.is_last:
            raise NotShown("branches on the rows or the tokens")
        both = zip(*(self._subgraph(graph, outer, node.opset) for graph in graphs), strict=True)
        unread = [not node.scope and name not in self._flow.readers for name in node.proto.output]
        return [_either(node, k, one, other, unread[k]) for k, (one, other) in enumerate(both)]

    def _subgraph(self, graph: GraphProto, outer: Tensors, opset: int) -> list[Tensor]:
        scope = self._new_scope()
        weights: list[Weight] = [*graph.initializer, *graph.sparse_initializer]
        own = {
            (name := weight_name(each)): self._weight(each, f"{scope}{name}") for each in weights
        }
        tensors = ChainMap(own, outer)
        self._visit_all(graph.node, tensors, opset, scope)
        return [tensors[value.name] for value in graph.output]

    def _new_scope(self) -> str:
        self._scopes += 1
        return f"{self._scopes}:"


def _make_constant(tensor: Tensor, load: Callable[[], Array | None]) -> None:
    size, loosely = math.prod(compact(tensor.axes)), tensor.bounds

    @cache
    def constant() -> Array | None:
        array = load() if size <= _LARGEST_TABLE else None
        is_usual = array is None or array.dtype.kind in "biuf"
        return array if is_usual else array.astype(np.float32)  # type: ignore[union-attr]

    @cache
    def bounds(slots: Slots) -> Interval:
        if not 0 < size <= _LARGEST_MEASURED:
            return EITHER if tensor.is_bool else UNBOUNDED
        if (array := constant()) is None:
            return loosely(slots)
        return (
            Interval(float(array.min()), float(array.max()))
            if (array == array).all()
            else UNBOUNDED
        )

    tensor.constant, tensor.bounds = constant, bounds


def _inherited_fault(node: Node) -> str:
    """Return the fault of the first operand that is spoilt, or is a weight with a followed axis."""
    for place in (place for place in node.places if place not in node.as_shape):
        operand = node.operand(place)
        if operand.fault:
            return _as_read_by(node, operand)
        if place not in node.as_data and (operand.is_followed or operand.is_last):
            node.spoil(f"takes rows or tokens in its input {place}")
    return ""


def _as_read_by(node: Node, spoilt: Tensor) -> str:
    """Return an operand's fault. For a length, blame the node that takes it for data."""
    is_a_length = spoilt.formulas is not None
    return f"{node.label} computes with a length or a position" if is_a_length else spoilt.fault


def _is_bool(node: Node) -> bool:
    if node.op in ("Cast", "CastLike", "Where"):
        like = node.op != "Cast" and node.operand(1).is_bool
        return like or node.attribute("to") == TensorProto.BOOL
    if node.op == "ConstantOfShape":
        return getattr(node.attribute("value"), "data_type", None) == TensorProto.BOOL
    return node.op in _GIVE_BOOLS or (node.op in _KEEP_THE_TYPE and node.operand(0).is_bool)


def _either(node: Node, output: int, first: Tensor, second: Tensor, is_unread: bool) -> Tensor:
    """Return what is known of a tensor that comes from one of two branches.

    A merged decoder gives an output with no rows for "unchanged", which joins as any rows do.
    """
    for empty, other in (first, second), (second, first):
        rows, *rest = other.shape or [()]
        has_rows = rows == (node.pieces.rows,) and not any(map(is_followed, rest))
        if is_unread and has_rows and empty.constant and empty.sizes[:1] == [0]:
            return other
    fault, is_last = first.fault or second.fault, first.is_last or second.is_last
    result = Tensor(None, fault, is_last=is_last, is_bool=first.is_bool)
    result.bounds = lambda slots: hull([first.bounds(slots), second.bounds(slots)])
    if (
        first.shape is not None
        and second.shape is not None
        and len(first.shape) == len(second.shape)
    ):
        pairs = list(enumerate(zip(first.shape, second.shape, strict=True)))
        if all(are_alike(a, b) or not is_followed(a + b) for _, (a, b) in pairs):
            result.shape = tuple(
                a if are_alike(a, b) else node.unknown_axis((output, k)) for k, (a, b) in pairs
            )
    if result.shape is None and (first.is_followed or second.is_followed):
        result.fault = (
            fault or f"{node.label} has branches that lay out the rows or tokens otherwise"
        )
    return result
