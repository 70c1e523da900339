"""Shape arithmetic: evaluating it on small arrays, and keeping what is known of each value.

An array of objects is a list of dimensions that is only partly known: it holds numbers, the names
of the model's axes, and None.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, OperatorSetIdProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ..files.model import Weight, attribute, standard
from ..files.read import is_unloaded
from .value_type import Dim, ValueType, type_of_weight

Array = NDArray[Any]

FOLLOWED_ELEMENTS = 64
"""The most elements that a tensor may have for inference to keep track of its value."""

_MOVERS = {"Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
"""Operators that only move the elements of their data, and so need not know them."""


def _axes(node: NodeProto, given: Array | None) -> tuple[int, ...] | None:
    axes = attribute(node, "axes") if given is None else given.ravel().tolist()
    return None if axes is None else tuple(axes)


def _slice(node: NodeProto, data: Array, *operands: Array | None) -> Array:
    names = ("starts", "ends", "axes", "steps")
    given = {name: v.tolist() for name, v in zip(names, operands, strict=False) if v is not None}
    starts, ends, axes, steps = (given.get(name, attribute(node, name)) for name in names)
    index = [slice(None)] * data.ndim
    for place, axis in enumerate(axes or range(len(starts))):
        start, end, step = starts[place], ends[place], steps[place] if steps else 1
        if step < 0 and (start < -data.shape[axis] or end >= data.shape[axis]):
            raise ValueError("numpy, onnx and onnxruntime each clamp these in their own way")
        index[axis] = slice(start, end, step)
    return data[tuple(index)]


def _divide(node: NodeProto, left: Array, right: Array) -> Array:
    if left.dtype.kind == "f":
        return np.asarray(left / right)
    return np.asarray((left - np.fmod(left, right)) // right)  # integers round towards zero


def _range(node: NodeProto, start: Array, limit: Array, delta: Array) -> Array:
    return np.array(range(start.item(), limit.item(), delta.item()), start.dtype)  # no floats


def _reshape(node: NodeProto, data: Array, shape: Array) -> Array:
    return data.reshape([size or data.shape[axis] for axis, size in enumerate(shape.tolist())])


def _reduce(function: np.ufunc, node: NodeProto, data: Array, axes: Array | None = None) -> Any:
    along = _axes(node, axes)
    if not along and attribute(node, "noop_with_empty_axes"):
        return data
    keepdims = bool(attribute(node, "keepdims", 1))
    return function.reduce(data, along or None, data.dtype, keepdims=keepdims)


def _clip(node: NodeProto, data: Array, low: Array | None = None, high: Array | None = None) -> Any:
    bounds = attribute(node, "min", low), attribute(node, "max", high)
    return np.clip(data, *bounds)


def _split(node: NodeProto, data: Array, lengths: Array | None = None) -> list[Array]:
    listed = attribute(node, "split", lengths)
    sections = len(node.output) if listed is None else np.cumsum(listed)[:-1]
    return np.split(data, sections, attribute(node, "axis", 0))


def _fill(node: NodeProto, shape: Array) -> Array:
    value = attribute(node, "value")
    filler = np.float32(0) if value is None else numpy_helper.to_array(value).flat[0]
    return np.full(shape.tolist(), filler)


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *operands: function(*operands)


OPERATORS: dict[str, Any] = {
    "Abs": _elementwise(np.abs),
    "Add": _elementwise(np.add),
    "And": _elementwise(np.logical_and),
    "Cast": lambda node, x: x.astype(helper.tensor_dtype_to_np_dtype(attribute(node, "to"))),
    "Ceil": _elementwise(np.ceil),
    "Clip": _clip,
    "Concat": lambda node, *xs: np.concatenate(xs, attribute(node, "axis")),
    "ConstantOfShape": _fill,
    "Div": _divide,
    "Equal": _elementwise(np.equal),
    "Expand": lambda node, x, shape: x * np.ones(shape.tolist(), x.dtype),
    "Flatten": lambda node, x: x.reshape(math.prod(x.shape[: attribute(node, "axis", 1)]), -1),
    "Floor": _elementwise(np.floor),
    "Gather": lambda node, x, index: np.take(x, index, attribute(node, "axis", 0)),
    "Greater": _elementwise(np.greater),
    "GreaterOrEqual": _elementwise(np.greater_equal),
    "Identity": lambda node, x: x,
    "Less": _elementwise(np.less),
    "LessOrEqual": _elementwise(np.less_equal),
    "Max": lambda node, *xs: reduce(np.maximum, xs),
    "Min": lambda node, *xs: reduce(np.minimum, xs),
    "Mod": lambda node, x, y: (np.fmod if attribute(node, "fmod") else np.mod)(x, y),
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Not": _elementwise(np.logical_not),
    "Or": _elementwise(np.logical_or),
    "Range": _range,
    "Reciprocal": _elementwise(np.reciprocal),
    "ReduceMax": partial(_reduce, np.maximum),
    "ReduceMin": partial(_reduce, np.minimum),
    "ReduceProd": partial(_reduce, np.multiply),
    "ReduceSum": partial(_reduce, np.add),
    "Reshape": _reshape,
    "Round": _elementwise(np.round),
    "Slice": _slice,
    "Split": _split,
    "Sqrt": _elementwise(np.sqrt),
    "Squeeze": lambda node, x, axes=None: np.squeeze(x, _axes(node, axes)),
    "Sub": _elementwise(np.subtract),
    "Tile": _elementwise(np.tile),
    "Transpose": lambda node, x: np.transpose(x, attribute(node, "perm")),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, _axes(node, axes) or ()),
    "Where": _elementwise(np.where),
}


def evaluate(node: NodeProto, operands: Sequence[Array | None], output: int = 0) -> Array | None:
    """Return one of a node's outputs, or None if its operands do not decide it."""
    partly = [place for place, x in enumerate(operands) if x is not None and x.dtype == object]
    if partly and node.op_type == "Cast" and attribute(node, "to") == TensorProto.INT64:
        return operands[0]
    if partly and (node.op_type not in _MOVERS or (partly != [0] and node.op_type != "Concat")):
        return None
    try:
        with np.errstate(all="ignore"):
            result = OPERATORS[node.op_type](node, *operands)
            result = result[output] if node.op_type == "Split" else result
    except (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError):
        return None
    return dims_array(result) if partly else np.asarray(result)


def measure(node: NodeProto, dims: Sequence[Dim]) -> Array | None:
    """Return the output of a Shape or Size node whose input has `dims`, or None if unknown."""
    if node.op_type == "Shape":
        return dims_array(dims[attribute(node, "start", 0) : attribute(node, "end")])
    sizes = [dim for dim in dims if isinstance(dim, int)]
    return dims_array(math.prod(sizes)) if len(sizes) == len(dims) else None


def dims_array(dims: Any) -> Array:
    """Make an array of dimensions: of integers if all are known, and of objects otherwise."""
    array = np.array(dims, object)
    known = all(isinstance(dim, int) and abs(dim) < 2**63 for dim in array.flat)
    return array.astype(np.int64) if known else array


class Known:
    """The types of one graph's values so far, and the contents of the small ones."""

    def __init__(self, opsets: Mapping[str, int], hints: Iterable[ValueInfoProto] = ()) -> None:
        self.opsets = opsets
        self.hints = {hint.name: hint.type for hint in hints}
        """The types that the file declares. Only their element types can be relied on."""
        self.types: dict[str, ValueType] = {}
        self._values: dict[str, Array | TensorProto] = {}

    def set(self, name: str, typed: ValueType | None, value: Array | None = None) -> None:
        """Replace what is known of a value. With no type, forget the value."""
        self.types.pop(name, None)
        self._values.pop(name, None)
        if name and typed:
            self.types[name] = typed
            if value is not None:
                self._values[name] = value

    def set_tensor(self, name: str, tensor: Weight) -> None:
        """Add a weight, or a Constant's tensor. It is decoded only if its value is asked for."""
        self.types[name] = typed = type_of_weight(tensor)
        if isinstance(tensor, TensorProto) and is_evaluable(typed):
            self._values[name] = tensor

    def value(self, name: str) -> Array | None:
        """Return a small tensor's elements, as far as they are known."""
        value = self._values.get(name)
        if isinstance(value, TensorProto):
            self.set(name, self.types[name], _decoded(value))
            return self.value(name)
        if value is None and (typed := self.types.get(name)) and typed.element == TensorProto.INT64:
            return np.full(typed.dims, None) if is_evaluable(typed) else None  # type: ignore[arg-type]
        return value

    def may_know(self, name: str) -> bool:
        """Tell whether any elements are recorded for a value, without decoding them."""
        return name in self._values


def is_evaluable(typed: ValueType) -> bool:
    """Tell whether a tensor is static, and small enough for its value to be followed."""
    return typed.is_static and math.prod(typed.sizes) <= FOLLOWED_ELEMENTS


def opsets_of(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """Return the version of each imported domain, with the default domain spelt as `""`."""
    return {standard(opset.domain): opset.version for opset in imports}


def _decoded(tensor: TensorProto) -> Array | None:
    """Return a tensor's elements, or None unless they are loaded, readable and numeric."""
    if is_unloaded(tensor):
        return None
    try:
        array = numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError):
        return None
    return array if array.dtype.kind in "biuf" else None


class Operation(NamedTuple):
    """A node, with what is known of the values that it reads."""

    node: NodeProto
    opsets: Mapping[str, int]
    types: Mapping[str, ValueType | None]
    values: Mapping[str, Array]

    @property
    def whole_values(self) -> dict[str, Array]:
        """The values of the operands whose elements are all known."""
        return {name: value for name, value in self.values.items() if value.dtype != object}

    def operand(self, place: int) -> str:
        """Return the name of the input at a place, or an empty string if it is omitted."""
        return self.node.input[place] if place < len(self.node.input) else ""

    def dims(self, place: int) -> tuple[Dim, ...] | None:
        typed = self.types.get(self.operand(place))
        return typed.dims if typed else None

    def elements(self, place: int) -> list[Any] | None:
        """Return an operand's elements, of which some may be names or None."""
        value = self.values.get(self.operand(place))
        return None if value is None else list(value.ravel().tolist())
