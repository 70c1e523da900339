"""What is known of the values in one graph, subgraph or function body."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from onnx import OperatorSetIdProto, TensorProto, ValueInfoProto, numpy_helper

from ..model.model import Weight, standard
from ..model.read import is_unloaded
from .arithmetic import FOLLOWED_ELEMENTS, Array
from .value_type import ValueType, type_of_weight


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
        if isinstance(tensor, TensorProto) and is_followed(typed):
            self._values[name] = tensor

    def value(self, name: str) -> Array | None:
        """Return a small tensor's elements, as far as they are known."""
        value = self._values.get(name)
        if isinstance(value, TensorProto):
            self.set(name, self.types[name], _decoded(value))
            return self.value(name)
        if value is None and (typed := self.types.get(name)) and typed.element == TensorProto.INT64:
            return np.full(typed.dims, None) if is_followed(typed) else None  # type: ignore[arg-type]
        return value

    def may_know(self, name: str) -> bool:
        """Tell whether any elements are recorded for a value, without decoding them."""
        return name in self._values


def is_followed(typed: ValueType) -> bool:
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
