"""Opening a model, from a file, a folder or memory, without loading its weights."""

import os
import re
import stat
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError, Message
from onnx import GraphProto, ModelProto, TensorProto

from ..errors import InputError, InputTypeError
from ..limits import too_deep
from ..ort.sessions import InMemoryModel
from ..progress import phase
from . import wire
from .contexts import with_context_files
from .diagnose import not_a_model
from .external import DataFiles
from .folder import folder_around, open_model_folder
from .model import Copied, Item, Model, weight_type
from .payload import FileRange, InMemory, Payload
from .scan import Scanner
from .store import Store
from .tensors import byte_size
from .wire import Kind, WireError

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
