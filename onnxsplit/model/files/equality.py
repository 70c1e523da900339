"""Comparing nodes, weights and functions byte for byte, however their data is stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, SparseTensorProto, TensorProto

from .model import Item, Weight, all_tensors, copy_of
from .store import Store, blank_markers, loaded, markers, raw_bytes, to_array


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
        if left.size != right.size:
            return f"has {left.size:,} bytes of data, not {right.size:,}"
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


def same_tensor(ours: Weight, our_store: Store, theirs: Weight, store: Store) -> bool:
    """Tell whether two tensors have the same type, shape and elements, whatever their names."""
    if isinstance(ours, SparseTensorProto) and isinstance(theirs, SparseTensorProto):
        halves = (ours.values, theirs.values), (ours.indices, theirs.indices)
        return ours.dims == theirs.dims and all(
            same_tensor(a, our_store, b, store) for a, b in halves
        )
    if not (isinstance(ours, TensorProto) and isinstance(theirs, TensorProto)):
        return False
    if (ours.data_type, ours.dims) != (theirs.data_type, theirs.dims):
        return False
    if ours.data_type == TensorProto.STRING:
        return np.array_equal(to_array(ours, our_store), to_array(theirs, store))
    return raw_bytes(ours, our_store).equals(raw_bytes(theirs, store))


def same_attribute(
    ours: AttributeProto, our_store: Store, theirs: AttributeProto, store: Store
) -> bool:
    """Tell whether two attributes, neither of which holds a graph, have the same value."""
    our_tensors, tensors = _held_tensors(ours), _held_tensors(theirs)
    if our_tensors or tensors:
        pairs = zip(our_tensors, tensors, strict=True)
        return len(our_tensors) == len(tensors) and all(
            same_tensor(a, our_store, b, store) for a, b in pairs
        )
    return _bare(ours, our_store) == _bare(theirs, store)


def _held_tensors(attribute: AttributeProto) -> list[Weight]:
    single = [
        getattr(attribute, name) for name in ("t", "sparse_tensor") if attribute.HasField(name)
    ]
    return [*single, *attribute.tensors, *attribute.sparse_tensors]


def _bare(attribute: AttributeProto, store: Store) -> bytes:
    """Encode an attribute with all of its elements, and without its name and doc string."""
    bare = copy_of(loaded(attribute, store))
    bare.name = bare.doc_string = ""
    return bare.SerializeToString()
