"""Encoding a model, with its payloads streamed back in or stored beside it."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Literal

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from ...arguments import option
from ...errors import MAX_MESSAGE_BYTES, InfeasibleError
from ...ort.sessions import InMemoryModel
from ...units import format_size
from . import wire
from .data_files import context_names, context_nodes
from .model import Item, Model, copy_of
from .payloads import FileRange, InMemory, Joined, Payload, write_files
from .store import LARGE, MARKER, Store, has_markers, markers, raw_bytes
from .wire import Kind

ExternalData = Literal["auto", "always", "never"]
Place = Callable[[Payload], tuple[str, int] | None]
"""A function that gives the file and offset for a tensor's data, or None to embed the data."""
Fragments = list[bytes | Payload]

_NEAR_THE_LIMIT = MAX_MESSAGE_BYTES - (64 << 20)
_PAGE, _CACHE_LINE, _PAGE_ALIGNED_FROM = 4096, 64, 1 << 20
_LONGEST_SHAPE_OPERAND = 1 << 20
_GRAPH_TAGS = {kind: tag for tag, kind in wire.CHILDREN[Kind.GRAPH].items()}


@dataclass(frozen=True)
class EncodedModel:
    """The files of a model by name, sized but not yet written. The .onnx file comes first."""

    files: dict[str, Payload]

    @property
    def size(self) -> int:
        return sum(payload.size for payload in self.files.values())


def encode_files(model: Model, name: str, external_data: ExternalData) -> EncodedModel:
    """Lay a model out as the file `name`, any external data in `name.data`, and its contexts.

    With "auto", the data is external if the source's was, or if the model is near protobuf's limit.
    Raise InfeasibleError if the .onnx file would exceed that limit.
    """
    data: Fragments = []
    end = 0

    def append(payload: Payload) -> tuple[str, int]:
        nonlocal end
        padding = -end % (_PAGE if payload.size >= _PAGE_ALIGNED_FROM else _CACHE_LINE)
        data.extend([bytes(padding), payload])
        end += padding + payload.size
        return f"{name}.data", end - payload.size

    external = external_data == "always" or (
        external_data == "auto" and (bool(model.data_files) or model.size > _NEAR_THE_LIMIT)
    )
    main = _encode(model, append if external else None)
    if main.size > MAX_MESSAGE_BYTES:
        raise InfeasibleError(
            f"{name!r} would be {format_size(main.size)}, and an .onnx file holds at most 2 GiB. "
            + ("Ask for more parts." if external else f"Pass {option('external_data', 'auto')}.")
        )
    files = {name: main, f"{name}.data": Joined(*data)} if data else {name: main}
    named = context_names(context_nodes(model)) if model.context_files else []
    return EncodedModel(files | {n: file for n, file in model.context_files.items() if n in named})


def encode_mapped(model: Model) -> InMemoryModel:
    """Encode a model for a session, with its weights as external data in their present files.

    A weight that is not one range of a file is embedded.
    """
    if model.path is None:
        return InMemoryModel(_encode(model, None).whole(), None)
    files = [model.path.resolve(), *model.data_files]
    folder = Path(os.path.commonpath([path.parent for path in files]))

    def in_place(payload: Payload) -> tuple[str, int] | None:
        if isinstance(payload, FileRange):
            return payload.path.relative_to(folder).as_posix(), payload.offset
        return None

    return InMemoryModel(_encode(model, in_place).whole(), folder)


def with_weights_in_files(model: Model, scratch: Path) -> Model:
    """Return a model whose weights that are not one range of a file are written to `scratch`.

    `encode_mapped` would otherwise have to load those, such as slices by column. Only raw data is
    written. The model is returned as it is if it has no file, or is on another drive than
    `scratch`.
    """
    if not model.path or model.path.resolve().drive != scratch.resolve().drive:
        return model
    store = Store(model.store)
    files: dict[str, Payload] = {}
    for item in model.weights:
        for marker in markers(item.encoded):
            content, name = store[marker], f"weight-{len(files)}"
            if content.tag == wire.RAW_DATA and not isinstance(content.payload, FileRange):
                files[name] = content.payload
                stored = FileRange(scratch.resolve() / name, 0, content.payload.size)
                store[marker] = content._replace(payload=stored)
    write_files(scratch, files)
    written = (scratch.resolve() / name for name in files)
    return replace(model, store=store, data_files=(*model.data_files, *written))


def to_proto(model: Model) -> ModelProto:
    """Load a model with all its payloads, item by item, as it may be past protobuf's limit."""
    proto = copy_of(model.header)
    for item in (*model.nodes, *model.weights):
        kind = wire.kind_of(item.proto)
        fragments = _field(_GRAPH_TAGS[kind], kind, item.encoded, model.store)
        proto.graph.MergeFromString(Joined(*fragments).whole())
    for function in model.functions:
        fragments = _field(wire.FUNCTION, Kind.FUNCTION, function.encoded, model.store)
        proto.MergeFromString(Joined(*fragments).whole())
    return proto


def node_proto(item: Item[NodeProto], store: Store) -> NodeProto:
    """Load one node with all its payloads."""
    fragments = _field(wire.NODE, Kind.NODE, item.encoded, store)
    return GraphProto.FromString(Joined(*fragments).whole()).node[0]


def _encode(model: Model, place: Place | None) -> Payload:
    """Return a model's bytes. With `place`, its large tensors refer to external data."""
    header = copy_of(model.header)
    header.ClearField("graph")
    in_the_graph: dict[int, Fragments] = defaultdict(list)
    for proto_type, items in groupby([*model.nodes, *model.weights], lambda i: type(i.proto)):
        kind = Kind(proto_type.__name__)
        tag = _GRAPH_TAGS[kind]
        for marked, alike in groupby([item.encoded for item in items], has_markers):
            if not marked:
                in_the_graph[tag].append(wire.repeated(tag, alike))
            for encoded in alike if marked else ():
                in_the_graph[tag] += _field(tag, kind, encoded, model.store, place)
    graph = _in_field_order(model.header.graph.SerializeToString(), in_the_graph)
    functions: Fragments = []
    for function in model.functions:
        functions += _field(wire.FUNCTION, Kind.FUNCTION, function.encoded, model.store, place)
    graph_field: Fragments = [wire.head(wire.GRAPH, graph.size), graph]
    fields = {wire.GRAPH: graph_field, wire.FUNCTION: functions}
    return _in_field_order(header.SerializeToString(), fields)


def _in_field_order(message: bytes, fields: Mapping[int, Fragments]) -> Payload:
    """Add fields, by their tags, to a message at the places where protobuf would write them.

    Any order is valid, but OpenVINO recognises a model by its first three fields.
    """
    reader, start = wire.Reader(InMemory(message)), 0
    fragments: Fragments = []
    for tag in sorted(fields):
        later = (first for other, first, _, _ in reader.fields(start, len(message)) if other > tag)
        stop = next(later, len(message))
        fragments += [message[start:stop], *fields[tag]]
        start = stop
    return Joined(*fragments, message[start:])


def _field(
    tag: int, kind: Kind, encoded: bytes, store: Store, place: Place | None = None
) -> Fragments:
    """Return a message as the field `tag`, with each marker replaced by what it stands for."""
    if not has_markers(encoded):
        return [wire.field(tag, encoded)]
    if kind is Kind.SPARSE:
        place = None  # onnx.checker reads the indices, and so refuses external ones
    outside = _external_fields(encoded, store, place) if kind is Kind.TENSOR and place else None
    fragments: Fragments = []
    for inner, start, body, end in wire.Reader(InMemory(encoded)).fields(0, len(encoded)):
        if inner == MARKER and (content := store.get(encoded[start:end])):
            if kind is Kind.ATTRIBUTE:  # the content is the whole attribute, stub included
                fragments = [content.payload]
                break
            fragments.append(outside or content.fields())
        elif child := wire.CHILDREN[kind].get(inner):
            fragments += _field(inner, child, encoded[body:end], store, place)
        elif not (outside and inner in (wire.EXTERNAL_DATA, wire.DATA_LOCATION)):
            fragments.append(encoded[start:end])
    size = sum(
        len(fragment) if isinstance(fragment, bytes) else fragment.size for fragment in fragments
    )
    return [wire.head(tag, size), *fragments]


def _external_fields(encoded: bytes, store: Store, place: Place) -> bytes | None:
    """Return the fields that point at a tensor's data, or None if it must stay embedded."""
    tensor = TensorProto.FromString(encoded)
    if tensor.data_type == TensorProto.STRING:
        return None
    data = raw_bytes(tensor, store)
    # Shape inference reads such tensors (the sizes of a Split), and cannot follow them outside.
    may_give_shapes = (
        len(tensor.dims) < 2
        and tensor.data_type in (TensorProto.INT64, TensorProto.INT32)
        and data.size < _LONGEST_SHAPE_OPERAND
    )
    if data.size < LARGE or may_give_shapes or not (spot := place(data)):
        return None
    pointer = TensorProto(data_location=TensorProto.EXTERNAL)
    for key, value in {"location": spot[0], "offset": spot[1], "length": data.size}.items():
        pointer.external_data.add(key=key, value=str(value))
    return pointer.SerializeToString()
