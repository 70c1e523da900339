"""The inputs and outputs of models and parts, described without onnx."""

from dataclasses import dataclass
from typing import Any

import numpy as np

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_NATIVE = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128", "object"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}


@dataclass(frozen=True)
class Port:
    """An input or an output of a model or a part. It reads like onnxruntime's ``NodeArg``.

    Attributes:
        name: The tensor's name.
        type: Its type as onnxruntime spells it, such as ``"tensor(float)"``.
        shape: A size, a name or None for each axis. It is None if the rank is unknown, or the value
            is no tensor.
        optional: Whether the input may be left out.
    """

    name: str
    type: str
    shape: list[int | str | None] | None
    optional: bool = False

    @property
    def is_a_weight(self) -> bool:
        """Whether it is an initializer that a feed may override."""
        return self.optional and not self.type.startswith("optional")


def element_of(type_text: str) -> str | None:
    """Return `float` for `tensor(float)`, and None for a type that is not a tensor."""
    return type_text[len("tensor(") : -1] if type_text.startswith("tensor(") else None


def is_host_only(type_text: str) -> bool:
    """Tell whether a type is a string tensor or a container, which cannot be on a device."""
    return element_of(type_text) in (None, "string")


def is_native(element: str) -> bool:
    """Tell whether numpy itself has an element type."""
    return _NUMPY_NAMES.get(element, element) in _NATIVE


def numpy_lacks(type_text: str) -> bool:
    """Tell whether a value is a tensor that numpy cannot carry between sessions."""
    element = element_of(type_text)
    return element is not None and not is_native(element)


def numpy_type(element: str) -> np.dtype[Any]:
    """Return the dtype of an element type. For one that numpy lacks, this imports onnx."""
    if is_native(element):
        return np.dtype(_NUMPY_NAMES.get(element, element))
    from onnx import (  # slow to import, and needed only for the types that numpy lacks
        TensorProto,
        helper,
    )

    return helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element.upper()))
