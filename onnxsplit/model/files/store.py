"""Where large payloads wait while their messages are handled, and reading tensors from there.

A message that lost a payload holds a *marker* in its place: a field that protobuf does not know
and therefore carries through every copy and edit. The writer puts the payload back.
"""

import itertools
import math
import os
import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from ...errors import InputError
from . import wire
from .payloads import WRITERS, InMemory, Joined, Payload

MARKER = wire.delimited(2**29 - 1)

# Random, so that no file can hold a marker and thereby name another file's bytes.
_PREFIX = wire.head(MARKER, 20) + os.urandom(12)
_PATTERN = re.compile(re.escape(_PREFIX) + b".{8}", re.DOTALL)
_serials = itertools.count()

LARGE = 1024
"""The size in bytes from which a tensor's data is a payload, and may be stored externally."""

_NARROW_TYPES = {"INT2": 2, "INT4": 4, "FLOAT4": 4, "FLOAT6": 6}
_SAME_AS_RAW = (wire.RAW_DATA, wire.FLOAT_DATA, wire.DOUBLE_DATA)


class Content(NamedTuple):
    """What a marker stands for: the body of the field `tag`, or whole fields if `tag` is 0."""

    payload: Payload
    tag: int = 0
    stub_size: int = 0
    """The size of the stub beside the marker. The payload repeats the stub, and so replaces it."""

    def fields(self) -> Payload:
        """Return the content as whole encoded fields, with their tags and lengths."""
        if not self.tag:
            return self.payload
        return Joined(wire.head(self.tag, self.payload.size), self.payload)


class Store(dict[bytes, Content]):
    """The content that each marker stands for. Markers are never reused, so each is a stable id."""

    def add(self, content: Content) -> bytes:
        """Keep some content, and return a new marker for it."""
        marker = _PREFIX + next(_serials).to_bytes(8, "little")
        self[marker] = content
        return marker

    def content_of(self, message: Message) -> Content | None:
        """Return the content of the marker in a tensor or a list attribute, if it has one."""
        found = markers(message.SerializeToString())
        return self[found[0]] if found else None

    def full_size(self, encoded: bytes) -> int:
        """Return the size of a message with its payloads back in place."""
        if _PREFIX not in encoded:
            return len(encoded)
        gained = (self[m].payload.size - self[m].stub_size - len(m) for m in markers(encoded))
        return len(encoded) + sum(gained)


def has_markers(encoded: bytes) -> bool:
    return _PREFIX in encoded


def markers(encoded: bytes) -> list[bytes]:
    return _PATTERN.findall(encoded)


def blank_markers(encoded: bytes) -> bytes:
    """Make all markers alike, so that messages compare by structure alone."""
    return _PATTERN.sub(lambda match: _PREFIX, encoded)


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


def list_has_marker(attribute: AttributeProto) -> bool:
    """Tell whether an attribute is only the stub of a long list, whose elements are a payload."""
    listed = attribute.ints or attribute.floats or attribute.strings
    return bool(listed) and has_markers(attribute.SerializeToString())


def loaded(attribute: AttributeProto, store: Store) -> AttributeProto:
    """Return a list attribute with all of its elements."""
    content = store.content_of(attribute) if list_has_marker(attribute) else None
    return AttributeProto.FromString(content.payload.whole()) if content else attribute
