"""The few operators with which models compute shapes, on small arrays."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from ..model.walk import attribute

Array = NDArray[Any]


def _axes(node: NodeProto, given: Array | None) -> tuple[int, ...] | None:
    axes = attribute(node, "axes") if given is None else given.ravel().tolist()
    return None if axes is None else tuple(axes)


def _slice(node: NodeProto, data: Array, *operands: Array | None) -> Array:
    names = ("starts", "ends", "axes", "steps")
    given = {name: v.tolist() for name, v in zip(names, operands, strict=False) if v is not None}
    starts, ends, axes, steps = (given.get(name, attribute(node, name)) for name in names)
    index = [slice(None)] * data.ndim
    for place, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[place], ends[place], steps[place] if steps else 1)
    return data[tuple(index)]


def _divide(node: NodeProto, left: Array, right: Array) -> Array:
    return np.asarray(np.true_divide(left, right)).astype(left.dtype)


def _reshape(node: NodeProto, data: Array, shape: Array) -> Array:
    return data.reshape([size or data.shape[axis] for axis, size in enumerate(shape.tolist())])


def _fill(node: NodeProto, shape: Array) -> Array:
    value = attribute(node, "value")
    filler = np.float32(0) if value is None else numpy_helper.to_array(value).flat[0]
    return np.full(shape.tolist(), filler)


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda node, *operands: function(*operands)


OPERATORS: dict[str, Any] = {
    "Abs": _elementwise(np.abs),
    "Add": _elementwise(np.add),
    "Cast": lambda node, x: x.astype(helper.tensor_dtype_to_np_dtype(attribute(node, "to"))),
    "Ceil": _elementwise(np.ceil),
    "Concat": lambda node, *xs: np.concatenate(xs, attribute(node, "axis")),
    "ConstantOfShape": _fill,
    "Div": _divide,
    "Equal": _elementwise(np.equal),
    "Expand": lambda node, x, shape: x * np.ones(shape.tolist(), x.dtype),
    "Floor": _elementwise(np.floor),
    "Gather": lambda node, x, index: np.take(x, index, attribute(node, "axis", 0)),
    "Greater": _elementwise(np.greater),
    "Identity": lambda node, x: x,
    "Less": _elementwise(np.less),
    "Max": lambda node, *xs: reduce(np.maximum, xs),
    "Min": lambda node, *xs: reduce(np.minimum, xs),
    "Mod": _elementwise(np.mod),
    "Mul": _elementwise(np.multiply),
    "Neg": _elementwise(np.negative),
    "Not": _elementwise(np.logical_not),
    "Range": lambda node, start, *rest: np.arange(start, *rest, dtype=start.dtype),
    "ReduceProd": lambda node, x, axes=None: np.prod(
        x, _axes(node, axes), keepdims=bool(attribute(node, "keepdims", 1))
    ),
    "Reshape": _reshape,
    "Slice": _slice,
    "Sqrt": _elementwise(np.sqrt),
    "Squeeze": lambda node, x, axes=None: np.squeeze(x, _axes(node, axes)),
    "Sub": _elementwise(np.subtract),
    "Transpose": lambda node, x: np.transpose(x, attribute(node, "perm")),
    "Unsqueeze": lambda node, x, axes=None: np.expand_dims(x, _axes(node, axes) or ()),
    "Where": _elementwise(np.where),
}


def evaluate(node: NodeProto, operands: list[Array | None]) -> Array | None:
    """Return a node's one output, or None if its operands make no sense to it."""
    try:
        with np.errstate(all="ignore"):
            return np.asarray(OPERATORS[node.op_type](node, *operands))
    except (ValueError, TypeError, IndexError, KeyError, AttributeError, ArithmeticError):
        return None
