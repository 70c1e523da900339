"""Comparing nodes, weights and functions byte for byte, however their data is stored."""

from collections.abc import Iterator
from typing import Any

from onnx import FunctionProto, NodeProto, TensorProto

from ..model.model import Item, copy_of
from ..model.store import Store, blank_markers, markers
from ..model.tensors import raw_bytes
from ..model.walk import all_tensors


def difference(ours: Item[Any], our_store: Store, theirs: Item[Any], store: Store) -> str | None:
    """Say how two items differ, or return None if they do not."""
    if ours.encoded == theirs.encoded:
        return None
    our_form, our_tensors = _normal_form(ours)
    form, tensors = _normal_form(theirs)
    if blank_markers(our_form) != blank_markers(form):
        return "differs"
    for our_marker, marker in zip(markers(our_form), markers(form), strict=True):
        our_content, content = our_store[our_marker], store[marker]
        left, right = our_content.payload, content.payload
        if our_content.tag != content.tag and marker in tensors:
            left = raw_bytes(our_tensors[our_marker], our_store)
            right = raw_bytes(tensors[marker], store)
        if (offset := left.first_difference(right)) is not None:
            return f"differs at byte {offset:,} of its data"
    return None


def _normal_form(item: Item[Any]) -> tuple[bytes, dict[bytes, TensorProto]]:
    """Return an item's canonical encoding, and the tensor that holds each marker."""
    proto = copy_of(item.proto)
    marked = {}
    for tensor in _tensors_in(proto):
        tensor.ClearField("data_location")
        marked.update(dict.fromkeys(markers(tensor.SerializeToString()), tensor))
    return proto.SerializeToString(), marked


def _tensors_in(proto: object) -> Iterator[TensorProto]:
    if isinstance(proto, TensorProto):
        yield proto
    elif isinstance(proto, NodeProto):
        yield from all_tensors([proto])
    elif isinstance(proto, FunctionProto):
        yield from all_tensors([*proto.node, NodeProto(attribute=proto.attribute_proto)])
