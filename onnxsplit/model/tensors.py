"""Getting the sizes and bytes of tensors, whether they hold their data or a marker for it."""

import math
from collections.abc import Iterable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from ..errors import InputError
from . import wire
from .payload import InMemory, Payload
from .store import Content, Store
from .stream import WRITERS

LARGE = 1024
"""The size in bytes from which a tensor's data is a payload, and may be stored externally."""

_NARROW_TYPES = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}
_SAME_AS_RAW = (wire.RAW_DATA, wire.FLOAT_DATA, wire.DOUBLE_DATA)


@cache
def element_bits(element_type: int) -> int:
    """Return the bits in one element; a string, or a type that onnx lacks, counts as a pointer."""
    if element_type not in helper.get_all_tensor_dtypes():
        return 64
    name = TensorProto.DataType.Name(element_type).removeprefix("U")
    narrow = [bits for prefix, bits in _NARROW_TYPES.items() if name.startswith(prefix)]
    return narrow[0] if narrow else 8 * helper.tensor_dtype_to_np_dtype(element_type).itemsize


def byte_size(element_type: int, dims: Iterable[int]) -> int:
    return (math.prod(dims) * element_bits(element_type) + 7) // 8


def raw_bytes(tensor: TensorProto, store: Store) -> Payload:
    """Return a numeric tensor's elements as `raw_data` would hold them."""
    content = store.content_of(tensor)
    if content is None:
        return InMemory(_as_raw(tensor))
    return content.payload if content.tag in _SAME_AS_RAW else _Decoded(tensor, content)


def to_array(tensor: TensorProto, store: Store) -> NDArray[np.generic]:
    """Load a tensor as an array, reading its payload if it has one."""
    content = store.content_of(tensor)
    return numpy_helper.to_array(_filled(tensor, content) if content else tensor)


def from_payload(
    name: str, element_type: int, dims: Iterable[int], data: Payload, store: Store
) -> TensorProto:
    """Make a tensor as the scanner would have left it: with a marker if its data is large."""
    tensor = TensorProto(name=name, data_type=element_type, dims=dims)
    tensor.MergeFromString(data_field(data, store))
    return tensor


def data_field(data: Payload, store: Store) -> bytes:
    """Return a `raw_data` field for small data, and a marker for large."""
    if data.size < LARGE:
        return wire.field(wire.RAW_DATA, data.whole())
    return store.add(Content(data, wire.RAW_DATA))


class _Decoded(Payload):
    """The raw form of a tensor whose elements are stored as varints."""

    def __init__(self, tensor: TensorProto, content: Content) -> None:
        self.tensor, self.content = tensor, content
        self.size = byte_size(tensor.data_type, tensor.dims)

    def read(self, start: int, stop: int) -> bytes:
        return _decode(self)[start:stop]


@lru_cache(maxsize=WRITERS)  # varints allow no random access, so each writer holds one tensor
def _decode(payload: _Decoded) -> bytes:
    return _as_raw(_filled(payload.tensor, payload.content))


def _filled(tensor: TensorProto, content: Content) -> TensorProto:
    return TensorProto.FromString(tensor.SerializeToString() + content.fields().whole())


def _as_raw(tensor: TensorProto) -> bytes:
    if tensor.HasField("raw_data"):
        return tensor.raw_data
    try:
        return numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"the data of {tensor.name!r} does not match its type and shape. "
            "Export the model again."
        ) from error
