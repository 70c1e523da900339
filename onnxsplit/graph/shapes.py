"""Estimating the shape of every tensor at given input shapes, without running the model.

These are estimates for costs, and are never declared in a part, so any evidence will do: the sizes
in the file, and failing those a guess. A size that depends on the data, such as the length of
synthesised speech, is taken to be `UNKNOWN_SIZE`.
"""

import math
from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from .contrib import UNKNOWN_SIZE, likely_shape
from .flow import Flow
from .inference import Inference
from .known import Known
from .operation import Operation
from .propagation import Propagation
from .value_type import Shape, ValueType, combined_dims, value_type

_MOST_ITERATIONS = 100_000


def estimate_shapes(
    flow: Flow, inference: Inference, types: Mapping[str, ValueType], fed: Mapping[str, Shape]
) -> dict[str, Shape]:
    """Return a shape for each value, when the inputs have the shapes in `fed`.

    The certain `types` give a shape wherever all their sizes are numbers or names of input axes.
    Another pass over the model estimates the rest.
    """
    named_sizes = {
        dim.dim_param: size
        for name, shape in fed.items()
        for dim, size in zip(
            flow.declared_inputs[name].type.tensor_type.shape.dim, shape, strict=False
        )
        if dim.dim_param
    }
    resolved = {typed: _resolve(typed, named_sizes) for typed in set(types.values())}
    shapes = {
        name: shape for name, typed in types.items() if (shape := resolved[typed]) is not None
    }
    shapes |= {name: tuple(flow.weights[name].proto.dims) for name in flow.overridable}
    shapes |= fed
    if shapes.keys() >= flow.producer.keys():
        return shapes
    inputs = {
        name: types[name]._replace(dims=shapes.get(name))
        for name in flow.declared_inputs
        if name in types
    }
    estimated = _Estimate(flow, inference, named_sizes).run(inputs)
    return {name: _sizes(typed) for name, typed in estimated.items()} | shapes


class _Estimate(Propagation):
    """A pass that gives every value a size on every axis, by guessing if it must."""

    def __init__(self, flow: Flow, inference: Inference, named_sizes: Mapping[str, int]) -> None:
        super().__init__(flow, inference)
        self._named_sizes = named_sizes

    def believe(self, operation: Operation, inferred: ValueType) -> ValueType:
        return inferred

    def complete(
        self, known: Known, node: NodeProto, name: str, typed: ValueType | None
    ) -> ValueType:
        """Fill what inference left open from the operator's rule, the file, or else a guess."""
        if typed and typed.dims is not None and None not in typed.dims:
            return typed
        operands = [_sizes(known.types.get(read)) for read in node.input] or [()]
        hint = value_type(known.hints[name], self._named_sizes) if name in known.hints else None
        evidence = [
            typed and typed.dims,
            likely_shape(node, list(node.output).index(name), operands),
            hint and hint.dims and tuple(self._named_sizes.get(d, d) for d in hint.dims),  # type: ignore[arg-type]
            (UNKNOWN_SIZE,) if node.op_type == "Range" else operands[0],
        ]
        found = [dims for dims in evidence if dims is not None]
        rank = len(found[0])
        guess = (*found[-1][:1], *[UNKNOWN_SIZE] * rank)[:rank]
        dims = combined_dims([*found, guess])
        return (typed or hint or ValueType(TensorProto.FLOAT, None))._replace(dims=dims)

    def either(self, first: ValueType, second: ValueType) -> ValueType:
        """Return the larger type, since the other may be the placeholder in an opened If."""
        return max(first, second, key=lambda typed: math.prod(_sizes(typed)))

    def loop_state(self, before: ValueType, after: ValueType) -> ValueType:
        return before

    def iterations(self, most: int | None, unconditional: bool) -> int | None:
        """Return the trip count, unless it is huge and the Loop may stop early.

        A while loop has a huge trip count, or none.
        """
        return most if unconditional or (most or 0) < _MOST_ITERATIONS else None


def _sizes(typed: ValueType | None) -> Shape:
    dims = typed.dims or () if typed else ()
    return tuple(max(dim, 0) if isinstance(dim, int) else UNKNOWN_SIZE for dim in dims)


def _resolve(typed: ValueType, named_sizes: Mapping[str, int]) -> Shape | None:
    """Return a type's shape with sizes in place of names, or None if a size is unknown."""
    if typed.dims is None or not all(isinstance(d, int) or d in named_sizes for d in typed.dims):
        return None
    return tuple(named_sizes[dim] if isinstance(dim, str) else dim or 0 for dim in typed.dims)
