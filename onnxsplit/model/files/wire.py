"""Reading and writing protobuf's wire format, and the fields in which ONNX nests its messages."""

from collections.abc import Iterable, Iterator
from enum import Enum
from functools import lru_cache

from .payloads import Payload

_WINDOW = 1 << 15
_LONGEST_HEAD = 15  # a tag of five bytes and a varint of ten
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

_SHORT_DELIMITED = frozenset(range(8 | _DELIMITED, 0x80, 8))

Field = tuple[int, int, int, int]
"""A field's tag, and the offsets of its start, its body and its end."""


class WireError(Exception):
    """The bytes are not a well-formed message."""


def delimited(number: int) -> int:
    """Return the tag of a length-delimited field."""
    return number << 3 | _DELIMITED


class Kind(Enum):
    """The ONNX messages that can hold a payload."""

    GRAPH = "GraphProto"
    NODE = "NodeProto"
    ATTRIBUTE = "AttributeProto"
    FUNCTION = "FunctionProto"
    SPARSE = "SparseTensorProto"
    TENSOR = "TensorProto"

    __hash__ = object.__hash__  # Enum's own is Python code, and kinds key the scanner's tables


def kind_of(message: object) -> Kind:
    return Kind(type(message).__name__)


GRAPH, FUNCTION = delimited(7), delimited(25)  # in a model
NODE, INITIALIZER, SPARSE_INITIALIZER = delimited(1), delimited(5), delimited(15)  # in a graph
FLOAT_DATA, RAW_DATA, DOUBLE_DATA = delimited(4), delimited(9), delimited(10)  # in a tensor
EXTERNAL_DATA, DATA_LOCATION = delimited(13), 14 << 3

CHILDREN: dict[Kind, dict[int, Kind]] = {
    Kind.GRAPH: {NODE: Kind.NODE, INITIALIZER: Kind.TENSOR, SPARSE_INITIALIZER: Kind.SPARSE},
    Kind.NODE: {delimited(5): Kind.ATTRIBUTE},
    Kind.ATTRIBUTE: {
        **dict.fromkeys([delimited(5), delimited(10)], Kind.TENSOR),
        **dict.fromkeys([delimited(6), delimited(11)], Kind.GRAPH),
        **dict.fromkeys([delimited(22), delimited(23)], Kind.SPARSE),
    },
    Kind.FUNCTION: {delimited(7): Kind.NODE, delimited(11): Kind.ATTRIBUTE},
    Kind.SPARSE: dict.fromkeys([delimited(1), delimited(2)], Kind.TENSOR),
    Kind.TENSOR: {},
}
"""For each kind of message, the kinds that it can hold, by the tags of their fields."""


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@lru_cache(maxsize=4096)
def head(tag: int, length: int) -> bytes:
    """Return what precedes the body of a length-delimited field."""
    return varint(tag) + varint(length)


def field(tag: int, body: bytes) -> bytes:
    """Encode a length-delimited field."""
    return head(tag, len(body)) + body


def repeated(tag: int, bodies: Iterable[bytes]) -> bytes:
    """Encode a length-delimited field for each of the bodies."""
    return b"".join([fragment for body in bodies for fragment in (head(tag, len(body)), body)])


class Reader:
    """A reader that walks a message's fields through a small window, and skips their bodies."""

    def __init__(self, source: Payload) -> None:
        self.source = source
        self._base = 0
        self._window = b""

    def take(self, start: int, stop: int) -> bytes:
        """Return the bytes between two offsets, from the window if it has them."""
        if self._base <= start and stop <= self._base + len(self._window):
            return self._window[start - self._base : stop - self._base]
        return self.source.read(start, stop)

    def fields(self, start: int, stop: int) -> Iterator[Field]:
        """Yield the fields between two offsets. Raise WireError if they are not well formed."""
        size = self.source.size
        while start < stop:
            base, window = self._base, self._window
            loaded = base + len(window)
            if start < base or (start + _LONGEST_HEAD > loaded and loaded < size):
                base = self._base = start
                window = self._window = self.source.read(start, min(start + _WINDOW, size))
            at = start - base
            if at + 2 <= len(window) and window[at] in _SHORT_DELIMITED and window[at + 1] < 0x80:
                end = start + 2 + window[at + 1]  # the commonest field by far: a short message
                if end <= stop:
                    yield window[at], start, start + 2, end
                    start = end
                    continue
            tag, at = _varint_at(window, at, 5)
            wire_type = tag & 7
            if not 8 <= tag < 1 << 32:
                raise WireError(f"byte {start:,} does not start a field")
            if wire_type == _DELIMITED:
                length, at = _varint_at(window, at, 5)
            elif wire_type == _VARINT:
                length = _varint_at(window, at, 10)[1] - at
            elif wire_type in (_FIXED32, _FIXED64):
                length = 4 if wire_type == _FIXED32 else 8
            else:
                raise WireError(f"byte {start:,} does not start a field")
            end = base + at + length
            if end > stop:
                raise WireError(f"the field at byte {start:,} lacks {end - stop:,} of its bytes")
            yield tag, start, base + at, end
            start = end


def _varint_at(data: bytes, at: int, longest: int) -> tuple[int, int]:
    """Return the varint at `at`, and the offset after it."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for index, byte in enumerate(data[at : at + longest]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise WireError("a number in it does not end")
