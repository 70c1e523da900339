"""Estimating the shape of every tensor at given input shapes, without running the model.

These are estimates for costs, and are never declared in a part, so any evidence will do: the sizes
in the file, and failing those a guess. A size that depends on the data, such as the length of
synthesised speech, is taken to be `UNKNOWN_SIZE`.
"""

import math
from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from .arithmetic import Known, Operation
from .flow import Flow
from .inference import Inference
from .propagation import Propagation
from .shape_rules import UNKNOWN_SIZE, likely_shape
from .value_type import Shape, ValueType, combined_dims, value_type

_MOST_ITERATIONS = 100_000


def estimate_shapes(
    flow: Flow, inference: Inference, types: Mapping[str, ValueType], fed: Mapping[str, Shape]
) -> dict[str, Shape]:
    """Return a shape for each value, when the inputs have the shapes in `fed`.

    The certain `types` give a shape wherever all their sizes are numbers or names of input axes.
    Another pass over the model estimates the rest.
    """
    named_sizes = _named_sizes(flow, fed)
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
    estimated = _Estimate(flow, inference, named_sizes, UNKNOWN_SIZE).run(inputs)
    return {name: sizes_of(typed) for name, typed in estimated.items()} | shapes


def least_types(
    flow: Flow, inference: Inference, fed: Mapping[str, Shape]
) -> tuple[dict[str, ValueType], set[ValueType]]:
    """Return a type for each value at the shapes in `fed`, with 1 for each size that is unknown.

    Guesses multiply, and must not make a model seem too large to run. Also return every type that a
    node gives, in subgraphs and functions too.
    """
    declared = {name: value_type(value.type) for name, value in flow.declared_inputs.items()}
    inputs = {
        name: typed._replace(dims=fed.get(name, typed.dims))
        for name, typed in declared.items()
        if typed
    }
    estimate = _Estimate(flow, inference, _named_sizes(flow, fed), 1)
    return estimate.run(inputs), estimate.made


def _named_sizes(flow: Flow, fed: Mapping[str, Shape]) -> dict[str, int]:
    return {
        dim.dim_param: size
        for name, shape in fed.items()
        for dim, size in zip(
            flow.declared_inputs[name].type.tensor_type.shape.dim, shape, strict=False
        )
        if dim.dim_param
    }


class _Estimate(Propagation):
    """A pass that gives every value a size on every axis, by guessing if it must."""

    def __init__(
        self, flow: Flow, inference: Inference, named_sizes: Mapping[str, int], guess: int
    ) -> None:
        super().__init__(flow, inference)
        self._named_sizes, self._guess = named_sizes, guess
        self.made: set[ValueType] = set()

    def believe(self, operation: Operation, inferred: ValueType) -> ValueType:
        return inferred

    def complete(
        self, known: Known, node: NodeProto, name: str, typed: ValueType | None
    ) -> ValueType:
        if not typed or typed.dims is None or None in typed.dims:
            typed = self._filled(known, node, name, typed)
        self.made.add(typed)
        return typed

    def _filled(
        self, known: Known, node: NodeProto, name: str, typed: ValueType | None
    ) -> ValueType:
        """Fill what inference left open from the operator's rule, the file, or else a guess."""
        operands = [sizes_of(known.types.get(read), self._guess) for read in node.input] or [()]
        hint = value_type(known.hints[name], self._named_sizes) if name in known.hints else None
        evidence = [
            typed and typed.dims,
            likely_shape(node, list(node.output).index(name), operands),
            hint and hint.dims and tuple(self._named_sizes.get(d, d) for d in hint.dims),  # type: ignore[arg-type]
            (self._guess,) if node.op_type == "Range" else operands[0],
        ]
        found = [dims for dims in evidence if dims is not None]
        rank = len(found[0])
        guess = (*found[-1][:1], *[self._guess] * rank)[:rank]
        dims = combined_dims([*found, guess])
        return (typed or hint or ValueType(TensorProto.FLOAT, None))._replace(dims=dims)

    def either(self, first: ValueType, second: ValueType) -> ValueType:
        """Return the larger type, since the other may be the placeholder in an opened If."""
        return max(first, second, key=lambda typed: math.prod(sizes_of(typed)))

    def loop_state(self, before: ValueType, after: ValueType) -> ValueType:
        return before

    def iterations(self, most: int | None, unconditional: bool) -> int | None:
        """Return the trip count, unless it is huge and the Loop may stop early.

        A while loop has a huge trip count, or none.
        """
        return most if unconditional or (most or 0) < _MOST_ITERATIONS else None


def sizes_of(typed: ValueType | None, guess: int = UNKNOWN_SIZE) -> Shape:
    """Return a type's sizes, with a `guess` for each that is not a number."""
    dims = typed.dims or () if typed else ()
    return tuple(max(dim, 0) if isinstance(dim, int) else guess for dim in dims)


def _resolve(typed: ValueType, named_sizes: Mapping[str, int]) -> Shape | None:
    """Return a type's shape with sizes in place of names, or None if a size is unknown."""
    if typed.dims is None or not all(isinstance(d, int) or d in named_sizes for d in typed.dims):
        return None
    return tuple(named_sizes[dim] if isinstance(dim, str) else dim or 0 for dim in typed.dims)
