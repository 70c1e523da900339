"""The ports of models and parts, and the values that pass through them, without onnx."""

import copy
import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from .library import import_ort

_NUMPY_NAMES = {"float": "float32", "double": "float64", "string": "object"}
_NATIVE = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128", "object"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}

Values = dict[str, Any]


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


def with_arrays(feeds: Mapping[str, Any], ports: Sequence[Port]) -> Values:
    """Return the feeds with lists and OrtValues converted as by `owned`. Arrays are not copied."""
    others = {name: each for name, each in feeds.items() if not isinstance(each, np.ndarray)}
    return {**feeds, **owned(others, ports)} if others else dict(feeds)


def owned(feeds: Mapping[str, Any], ports: Sequence[Port]) -> Values:
    """Return copies of some feeds, so that the caller cannot change them later.

    An OrtValue that is not a tensor is kept as it is.
    """
    copies = {}
    for name, value in feeds.items():
        if isinstance(value, np.ndarray):
            copies[name] = value.copy()
        elif isinstance(value, import_ort().OrtValue):
            copies[name] = to_host(value).copy() if value.is_tensor() else value
        elif value is not None and (element := _element(name, ports)):
            try:
                copies[name] = np.array(value, numpy_type(element))
            except (ValueError, TypeError, OverflowError) as error:
                raise InputError(
                    f"the feed {name!r} is no tensor of {element}: {error}."
                ) from error
        else:
            copies[name] = copy.deepcopy(value)
    return copies


def _element(name: str, ports: Sequence[Port]) -> str | None:
    return next((element_of(port.type) for port in ports if port.name == name), None)


def to_host(value: Any) -> Any:
    """Return a tensor OrtValue as an array, which may share its memory if that is on the host."""
    return value.numpy() if is_native(element_of(value.data_type()) or "") else _to_ml_dtypes(value)


def unbind(binding: Any) -> None:
    """Empty an IOBinding that has done its work.

    Each output keeps its binding alive, and so every tensor that is bound there, but not the
    sessions that made those. On WebGPU, to free a tensor after its session ends the process.
    """
    binding.clear_binding_inputs()
    binding.clear_binding_outputs()


def as_array(value: Any) -> Any:
    """Return a feed as an array, without copying one that already is an array."""
    if isinstance(value, np.ndarray):
        return value
    return to_host(value) if isinstance(value, import_ort().OrtValue) else np.asarray(value)


def as_ort_value(value: Any, element: str) -> Any:
    """Return a tensor as an OrtValue, which shares an array's memory where it can."""
    if isinstance(value, import_ort().OrtValue):
        return value
    array = np.require(value, numpy_type(element), "C")
    if is_native(element):
        return import_ort().OrtValue.ortvalue_from_numpy(array)
    return from_ml_dtypes(array, element)


def shape_of(value: Any) -> tuple[int, ...]:
    """Return the shape of an array, an OrtValue, a nested list, or anything else with a `shape`."""
    if isinstance(value, np.ndarray):
        return tuple(value.shape)
    shape = value.shape if hasattr(value, "shape") else np.shape(value)
    return tuple(shape() if callable(shape) else shape)


def _to_ml_dtypes(value: Any) -> Any:
    """Copy to an array an OrtValue of bfloat16, float8 or the like, which its `numpy` refuses."""
    from onnx import TensorProto, numpy_helper

    if value.device_name() != "cpu":  # the host cannot read a device's address
        make = import_ort().OrtValue.ortvalue_from_shape_and_type
        on_the_device, value = value, make(value.shape(), value.element_type())
        value.update_inplace(on_the_device)
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    tensor = TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return numpy_helper.to_array(tensor)


def from_ml_dtypes(array: Any, element: str) -> Any:
    """Copy an array of a type that numpy lacks, such as bfloat16, to an OrtValue on the host."""
    from onnx import numpy_helper

    tensor = numpy_helper.from_array(array.astype(numpy_type(element), casting="no"))
    value = import_ort().OrtValue.ortvalue_from_shape_and_type(array.shape, tensor.data_type)
    ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
    return value
