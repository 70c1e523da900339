"""Finding which names on a model's input axes really stand for one size.

onnxruntime never checks a name, and exporters give the same one to unrelated axes. So inference
follows each named input axis under an alias of its own. When an operator lines up two axes of one
name, as Add does with its operands' axes, their aliases are joined. A name is kept only if all of
its aliases end up joined.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from onnx import NodeProto

from ..model.walk import attribute
from .flow import Flow
from .operation import Operation
from .value_type import Dim, ValueType

_PLACEHOLDERS = {"", "?", "*", "-1", "None"}
_LINE_UP = {
    *("Add", "And", "Concat", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
    *("MatMul", "Max", "Mean", "Min", "Mul", "Or", "Pow", "Sub", "Sum", "Where", "Xor"),
}


def axis_names(flow: Flow) -> set[str]:
    """Return the names of input axes that may stand for one size each.

    Placeholders such as `?` are left out. So is a name on two axes of one input, which is taken to
    be an exporter's word for any size.
    """
    names, repeated = set(), set()
    for value in flow.declared_inputs.values():
        counts = Counter(dim.dim_param for dim in value.type.tensor_type.shape.dim)
        names |= {name for name in counts if isinstance(name, str)}
        repeated |= {name for name, count in counts.items() if count > 1}
    return names - repeated - _PLACEHOLDERS


class NamedAxes:
    """An alias for each named input axis, and which aliases the model treats as one size."""

    def __init__(self) -> None:
        self._names: dict[Dim, str] = {}
        self._joined: dict[Dim, Dim] = {}
        """For each alias, the representative of the group that it has been joined to."""

    def aliased(self, typed: ValueType) -> ValueType:
        """Return an input's type with a new alias in place of each axis name."""
        dims = list(typed.dims or ())
        for axis, dim in enumerate(dims):
            if isinstance(dim, str):
                alias = dims[axis] = f"axis {len(self._names)}"
                self._names[alias], self._joined[alias] = dim, alias
        return typed._replace(dims=typed.dims and tuple(dims))

    def lined_up(self, operation: Operation) -> Operation:
        """Join the axes of one name that an operator lines up, and give them one alias."""
        node = operation.node
        if not self._names or node.op_type not in _LINE_UP:
            return operation
        by_place = defaultdict(list)
        for dims in filter(None, map(operation.dims, range(len(node.input)))):
            apart = _not_lined_up(node, len(dims))
            for axis, dim in enumerate(dims):
                if dim in self._names and axis not in apart:
                    by_place[axis - len(dims), self._names[dim]].append(dim)
        for aliases in by_place.values():
            first, *others = (self._joined[alias] for alias in aliases)
            self._joined = {a: first if b in others else b for a, b in self._joined.items()}
        types = {n: typed and _renamed(typed, self._joined) for n, typed in operation.types.items()}
        return operation._replace(types=types)

    def restored(self, types: dict[str, ValueType]) -> dict[str, ValueType]:
        """Put back each name whose axes were all joined, and leave the other axes unnamed."""
        sizes = defaultdict(set)
        for alias, name in self._names.items():
            sizes[name].add(self._joined[alias])
        names = {a: name if len(sizes[name]) == 1 else None for a, name in self._names.items()}
        renamed = {typed: _renamed(typed, names) for typed in set(types.values())}
        return {name: renamed[typed] for name, typed in types.items()}


def _not_lined_up(node: NodeProto, rank: int) -> list[int]:
    """Return the axes of an operand that need not match the same axes of the other operands."""
    if node.op_type == "Concat":
        return [attribute(node, "axis", 0) % rank]
    return [rank - 2, rank - 1] if node.op_type == "MatMul" else []


def _renamed(typed: ValueType, names: Mapping[Dim, Dim]) -> ValueType:
    return typed._replace(dims=typed.dims and tuple(names.get(dim, dim) for dim in typed.dims))
