"""List attributes, whose elements may have been left in the file."""

from onnx import AttributeProto

from .store import Store, is_hollow


def is_hollow_list(attribute: AttributeProto) -> bool:
    listed = attribute.ints or attribute.floats or attribute.strings
    return bool(listed) and is_hollow(attribute.SerializeToString())


def loaded(attribute: AttributeProto, store: Store) -> AttributeProto:
    """Return a list attribute with all of its elements."""
    content = store.content_of(attribute) if is_hollow_list(attribute) else None
    return AttributeProto.FromString(content.payload.whole()) if content else attribute
