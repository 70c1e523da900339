"""Reading list attributes, whose elements the scanner may have left in the file."""

from onnx import AttributeProto

from .store import Store, has_markers


def list_has_marker(attribute: AttributeProto) -> bool:
    """Tell whether an attribute is only the stub of a long list, whose elements are a payload."""
    listed = attribute.ints or attribute.floats or attribute.strings
    return bool(listed) and has_markers(attribute.SerializeToString())


def loaded(attribute: AttributeProto, store: Store) -> AttributeProto:
    """Return a list attribute with all of its elements."""
    content = store.content_of(attribute) if list_has_marker(attribute) else None
    return AttributeProto.FromString(content.payload.whole()) if content else attribute
