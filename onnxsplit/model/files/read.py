"""Reading a model, from a file, a folder or memory, while its weights stay where they lie.

The scanner walks the wire format and encodes each message anew. A tensor's large data, embedded or
external, is put in the store and replaced by a marker. Small external data is embedded. A long list
attribute becomes a *stub*, which keeps only the first element, and a marker for the whole
attribute.
"""

import itertools
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from ...errors import MAX_NESTING, MAX_NODES, InputError, InputTypeError, too_deep, too_many_nodes
from ...ort.sessions import InMemoryModel
from ...progress import phase
from . import wire
from .companions import folder_around, open_model_folder
from .data_files import DataFiles, with_context_files
from .model import Copied, Item, Model, weight_type
from .payloads import FileRange, InMemory, Joined, Payload
from .store import LARGE, Content, Store, byte_size, data_field
from .wire import Field, Kind, WireError

_EXPORT = "Export the model to ONNX first, with torch.onnx.export or optimum-cli."

LONG_LIST = 1 << 14
"""The size in bytes from which an attribute that lists numbers or strings is a payload."""

# The numbers of fields, as onnx.proto has them.
_VARINT_DATA = 5, 7, 11  # int32_data, int64_data and uint64_data
_TENSOR_DATA = {
    *(wire.delimited(number) for number in (4, 6, 9, 10, *_VARINT_DATA)),
    *(number << 3 for number in _VARINT_DATA),  # the same, not packed
    4 << 3 | 5,  # one float of float_data
    10 << 3 | 1,  # one double of double_data
}
_PACKED_VARINTS = {wire.delimited(number) for number in _VARINT_DATA}
_PACKED_WIDTHS = {wire.FLOAT_DATA: 4, wire.DOUBLE_DATA: 8}
_FLAT = {
    *(AttributeProto.FLOAT, AttributeProto.INT, AttributeProto.STRING),
    *(AttributeProto.FLOATS, AttributeProto.INTS, AttributeProto.STRINGS),
}
_LIST_NUMBERS, _STRINGS = (7, 8, 9), wire.delimited(9)  # an attribute's floats, ints and strings
_SINGULAR = {
    Kind.ATTRIBUTE: {wire.delimited(number) for number in (5, 6, 22)},  # t, g, sparse_tensor
    Kind.SPARSE: {wire.delimited(1), wire.delimited(2)},  # values, indices
}
_CONTINUES = bytes(byte >> 7 for byte in range(256))

ModelSource = ModelProto | str | os.PathLike[str]

_ITEM_FIELDS = ("node", "initializer", "sparse_initializer")


class _Scanned:
    """The encoded fragments of a model, gathered field by field."""

    def __init__(self) -> None:
        self.store = Store()
        self.header: list[bytes] = []
        self.items: dict[Kind, list[bytes]] = {kind: [] for kind in Kind}

    def model(self) -> Model:
        """Parse the fragments, and return the model that they make."""
        # One parse for all the nodes: a message apiece costs far more time and memory.
        fields = wire.CHILDREN[Kind.GRAPH].items()
        graph = GraphProto.FromString(
            b"".join(wire.repeated(tag, self.items[kind]) for tag, kind in fields)
        )
        functions = ModelProto.FromString(
            wire.repeated(wire.FUNCTION, self.items[Kind.FUNCTION])
        ).functions
        return Model(
            ModelProto.FromString(b"".join(self.header)),
            self._paired(graph.node, Kind.NODE),
            self._paired(graph.initializer, Kind.TENSOR)
            + self._paired(graph.sparse_initializer, Kind.SPARSE),
            self._paired(functions, Kind.FUNCTION),
            self.store,
        )

    def _paired(self, protos: Iterable[Message], kind: Kind) -> list[Item[Any]]:
        encoded = self.items[kind]
        return list(
            map(Item, protos, encoded, map(self.store.full_size if self.store else len, encoded))
        )


def read_model(source: ModelSource) -> Model:
    """Read a model from a ModelProto, a file or a folder. Only a folder gives it companions."""
    if not isinstance(source, ModelProto | str | os.PathLike):
        raise InputTypeError(f"a model is a ModelProto or a path, not {type(source).__name__}.")
    with phase("read"):
        if isinstance(source, ModelProto):
            return _from_proto(source)
        if not os.path.isdir(source):
            return with_context_files(read_file(Path(source)))
        folder = open_model_folder(Path(source))
        return replace(with_context_files(read_file(folder.model)), folder=folder)


def read_to_split(source: ModelSource, bare: bool) -> Model:
    """Read a model with the companions that its parts are to get, or with none if `bare`.

    A file that lies in a model's repository gets that repository's companions.
    """
    model = read_model(source)
    if bare:
        return replace(model, folder=None)
    if model.path and not model.folder:
        return replace(model, folder=folder_around(model.path))
    return model


def read_file(path: Path) -> Model:
    """Read one .onnx file and locate its external data. Raise InputError if either fails."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file"
            raise InputError(f"{str(path)!r} is {what}. Give the path of an .onnx file.")
        files = DataFiles(path)
        model = _scan(FileRange(path.resolve(), 0, status.st_size), files)
    except FileNotFoundError as error:
        raise InputError(f"{str(path)!r} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}.") from error
    except WireError as error:
        raise not_a_model(path, str(error)) from error
    except DecodeError as error:
        if re.search("Depth|nesting", str(error)):  # the words of its C and Python parsers
            raise too_deep() from error
        raise not_a_model(path, "protobuf cannot parse it") from error
    if fault := _missing_from(model.header):
        raise not_a_model(path, fault)
    return replace(model, path=path, data_files=files.paths, data_locations=files.locations)


def read_stored(source: Path | InMemoryModel) -> Model:
    """Read a model from its file or its bytes, as a session would take it."""
    if isinstance(source, Path):
        return read_file(source)
    source.check_files()
    if source.data_folder is None:
        return _scan(InMemory(source.encoded), None)
    files = DataFiles(path := source.data_folder / "skeleton.onnx")
    model = _scan(InMemory(source.encoded), files)
    return replace(model, path=path, data_files=files.paths, data_locations=files.locations)


def _scan(source: Payload, files: DataFiles | None) -> Model:
    """Scan a model's file into its header and its items, leaving the payloads in place."""
    found = _Scanned()
    scanner = Scanner(source, found.store, files)
    reader, kinds = scanner.reader, wire.CHILDREN[Kind.GRAPH]
    lists = {tag: found.items[kind] for tag, kind in kinds.items()}
    for tag, start, body, end in reader.fields(0, source.size):
        if tag == wire.FUNCTION:
            found.items[Kind.FUNCTION].append(scanner.scan(Kind.FUNCTION, body, end))
        elif tag == wire.GRAPH:
            rest = []
            for inner, first, inner_body, last in reader.fields(body, end):
                if inner in kinds:
                    lists[inner].append(scanner.scan(kinds[inner], inner_body, last))
                else:
                    rest.append(reader.take(first, last))
            found.header.append(wire.field(wire.GRAPH, b"".join(rest)))
        else:
            found.header.append(reader.take(start, end))
    return found.model()


def _from_proto(proto: ModelProto) -> Model:
    """Scan a ModelProto item by item, since the whole may be past protobuf's limit of 2 GiB."""
    if fault := _missing_from(proto):
        raise InputError(f"the ModelProto is not a model: {fault}. Load one with onnx.load.")
    found = _Scanned()
    header = ModelProto(**_fields_of(proto, but=("graph", "functions")))
    header.graph.CopyFrom(GraphProto(**_fields_of(proto.graph, but=_ITEM_FIELDS)))
    found.header.append(header.SerializeToString())
    graph = proto.graph
    for message in (*graph.node, *graph.initializer, *graph.sparse_initializer, *proto.functions):
        found.items[wire.kind_of(message)].append(_scan_message(message, found.store))
    model = found.model()
    for weight in model.weights:
        if is_unloaded(weight.proto):
            weight.size += byte_size(weight_type(weight.proto), weight.proto.dims)
    return model


def make_item(proto: Copied, store: Store) -> Item[Copied]:
    """Make an item of a new or edited message, just as if it had been read from a file."""
    encoded = _scan_message(proto, store)
    return Item(type(proto).FromString(encoded), encoded, store.full_size(encoded))


def _scan_message(message: Message, store: Store) -> bytes:
    source = InMemory(message.SerializeToString())
    return Scanner(source, store, None).scan(wire.kind_of(message), 0, source.size)


def is_unloaded(weight: Message) -> bool:
    """Tell whether a weight of a ModelProto still refers to external data, in no known folder."""
    return isinstance(weight, TensorProto) and weight.data_location == TensorProto.EXTERNAL


def _fields_of(message: Message, but: tuple[str, ...]) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name not in but}


def _missing_from(header: ModelProto) -> str | None:
    """Say which essential of a model a header lacks, if any."""
    if not header.HasField("graph"):
        return "it has no graph"
    if not header.opset_import:
        return "it names no opset"
    return None if header.graph.output else "its graph has no outputs"


def not_a_model(path: Path, fault: str) -> InputError:
    """Return an error that says what a file is, by its first bytes, or else gives `fault`."""
    with path.open("rb") as file:
        start = file.read(256)
    return InputError(f"{str(path)!r} {_verdict(start, fault)}")


def _verdict(start: bytes, fault: str) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not start:
        return "is empty. Download or export the model again."
    if text.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Fetch the model with `git lfs pull`."
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        return "is an HTML page, not a model. Download it again from the link to the raw file."
    if start[4:8] == b"ORTM":
        return "is in onnxruntime's .ort format. Split the .onnx file that it was made from."
    if start[8:10] == b'{"':
        return f"is a safetensors file, which holds weights but no graph. {_EXPORT}"
    if start.startswith(b"PK\3\4"):
        return f"is a zip archive, such as a PyTorch checkpoint, not an ONNX model. {_EXPORT}"
    if start[0] == 0x80 and start[1:2] in b"\2\3\4\5":
        return f"is a pickle, such as a PyTorch checkpoint, not an ONNX model. {_EXPORT}"
    if start.startswith(b"\x1f\x8b"):
        return "is compressed with gzip. Unpack it first."
    if start[0] == 0x08:  # ir_version, with which exporters begin
        return f"is truncated or damaged: {fault}. Download or export the model again."
    return f"is not an ONNX model: {fault}. Give the path of a binary .onnx file."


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
