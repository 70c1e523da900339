"""A node and its operands, in the form that the rules of inference take."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnx import NodeProto

from .arithmetic import Array
from .value_type import Dim, ValueType


class Operation(NamedTuple):
    """A node, with what is known of the values that it reads."""

    node: NodeProto
    opsets: Mapping[str, int]
    types: Mapping[str, ValueType | None]
    values: Mapping[str, Array]

    @property
    def whole_values(self) -> dict[str, Array]:
        """The values of the operands whose elements are all known."""
        return {name: value for name, value in self.values.items() if value.dtype != object}

    def operand(self, place: int) -> str:
        """Return the name of the input at a place, or an empty string if it is omitted."""
        return self.node.input[place] if place < len(self.node.input) else ""

    def dims(self, place: int) -> tuple[Dim, ...] | None:
        typed = self.types.get(self.operand(place))
        return typed.dims if typed else None

    def elements(self, place: int) -> list[Any] | None:
        """Return an operand's elements, of which some may be names or None."""
        value = self.values.get(self.operand(place))
        return None if value is None else list(value.ravel().tolist())
