"""The names on a model's input axes, and which axes with one name are really of one size.

onnxruntime never checks a name, and exporters give the same one to unrelated axes. So each input's
axes are followed under names of their own, until an operator lines two of them up.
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
    """Return the names that may stand for one size each.

    A name on two axes of one input is taken for an exporter's word for any size.
    """
    names, repeated = set(), set()
    for value in flow.declared_inputs.values():
        counts = Counter(dim.dim_param for dim in value.type.tensor_type.shape.dim)
        names |= {name for name in counts if isinstance(name, str)}
        repeated |= {name for name, count in counts.items() if count > 1}
    return names - repeated - _PLACEHOLDERS


class NamedAxes:
    """Gives each named input axis an alias, and joins the aliases that the model treats as one."""

    def __init__(self) -> None:
        self._names: dict[Dim, str] = {}
        self._joined: dict[Dim, Dim] = {}
        """For each alias, the one that stands for all that it is joined with."""

    def aliased(self, typed: ValueType) -> ValueType:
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
    if node.op_type == "Concat":
        return [attribute(node, "axis", 0) % rank]
    return [rank - 2, rank - 1] if node.op_type == "MatMul" else []


def _renamed(typed: ValueType, names: Mapping[Dim, Dim]) -> ValueType:
    return typed._replace(dims=typed.dims and tuple(names.get(dim, dim) for dim in typed.dims))
