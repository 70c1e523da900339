"""The shape of every tensor at given input shapes, found without running the model.

These are estimates for costs, and are never declared in a part. A size that depends on the data,
such as the length of synthesised speech, is taken to be `UNKNOWN_SIZE`.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from onnx import NodeProto, numpy_helper

from ..model.walk import attribute
from . import arithmetic
from .arithmetic import Array
from .flow import Flow
from .inference import Inference
from .operators import SHAPE_READERS, is_standard
from .value_type import ValueType

Shape = tuple[int, ...]

UNKNOWN_SIZE = 64
_FOLLOWED_ELEMENTS = 64


def estimate_shapes(
    flow: Flow, inference: Inference, types: Mapping[str, ValueType], fed: Mapping[str, Shape]
) -> dict[str, Shape]:
    return _Estimator(flow, inference, types, fed).walk()


class _Estimator:
    """Walks a model's nodes, following shapes and the small values that make them."""

    def __init__(
        self,
        flow: Flow,
        inference: Inference,
        types: Mapping[str, ValueType],
        fed: Mapping[str, Shape],
    ) -> None:
        self._flow, self._inference, self._types = flow, inference, types
        self._values: dict[str, Array | None] = {}
        self._inferred: dict[object, list[Shape]] = {}
        symbols = {
            dim: size
            for name, shape in fed.items()
            for dim, size in zip((name in types and types[name].dims) or (), shape, strict=False)
            if isinstance(dim, str)
        }
        resolved = {typed: _resolve(typed, symbols) for typed in set(types.values())}
        self._shapes = {
            name: shape for name, typed in types.items() if (shape := resolved[typed]) is not None
        }
        self._shapes |= {name: tuple(item.proto.dims) for name, item in flow.weights.items()}
        self._shapes |= fed

    def walk(self) -> dict[str, Shape]:
        flow, shapes = self._flow, self._shapes
        if shapes.keys() >= flow.producer.keys():
            return shapes
        for index in flow.order:
            writes = flow.writes[index]
            if not all(name in shapes for name in writes):
                for name, shape in zip(writes, self._output_shapes(index), strict=True):
                    shapes.setdefault(name, shape)
            if len(writes) == 1 and math.prod(shapes[writes[0]]) <= _FOLLOWED_ELEMENTS:
                self._follow_value(flow.nodes[index], writes[0])
        return shapes

    def _value(self, name: str) -> Array | None:
        if name not in self._values:
            self._values[name] = None
            tensor = self._inference.known_tensor(name)
            if tensor is not None and math.prod(tensor.dims) <= _FOLLOWED_ELEMENTS:
                with suppress(ValueError, TypeError, KeyError):
                    self._values[name] = numpy_helper.to_array(tensor)
        return self._values[name]

    def _follow_value(self, node: NodeProto, output: str) -> None:
        if node.op_type in SHAPE_READERS and node.input:
            shape = self._shapes.get(node.input[0], ())
            part = shape[attribute(node, "start", 0) : attribute(node, "end")]
            if math.prod(shape) < 2**63:
                result = part if node.op_type == "Shape" else math.prod(shape)
                self._values[output] = np.array(result, np.int64)
        elif node.op_type in arithmetic.OPERATORS:
            operands = [self._value(name) if name else None for name in node.input]
            if sum(value is None for value in operands) == node.input[:].count(""):
                self._values[output] = arithmetic.evaluate(node, operands)

    def _output_shapes(self, index: int) -> list[Shape]:
        """Layers repeat, so inference is asked once for each operator and set of operands."""
        flow, node = self._flow, self._flow.nodes[index]
        if index in flow.control_flow or flow.model.nodes[index].size > 1 << 14:
            return self._infer(index)
        operands = [
            (self._shapes.get(name), None if value is None else value.tobytes())
            for name, value in ((name, self._value(name)) for name in node.input)
        ]
        attributes = [each.SerializeToString() for each in node.attribute]
        outputs = [name and self._types.get(name) for name in node.output]
        key = (node.op_type, node.domain, *attributes, *operands, *outputs)
        if key not in self._inferred:
            self._inferred[key] = self._infer(index)
        return self._inferred[key]

    def _infer(self, index: int) -> list[Shape]:
        flow, node = self._flow, self._flow.nodes[index]
        found: dict[str, ValueType] = {}
        known = is_standard(node.domain, node.op_type) or flow.functions.called_by(node)
        if known and all(name in self._types for name in flow.reads[index]):
            inputs = {
                name: self._types[name]._replace(dims=self._shapes.get(name))
                for name in flow.reads[index]
            }
            values = [
                numpy_helper.from_array(value, name)
                for name in inputs
                if (value := self._value(name)) is not None
            ]
            sketch = self._inference.sketch(index)
            found = self._inference.types_in(self._inference.one_node(sketch, inputs, values))
        return [self._complete(node, name, found.get(name)) for name in flow.writes[index]]

    def _complete(self, node: NodeProto, name: str, found: ValueType | None) -> Shape:
        """Fill what inference left open from the operator's rule, or else with a guess."""
        operands = [self._shapes.get(read, ()) for read in node.input] or [()]
        guess = _by_rule(node, list(node.output).index(name), operands)
        dims = next(
            (t.dims for t in (found, self._types.get(name)) if t and t.dims is not None), guess
        )
        if len(guess) != len(dims):
            guess = (*guess[:1], *[UNKNOWN_SIZE] * len(dims))
        return tuple(d if isinstance(d, int) else g for d, g in zip(dims, guess, strict=False))


def _resolve(typed: ValueType, symbols: Mapping[str, int]) -> Shape | None:
    if typed.dims is None or not all(isinstance(d, int) or d in symbols for d in typed.dims):
        return None
    return tuple(symbols[dim] if isinstance(dim, str) else dim or 0 for dim in typed.dims)


def _by_rule(node: NodeProto, output: int, operands: list[Shape]) -> Shape:
    """The shapes of operators that onnx does not know; most keep that of their first input."""
    first, second, *_ = (*operands, ())
    match node.op_type:
        case "MatMulNBits" | "MatMulBnb4":
            return (*first[:-1], attribute(node, "N", UNKNOWN_SIZE))
        case "FusedMatMul" | "FusedGemm" | "DynamicQuantizeMatMul" | "MatMulIntegerToFloat":
            columns = second[-2:-1] if attribute(node, "transB") else second[-1:]
            return (*first[:-1], *columns)
        case "QGemm" if len(operands) > 3:
            return (
                *first[:-1],
                *(operands[3][:1] if attribute(node, "transB") else operands[3][1:]),
            )
        case "GatherBlockQuantized":
            return (*second, *first[1:])
        case "EmbedLayerNormalization" if len(operands) > 2:
            return first[:1] if output == 1 else (*first, *operands[2][-1:])
        case "GroupQueryAttention" if len(first) == 3 and len(operands) > 3:
            if output and len(past := operands[3]) == 4:
                return (*past[:2], past[2] + first[1], past[3])
            heads = attribute(node, "num_heads", 1)
            packed = 0 if second else 2 * attribute(node, "kv_num_heads", 0)
            return (*first[:2], first[2] * heads // max(heads + packed, 1))
        case "DynamicQuantizeLSTM" if len(first) == 3:
            state = (*second[:1], first[1], attribute(node, "hidden_size", UNKNOWN_SIZE))
            return state if output else (first[0], *state)
        case "Range":
            return (UNKNOWN_SIZE,)
    return first
