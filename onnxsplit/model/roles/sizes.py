"""Tracing how the sizes of the inputs' free axes flow through a graph.

An axis is *free* if the model does not fix its size. Each free axis of each input gets a prime of
its own as its size, except that batch axes of one name share a prime. Shapes are then inferred
once, and wherever a prime turns up, its axis has gone there. Two different sizes *meet* where an
operator needs them to be equal. `axes` then *joins* the free axes that it takes to be one.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from networkx.utils import UnionFind
from onnx import NodeProto, TensorProto

from ...ort.values import Port
from ..files.model import attribute
from ..graph.arithmetic import Known, Operation
from ..graph.flow import Flow
from ..graph.inference import Inference, Types
from ..graph.operators import head_size, keeper
from ..graph.propagation import Propagation
from ..graph.shape_rules import likely_shape
from ..graph.value_type import Dim, ValueType, combined_dims, value_type
from . import names

_BROADCAST = {
    *("Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max"),
    *("Mean", "Min", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor"),
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
}

Dims = tuple[int | None, ...]


class _Trace(NamedTuple):
    """The type of each value, and the sizes that each free one met."""

    types: dict[str, ValueType]
    met: dict[int, set[int]]


class Sizes:
    """The shapes in a model whose free axes have primes as sizes. An axis is known by its size."""

    def __init__(self, flow: Flow, inference: Inference, ports: Sequence[Port]) -> None:
        """`ports` are the inputs. Where two free sizes meet, the earlier port's is passed on."""
        self._flow, self._inference = flow, inference
        self.dim_of: dict[int, Dim] = {}
        """The model's name for each free axis, or None, by the axis's size."""
        self._inputs: dict[str, Dims] = {}
        primes, batches = _primes(flow), dict[Dim, int]()
        for port in ports:
            if port.shape is not None:
                dims = []
                for dim in port.shape:
                    size = dim if isinstance(dim, int) else batches.get(dim) or next(primes)
                    if not isinstance(dim, int):
                        self.dim_of[size] = dim
                    if names.is_a_batch(dim):
                        batches[dim] = size
                    dims.append(size)
                self._inputs[port.name] = tuple(dims)
        self._same: UnionFind[int | None] = UnionFind()

    def of(self, name: str) -> Dims | None:
        """Return a value's shape, with None for what is not known."""
        if name in self._inputs:
            return self._inputs[name]
        typed = self._traced.types.get(name)
        return typed.dims if typed else None  # type: ignore[return-value]

    def is_free(self, size: int | None) -> bool:
        return size in self.dim_of

    def met_by(self, size: int | None) -> set[int]:
        """Return the sizes that some operator needs a free one to equal."""
        return self._traced.met.get(size or 0, set())

    def are_apart(self, first: int, second: int) -> bool:
        """Tell whether some value has both axes, as attention's scores have queries and keys."""
        wanted = {self._same[first], self._same[second]}
        return any(wanted <= {self._same[size] for size in each} for each in self._neighbours)

    def join(self, first: int, second: int) -> None:
        """Record that two free axes are always equal."""
        self._same.union(first, second)

    def are_one(self, first: int | None, second: int | None) -> bool:
        """Tell whether two sizes are free, and were joined."""
        both = self.is_free(first) and self.is_free(second)
        return both and self._same[first] == self._same[second]

    def joined_with(self, size: int) -> list[int]:
        """Return a free size and all that are joined to it, in the order of the ports."""
        return [other for other in self.dim_of if self.are_one(size, other)]

    @cached_property
    def _neighbours(self) -> set[frozenset[int]]:
        """The sets of free sizes that occur together in some value's shape."""
        shapes = {typed.dims or () for typed in self._traced.types.values()}
        free = (frozenset(self.dim_of.keys() & dims) for dims in shapes)
        return {each for each in free if len(each) > 1}

    @cached_property
    def _traced(self) -> _Trace:
        flow = self._flow
        declared = {name: value_type(value.type) for name, value in flow.declared_inputs.items()}
        inputs = {
            name: typed._replace(dims=self._inputs.get(name, typed.dims))
            for name, typed in declared.items()
            if typed
        }
        tracer = _Tracer(flow, self._inference, self.dim_of)
        return _Trace(tracer.run(inputs), tracer.met)


class _Place(NamedTuple):
    """A size that an operator needs to equal others, and the operand and axis that have it."""

    size: Dim
    operand: str = ""
    axis: int = 0


class _Tracer(Propagation):
    """A pass that records the sizes that meet, makes them equal, and goes on without guessing."""

    def __init__(self, flow: Flow, inference: Inference, free: dict[int, Dim]) -> None:
        super().__init__(flow, inference)
        self._free = free
        self._named = {str(dim): size for size, dim in reversed(free.items()) if dim}
        self.met: dict[int, set[int]] = defaultdict(set)

    def infer(self, operation: Operation) -> Types:
        """Record the sizes that meet at a node, and infer its outputs as if they were equal.

        A size that is not free wins, and otherwise the smallest does.
        """
        types = dict(operation.types)
        for places in _lined_up(operation):
            sizes = {place.size for place in places if isinstance(place.size, int)}
            meeting = len(sizes) > 1
            if meeting and any(names.is_along_time(self._free.get(size)) for size in sizes):
                # A slice of a short table may have the batch's size by chance.
                sizes = {size for size in sizes if not self._is_only_a_batch(size)}
            if not meeting:
                continue
            for size in sizes & self._free.keys():
                self.met[size] |= sizes - {size}
            agreed = min(sizes, key=lambda size: (size in self._free, size))
            for _, operand, axis in places:
                if (typed := types.get(operand)) and operand not in operation.values:
                    dims = list(typed.dims or ())
                    dims[axis] = agreed
                    types[operand] = typed._replace(dims=tuple(dims))
        return super().infer(operation._replace(types=types))

    def _is_only_a_batch(self, size: int) -> bool:
        dim = self._free.get(size)
        return names.is_a_batch(dim) and not names.is_along_time(dim)

    def believe(self, operation: Operation, inferred: ValueType) -> ValueType:
        return inferred

    def complete(
        self, known: Known, node: NodeProto, name: str, typed: ValueType | None
    ) -> ValueType | None:
        """Fill what inference left open from the operator's rule, or else from the file."""
        if typed and typed.is_static:
            return typed
        operands = [known.types.get(read) for read in node.input]
        shapes = [tuple(each.sizes) if each and each.is_static else () for each in operands]
        hint = value_type(known.hints[name], self._named) if name in known.hints else None
        evidence = [
            typed and typed.dims,
            shapes and shapes[0] and likely_shape(node, list(node.output).index(name), shapes),
            hint and hint.dims and tuple(self._named.get(str(dim), dim) for dim in hint.dims),
        ]
        found = [dims for dims in evidence if isinstance(dims, tuple) and dims]
        if not found:
            return typed or hint
        dims = combined_dims(found)
        return (typed or hint or ValueType(TensorProto.FLOAT, None))._replace(dims=dims)

    def either(self, first: ValueType, second: ValueType) -> ValueType:
        """Return the larger type, since one branch may have no past, or give a placeholder."""
        return max(first, second, key=lambda typed: math.prod(typed.sizes))

    def loop_state(self, before: ValueType, after: ValueType) -> ValueType:
        return before

    def iterations(self, most: int | None, unconditional: bool) -> int | None:
        return most if unconditional else None


def _lined_up(operation: Operation) -> Iterator[list[_Place]]:
    """Yield each group of axes that an operator needs to be equal."""
    node, op = operation.node, operation.node.op_type
    slots = range(len(node.input))
    rank = max((len(operation.dims(slot) or ()) for slot in slots), default=0)

    def at(*pairs: tuple[int, int]) -> list[_Place]:
        shapes = ((slot, axis, operation.dims(slot) or ()) for slot, axis in pairs)
        return [
            _Place(dims[axis], node.input[slot], axis)
            for slot, axis, dims in shapes
            if -len(dims) <= axis < len(dims)
        ]

    if op in _BROADCAST or op == "MatMul":
        for axis in range(-rank, -2 if op == "MatMul" else 0):
            yield [place for place in at(*((slot, axis) for slot in slots)) if place.size != 1]
    if op == "MatMul":
        yield at((0, -1), (1, -2))
    elif op == "Expand":
        for axis, size in enumerate(reversed(operation.elements(1) or [])):
            yield [place for place in (*at((0, -1 - axis)), _Place(size)) if place.size != 1]
    elif op == "Concat" and rank:
        for axis in set(range(rank)) - {attribute(node, "axis", 0) % rank}:
            yield at(*((slot, axis) for slot in slots))
    elif keeps := keeper(node.domain, op):
        lengths = [(5, 0)] if op == "GroupQueryAttention" else []
        rows = at((0, keeps.new[0]), *((slot, keeps.batch) for slot in keeps.pairs), *lengths)
        yield [place for place in rows if place.size != 1 or place.operand == node.input[0]]
        if keeps.past == 2:
            heads, size = _heads(operation)
            yield [*at(*((slot, 1) for slot in keeps.pairs)), _Place(heads)]
            yield [*at(*((slot, 3) for slot in keeps.pairs)), _Place(size)]


def _heads(attention: Operation) -> tuple[Dim, Dim]:
    """Return the number and the size of the heads in an attention operator's caches."""
    node, query = attention.node, attention.dims(0) or ()
    heads = attribute(node, "kv_num_heads") or attribute(node, "num_heads")
    if len(query) == 4:
        return heads, query[3]
    if not (query and isinstance(query[-1], int)):
        return heads, None
    queries = attribute(node, "q_num_heads")
    return heads, query[-1] // queries if queries else head_size(node, query[-1])


def _primes(flow: Flow) -> Iterator[int]:
    """Yield primes from 101 on that are not a size of any weight or input.

    Each is 4k+1, so the sum of two is not a multiple of 4, unlike most of a model's own sizes.
    """
    taken = {size for weight in flow.weights.values() for size in weight.proto.dims}
    for value in flow.declared_inputs.values():
        taken.update(dim.dim_value for dim in value.type.tensor_type.shape.dim)
    for number in itertools.count(101, 4):
        if number not in taken and all(number % k for k in range(3, math.isqrt(number) + 1)):
            yield number
