"""The type of a value, reduced to what is declared at a boundary."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from ..files.model import Weight, weight_type

Dim = int | str | None
"""The size of an axis, its name, or None if nothing is known of it."""
Dims = tuple[Dim, ...] | None
"""The dimensions of all axes, or None if even the rank is unknown."""
Shape = tuple[int, ...]


class ValueType(NamedTuple):
    """An element type with its dimensions, or a container's whole type."""

    element: int
    """The element type of a tensor; 0 for a sequence, map or optional."""
    dims: tuple[Dim, ...] | None
    """A tensor's dimensions, or None if its rank is unknown."""
    container: bytes = b""
    """The encoded TypeProto of a value that is not a tensor."""

    @property
    def ranked(self) -> bool:
        """Whether the rank is known. A container counts as ranked."""
        return self.dims is not None or bool(self.container)

    @property
    def is_static(self) -> bool:
        return self.dims is not None and len(self.sizes) == len(self.dims)

    @property
    def sizes(self) -> list[int]:
        """The dimensions that are known numbers. The others are left out."""
        return [dim for dim in self.dims or () if isinstance(dim, int) and dim >= 0]

    def rank_only(self) -> "ValueType":
        if self.container:
            return self._within(forget_sizes)
        return self._replace(dims=None if self.dims is None else (None,) * len(self.dims))

    def element_only(self) -> "ValueType":
        return self._within(forget_shape) if self.container else self._replace(dims=None)

    def _within(self, change: Callable[[TypeProto], None]) -> "ValueType":
        change(proto := TypeProto.FromString(self.container))
        return self._replace(container=proto.SerializeToString())

    def common(self, other: "ValueType") -> "ValueType":
        """Return what holds for a value that has either of two types."""
        if self == other:
            return self
        if self.dims is None or other.dims is None or len(self.dims) != len(other.dims):
            return self.element_only()
        pairs = zip(self.dims, other.dims, strict=True)
        return self._replace(dims=tuple(ours if ours == theirs else None for ours, theirs in pairs))

    def declare(self, name: str) -> ValueInfoProto:
        """Return a declaration of a value that has this type."""
        if self.container:
            return ValueInfoProto(name=name, type=TypeProto.FromString(self.container))
        return helper.make_tensor_value_info(name, self.element, self.dims)


def value_type(
    proto: TypeProto, symbols: Container[str] = (), is_inferred: bool = False
) -> ValueType | None:
    """Read a type, keeping only the dimension names in `symbols`; None if it is incomplete.

    Nothing checks the sizes that are declared within a container, so only inferred ones are kept.
    """
    if proto.HasField("tensor_type"):
        tensor = proto.tensor_type
        if not tensor.elem_type:
            return None
        dims = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else (dim.dim_param if dim.dim_param in symbols else None)
            for dim in tensor.shape.dim
        )
        return ValueType(tensor.elem_type, dims if tensor.HasField("shape") else None)
    container = TypeProto.FromString(proto.SerializeToString())
    leaf = _innermost(container)
    if leaf is None or not leaf.elem_type:
        return None
    for dim in (dim for dim in leaf.shape.dim if not (is_inferred and dim.HasField("dim_value"))):
        dim.Clear()
    return ValueType(0, None, container.SerializeToString())


def forget_sizes(proto: TypeProto) -> None:
    """Reduce a declared shape to its rank."""
    if (leaf := _innermost(proto)) is not None:
        for dim in leaf.shape.dim:
            dim.Clear()


def forget_shape(proto: TypeProto) -> None:
    """Reduce a declared type to its element type, by clearing its shape."""
    if (leaf := _innermost(proto)) is not None:
        leaf.ClearField("shape")


def type_of_weight(weight: Weight) -> ValueType:
    return ValueType(weight_type(weight), tuple(weight.dims[:]))


def type_text(proto: TypeProto) -> str:
    """Spell a type as onnxruntime does: `tensor(float)`, `seq(map(int64,tensor(float)))`."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element_text(proto.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({_element_text(proto.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({type_text(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({type_text(proto.optional_type.elem_type)})"
        case "map_type":
            key = _element_text(proto.map_type.key_type)
            return f"map({key},{type_text(proto.map_type.value_type)})"
    return "unknown"


def parse_type(text: str) -> TypeProto:
    """Parse a type as `type_text` spells it. Text that cannot be read gives an empty type."""
    kind, _, inner = text.removesuffix(")").partition("(")
    match kind:
        case "tensor":
            return helper.make_tensor_type_proto(_element_number(inner), None)
        case "seq":
            return helper.make_sequence_type_proto(parse_type(inner))
        case "optional":
            return helper.make_optional_type_proto(parse_type(inner))
        case "map":
            key, _, value = inner.partition(",")
            return helper.make_map_type_proto(_element_number(key), parse_type(value))
    return TypeProto()


def _element_text(element: int) -> str:
    known = element in TensorProto.DataType.values()
    return TensorProto.DataType.Name(element).lower() if known else "undefined"


def _element_number(text: str) -> int:
    return dict(TensorProto.DataType.items()).get(text.upper(), 0)


def _innermost(proto: TypeProto) -> TypeProto.Tensor | TypeProto.SparseTensor | None:
    """Return the tensor type inside any sequences, optionals and maps, if there is one."""
    match proto.WhichOneof("value"):
        case "tensor_type":
            return proto.tensor_type
        case "sparse_tensor_type":
            return proto.sparse_tensor_type
        case "sequence_type":
            return _innermost(proto.sequence_type.elem_type)
        case "optional_type":
            return _innermost(proto.optional_type.elem_type)
        case "map_type":
            return _innermost(proto.map_type.value_type)
    return None


def combined_dims(evidence: Sequence[tuple[Dim, ...]]) -> tuple[Dim, ...]:
    """Return the first dims of some, with each open axis filled from the next of the same rank."""
    axes = zip(*(dims for dims in evidence if len(dims) == len(evidence[0])), strict=True)
    return tuple(next((size for size in axis if size is not None), None) for axis in axes)
