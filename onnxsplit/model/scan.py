"""Reading a message's structure while leaving its large payloads where they lie.

The scanner walks the wire format and encodes each message anew. A tensor's large data, embedded or
external, is put in the store and replaced by a marker. Small external data is embedded. A long list
attribute becomes a *stub*, which keeps only the first element, and a marker for the whole
attribute.
"""

import itertools
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from onnx import AttributeProto, NodeProto, TensorProto

from ..limits import MAX_NESTING, MAX_NODES, too_deep, too_many_nodes
from . import wire
from .external import DataFiles
from .payload import Joined, Payload
from .store import Content, Store
from .tensors import LARGE, data_field
from .wire import Field, Kind, WireError

LONG_LIST = 1 << 14
"""The size in bytes from which an attribute that lists numbers or strings is a payload."""

_TENSOR_DATA = {
    *(wire.delimited(number) for number in (4, 5, 6, 7, 9, 10, 11)),
    *(number << 3 for number in (5, 7, 11)),  # the same numbers, not packed
    4 << 3 | 5,
    10 << 3 | 1,
}
_PACKED_VARINTS = {wire.delimited(number) for number in (5, 7, 11)}
_PACKED_WIDTHS = {wire.FLOAT_DATA: 4, wire.DOUBLE_DATA: 8}
_FLAT = {
    *(AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING),
    *(AttributeProto.FLOATS, AttributeProto.INTS, AttributeProto.STRINGS),
}
_LIST_NUMBERS, _STRINGS = (7, 8, 9), wire.delimited(9)
_SINGULAR = {
    Kind.ATTRIBUTE: {wire.delimited(number) for number in (5, 6, 22)},
    Kind.SPARSE: {wire.delimited(1), wire.delimited(2)},
}
_CONTINUES = bytes(byte >> 7 for byte in range(256))


class Scanner:
    """A reader of the messages in one source, which leaves a marker for each payload."""

    def __init__(self, source: Payload, store: Store, files: DataFiles | None) -> None:
        """Payloads go into `store`. Without `files`, references to external data are kept."""
        self.reader = wire.Reader(source)
        self._source, self._store, self._files = source, store, files
        self._counts = dict.fromkeys(Kind, 0)

    def scan(self, kind: Kind, start: int, stop: int, depth: int = 0) -> bytes:
        """Return the message between two offsets, with a marker for each payload."""
        self._counts[kind] += 1
        if self._counts[kind] > MAX_NODES:
            raise too_many_nodes()
        if stop - start < LARGE:
            encoded = self.reader.take(start, stop)
            if b"location" not in encoded:  # the key that all external data has
                return encoded
        if kind is Kind.NODE and stop - start < LONG_LIST:
            encoded = self.reader.take(start, stop)
            if all(each.type in _FLAT for each in NodeProto.FromString(encoded).attribute):
                return encoded
        if kind is Kind.TENSOR:
            return self._tensor(start, stop)
        depth += kind is Kind.GRAPH
        if depth > MAX_NESTING:
            raise too_deep()
        fragments, seen = [], set()
        for tag, first, body, end in self.reader.fields(start, stop):
            if child := wire.CHILDREN[kind].get(tag):
                if tag in seen and tag in _SINGULAR.get(kind, ()):
                    raise WireError(f"the field at byte {first:,} is given twice")
                seen.add(tag)
                fragments.append(wire.field(tag, self.scan(child, body, end, depth)))
            elif kind is Kind.ATTRIBUTE and tag >> 3 in _LIST_NUMBERS and not seen:
                return self._list_attribute(start, stop, (tag, first, body, end))
            else:
                fragments.append(self.reader.take(first, end))
        return b"".join(fragments)

    def _list_attribute(self, start: int, stop: int, first: Field) -> bytes:
        """Return a list attribute whole if it is short, or else as a stub and a marker.

        Each element is a field of its own, so protobuf walks them far faster than Python can.
        """
        encoded = self.reader.take(start, stop)
        if len(encoded) < LONG_LIST:
            return encoded
        brief = _attribute_without_strings().FromString(encoded)
        brief.DiscardUnknownFields()
        del brief.ints[1:], brief.floats[1:]
        stub: bytes = brief.SerializeToString()
        if first[0] == _STRINGS:
            stub += self.reader.take(first[1], first[3])
        return stub + self._store.add(Content(self._source.span(start, stop), 0, len(stub)))

    def _tensor(self, start: int, stop: int) -> bytes:
        """Return a tensor with a marker for its data if that is large, or else with the data."""
        other: list[Field] = []
        stretches: list[list[int]] = []  # stretches of neighbouring data fields
        count, place, last = 0, 0, (0, 0, 0, 0)
        for found in self.reader.fields(start, stop):
            tag, first, _, end = found
            if tag not in _TENSOR_DATA:
                other.append(found)
                continue
            self._check_packing(found)
            count, place, last = count + 1, len(other), found
            if stretches and stretches[-1][1] == first:
                stretches[-1][1] = end
            else:
                stretches.append([first, end])
        fragments = [self.reader.take(first, end) for _, first, _, end in other]
        if self._files and any(tag == wire.DATA_LOCATION for tag, *_ in other):
            tensor = TensorProto.FromString(b"".join(fragments))
            if tensor.data_location == TensorProto.EXTERNAL:
                kept = [tag not in (wire.EXTERNAL_DATA, wire.DATA_LOCATION) for tag, *_ in other]
                data = data_field(self._files.locate(tensor), self._store)
                return b"".join([*itertools.compress(fragments, kept), data])
        if count == 1:
            content = Content(self._source.span(last[2], last[3]), last[0])
        else:
            content = Content(Joined(*itertools.starmap(self._source.span, stretches)))
        if content.payload.size < LARGE:
            return self.reader.take(start, stop)
        fragments.insert(place, self._store.add(content))
        return b"".join(fragments)

    def _check_packing(self, found: Field) -> None:
        """Raise WireError for a field of packed numbers that protobuf would refuse."""
        tag, first, body, end = found
        broken = (end - body) % _PACKED_WIDTHS.get(tag, 1) != 0
        if tag in _PACKED_VARINTS:
            flags = b""
            for chunk in self._source.span(body, end).chunks():
                flags = flags[-9:] + chunk.translate(_CONTINUES)
                broken |= b"\1" * 10 in flags
            broken |= flags.endswith(b"\1")
        if broken:
            raise WireError(f"the numbers packed at byte {first:,} are incomplete")


@cache
def _attribute_without_strings() -> Any:
    """Make a variant of AttributeProto that skips `strings`, and so parses ten times as fast."""
    file = descriptor_pb2.FileDescriptorProto(
        name="onnxsplit.proto",
        package="onnxsplit",
        dependency=[AttributeProto.DESCRIPTOR.file.name],
    )
    variant = file.message_type.add()
    AttributeProto.DESCRIPTOR.CopyToProto(variant)
    variant.field.remove(next(field for field in variant.field if field.name == "strings"))
    pool = descriptor_pool.Default()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"onnxsplit.{variant.name}"))
