"""The types of a model's values, with only the ranks, sizes and names that hold for every feed.

All follow from the model's inputs, which onnxruntime checks at each run. What the file declares of
other values may date from one traced run, so it gives an element type at most. The exception is an
operator that nothing can infer or run, such as a TensorRT plugin. After it, the file's word is
taken for ranks, and for sizes too if the model's inputs are static.

onnxruntime never checks a name, and exporters give the same one to unrelated axes. So inference
follows each named input axis under an alias of its own. When an operator lines up two axes of one
name, as Add does with its operands' axes, their aliases are joined. A name is kept only if all of
its aliases end up joined.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple

from onnx import NodeProto

from ..files.model import attribute, called_id
from .agreement import agreed, can_be_measured
from .arithmetic import Known, Operation
from .flow import Flow
from .inference import Inference, Types
from .operators import is_standard
from .propagation import Propagation
from .value_type import Dim, ValueType, combined_dims, value_type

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


class Inferred(NamedTuple):
    """The type of every value that has a known one."""

    types: dict[str, ValueType]
    taken_on_trust: list[str]
    """The operators that nothing could infer, after which the file's own shapes were taken."""


def infer_types(flow: Flow, inference: Inference) -> Inferred:
    names = axis_names(flow)
    declared = {name: value_type(value.type, names) for name, value in flow.declared_inputs.items()}
    inputs = {name: typed for name, typed in declared.items() if typed}
    axes = NamedAxes()
    aliased = {name: axes.aliased(typed) for name, typed in inputs.items()}
    certain = _Certain(flow, inference, axes, is_static=all(x.is_static for x in inputs.values()))
    types = axes.restored(certain.run(aliased))
    # A name that is not UTF-8 cannot be declared, so it cannot cross a cut.
    named = {name: typed for name, typed in types.items() if isinstance(name, str)}
    return Inferred(named, sorted(certain.taken_on_trust))


def loosened(
    flow: Flow,
    types: Mapping[str, ValueType],
    name: str,
    keep_rank: bool,
    confirmed: Container[str],
) -> dict[str, ValueType]:
    """Return the types without the sizes, or the rank, of a value that a run contradicted.

    The mistake was made somewhere before that value, and passed on to all that follows from it. So
    the later values are loosened too, as are the earlier ones that runs have not `confirmed`.
    """
    doubted = {name}
    for task in flow.tasks:
        if not doubted.isdisjoint(flow.reads[task]):
            doubted.update(flow.writes[task])
    earlier = (value for node in flow.ancestors([name]) for value in flow.writes[node])
    doubted.update(value for value in earlier if value not in confirmed)
    weaken = ValueType.rank_only if keep_rank else ValueType.element_only
    return {value: weaken(typed) if value in doubted else typed for value, typed in types.items()}


class _Certain(Propagation):
    """A pass that leaves out whatever is in doubt."""

    def __init__(self, flow: Flow, inference: Inference, axes: NamedAxes, is_static: bool) -> None:
        super().__init__(flow, inference)
        self._axes, self._is_static = axes, is_static
        self._left_open: dict[str, str] = {}
        """The values that a vendor's operator has left open, each with that operator."""
        self.taken_on_trust: set[str] = set()

    def infer(self, operation: Operation) -> Types:
        inferred = super().infer(self._axes.lined_up(operation))
        if can_be_measured(operation, inferred):
            return self._inference.by_running(operation) or inferred
        return inferred

    def believe(self, operation: Operation, inferred: ValueType) -> ValueType:
        return agreed(operation, inferred)

    def complete(
        self, known: Known, node: NodeProto, name: str, typed: ValueType | None
    ) -> ValueType | None:
        if typed and (typed.is_static or typed.container):
            return typed
        hint = value_type(known.hints[name]) if name in known.hints else None
        if (vendors := self._vendors_operator(node, name, typed)) is None:
            return typed or (hint and hint.element_only())
        if hint and hint.dims is not None:
            stated = hint.dims if self._is_static else (None,) * len(hint.dims)
            dims = combined_dims([typed.dims, stated] if typed and typed.dims else [stated])
            if typed is None or dims != typed.dims:
                self.taken_on_trust.add(vendors)
            typed = (typed or hint)._replace(dims=dims)
        if not (typed and typed.is_static):
            self._left_open[name] = vendors
        return typed or hint

    def _vendors_operator(self, node: NodeProto, name: str, typed: ValueType | None) -> str | None:
        """Return the operator that nothing can infer, if that leaves the output `name` open."""
        causes = list(node.input)
        if function := self._flow.functions.items.get(called_id(node)):
            place = list(node.output).index(name)
            causes += function.proto.output[place : place + 1]
        elif not (is_standard(node.domain, node.op_type) or (typed and typed.ranked)):
            return node.op_type
        return next((self._left_open[each] for each in causes if each in self._left_open), None)

    def either(self, first: ValueType, second: ValueType) -> ValueType:
        return first.common(second)

    def loop_state(self, before: ValueType, after: ValueType) -> ValueType:
        return before.common(after)

    def iterations(self, most: int | None, unconditional: bool) -> int | None:
        return most if unconditional else None
