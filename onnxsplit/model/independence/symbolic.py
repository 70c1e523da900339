"""What a proof knows of a tensor, and the view of a node that each operator's rule is given.

A tensor is *aligned* if each element that a piece has of it equals that element in the whole run.
Anything else is *spoilt*, and names the node that spoilt it. A spoilt tensor still has its shape,
since exporters compute some tensors only for that.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from ..files.model import attribute
from .pieces import FINITE, Axis, Interval, Pieces, Size, Slots, hull, variables_in, varies

Array = NDArray[Any]
Shape = tuple[Axis, ...]
Bounds = Callable[[Slots], Interval]

MOST_FORMULAS = 4096
"""The most elements that a tensor may have, apart from its free axes, to be kept as formulas."""


class NotShown(Exception):
    """A node of which not even the shape can be followed. The message completes its name."""


class Carried(NamedTuple):
    """The input, a cache or a state, whose elements a tensor holds unchanged."""

    name: str
    places: Array | None
    """For each element, its flat index in that input; None if none has moved."""
    is_extended: bool = False
    """Whether the step's tokens have been added."""
    written: int | None = None
    """The axis along which a scatter wrote them, if one did."""


def finite(slots: Slots) -> Interval:
    return FINITE


@dataclass(slots=True)
class Tensor:
    """What is known of a tensor in every run."""

    shape: Shape | None
    """None if it is unknown. An aligned tensor then has no followed axis."""
    fault: str = ""
    """Why it is spoilt, or "" if it is aligned."""
    bounds: Bounds = finite
    formulas: Array | None = None
    """Its elements as formulas of sizes and indices, with a size of 1 for each free factor."""
    constant: Callable[[], Array | None] | None = None
    """A function that gives its elements, if they are the same in every run."""
    table: tuple[Array, tuple[Size, ...]] | None = None
    """The constant of which it is a slice, and where on each axis the slice starts."""
    carried: Carried | None = None
    is_last: bool = False
    """Whether it belongs to the last token, and so is the whole's only in the last chunk."""
    is_bool: bool = False
    name: str = ""

    @property
    def axes(self) -> Shape:
        if self.shape is None:
            raise NotShown("reads a tensor of unknown rank")
        return self.shape

    @property
    def sizes(self) -> list[Size]:
        return [math.prod(axis) for axis in self.axes]

    @property
    def is_followed(self) -> bool:
        return any(map(is_followed, self.shape or ()))

    def elements(self) -> Array | None:
        """Return its formulas, or else its elements if it is a small constant of whole numbers."""
        if self.formulas is not None or not self.constant:
            return self.formulas
        if math.prod(compact(self.axes)) > MOST_FORMULAS or (array := self.constant()) is None:
            return None
        if array.dtype.kind == "f" and not (abs(array) < 2**31).all():
            return None
        whole = array.astype(np.int64)
        return whole.astype(object) if (whole == array).all() else None


def is_followed(axis: Axis) -> bool:
    return any(map(varies, axis))


def compact(shape: Shape) -> tuple[int, ...]:
    """Return the shape of a tensor's formulas."""
    return tuple(math.prod(each for each in axis if isinstance(each, int)) for axis in shape)


def free_factors(shape: Shape) -> list[Size]:
    return [factor for axis in shape for factor in axis if not isinstance(factor, int)]


def static_shape(sizes: Iterable[int]) -> Shape:
    return tuple(() if size == 1 else (size,) for size in sizes)


def each(function: Callable[..., Any], *arrays: Array) -> Array:
    """Apply a function to the elements of some arrays, which are broadcast."""
    return np.array(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def has_data(formulas: Array) -> bool:
    """Tell whether some formulas depend on their indices in a way that they do not show."""
    return any(variable.is_data for size in formulas.flat for variable in variables_in(size))


def are_alike(first: Axis, second: Axis) -> bool:
    """Tell whether two axes have their followed factors in the same places."""

    def merged(axis: Axis) -> list[Size]:
        runs = ((followed, [*run]) for followed, run in groupby(axis, varies))
        return [size for followed, run in runs for size in (run if followed else [math.prod(run)])]

    return first == second or merged(first) == merged(second)


class Node:
    """A node with its operands.

    A rule says how it reads each operand. One that it does not mention is taken for a weight, which
    may have no followed axis. The outputs are spoilt if any operand is, unless it is read as sizes.
    """

    def __init__(
        self,
        proto: NodeProto,
        operands: Sequence[Tensor | None],
        pieces: Pieces,
        opset: int,
        extended: dict[str, set[int]],
        scope: str,
    ) -> None:
        """`extended` has the places of each cache or state that earlier nodes have extended.

        `scope` sets apart the names in a subgraph or a function. It is empty in the main graph.
        """
        self.proto, self.operands, self.pieces, self.opset = proto, operands, pieces, opset
        self.op, self._extended, self.scope = proto.op_type, extended, scope
        self.as_data: set[int] = set()
        self.as_shape: set[int] = set()
        self.fault = ""
        self.needs_inference = False
        """Whether the rule has left open some sizes that a later Reshape may depend on."""

    @property
    def label(self) -> str:
        return f"{self.op} {self.proto.name or next(filter(None, self.proto.output), '')!r}"

    @property
    def places(self) -> list[int]:
        """The places of the operands that are not left out."""
        return [place for place, operand in enumerate(self.operands) if operand]

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.proto, name, default)

    def has(self, place: int) -> bool:
        return place < len(self.operands) and self.operands[place] is not None

    def operand(self, place: int) -> Tensor:
        if not (operand := self.operands[place] if self.has(place) else None):
            raise NotShown("lacks an input")
        return operand

    def data(self, place: int) -> Tensor:
        """Read an operand whose followed axes the rule takes care of."""
        self.as_data.add(place)
        return self.operand(place)

    def apart(self, place: int) -> Tensor:
        """Read an operand that need not be aligned, as the rule checks what it must be."""
        self.as_shape.add(place)
        return self.operand(place)

    def sizes(self, place: int, name: str = "") -> list[Size] | None:
        """Read sizes from an operand or else from the attribute `name`, if either is given."""
        if not self.has(place):
            given = self.attribute(name) if name else None
            return None if given is None else np.ravel(given).tolist()
        operand = self.apart(place)
        if operand.shape is None or free_factors(operand.shape) or operand.is_last:
            raise NotShown("takes its sizes from the data")
        return self.formulas_of(operand).ravel().tolist()

    def numbers(self, place: int, name: str = "") -> list[int] | None:
        """Read settings, such as axes, as `sizes` does. They must be constants."""
        sizes = self.sizes(place, name)
        if sizes and not all(isinstance(size, int) for size in sizes):
            raise NotShown("has a setting that is no constant")
        return sizes  # type: ignore[return-value]

    def formulas_of(self, tensor: Tensor) -> Array:
        """Return a small tensor's formulas, with an unknown for each element that has none."""
        if (elements := tensor.elements()) is not None:
            return elements
        shape = compact(tensor.axes)
        if math.prod(shape) > MOST_FORMULAS:
            raise NotShown("takes its sizes from the data")
        places = np.arange(math.prod(shape)).reshape(shape)
        varying = bool(tensor.fault or tensor.is_last)
        return each(lambda k: self.pieces.unknown((tensor.name, k), varying, True), places)

    def spoil(self, cause: str) -> None:
        self.fault = self.fault or f"{self.label} {cause}"

    def mixes(self, axes: Iterable[Axis], verb: str = "mixes") -> None:
        """Note that the node works along some axes, which spoils it if one is followed."""
        for factor in (factor for axis in axes for factor in axis if varies(factor)):
            self.spoil(f"{verb} the {'rows' if factor == self.pieces.rows else 'tokens'}")

    def unknown_axis(self, key: object = None, *given: Size) -> Axis:
        """Return an axis whose size follows from some `given` ones, in a way that is not shown."""
        key = self.scope, *self.proto.output, key
        return (self.pieces.unknown(key, any(map(varies, given))),)

    def broadcast(self, *shapes: Shape) -> Shape:
        if len(set(shapes)) == 1:
            return shapes[0]
        axes = []
        for column in zip_longest(*map(reversed, shapes), fillvalue=()):
            axis: Axis = ()
            for other in filter(None, column):
                if not axis or are_alike(axis, other):
                    axis = axis or other
                elif is_followed(axis) or is_followed(other):
                    raise NotShown("lines up rows or tokens with another axis")
                else:
                    axis = (self.pieces.broadcast(math.prod(axis), math.prod(other)),)
            axes.append(axis)
        return tuple(reversed(axes))

    def anywhere(self, *tensors: Tensor) -> Bounds:
        """Return the bounds of a tensor that has elements of `tensors`, from any of their slots."""
        regions = self.pieces.regions
        bounds = cache(lambda: hull(each.bounds(slots) for each in tensors for slots in regions))
        return lambda _: bounds()

    def extend(self, place: int) -> Carried | None:
        """Note that the node adds the step's tokens to a cache or a state, if `place` has one.

        Return None if it has not, or if another node has added other tokens to the same elements.
        """
        carried = self.operand(place).carried if self.has(place) else None
        if not carried or carried.is_extended:
            return None
        done = self._extended.get(carried.name)
        if done is not None and (carried.places is None or not done):
            return None
        places = set() if carried.places is None else set(carried.places.ravel().tolist())
        if not places.isdisjoint(done or ()):
            return None
        self._extended[carried.name] = places.union(done or ())
        self.apart(place)
        return carried._replace(is_extended=True)


Rule = Callable[[Node], Tensor | Sequence[Tensor]]
"""A function that gives a node's outputs. One tensor stands for all of them."""
