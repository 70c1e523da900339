"""The types of a model's values, with only the ranks, sizes and names that hold for every feed.

All follow from the model's inputs, which onnxruntime checks at each run. What the file declares of
other values may date from one traced run, so it gives an element type at most. The exception is an
operator that nothing can infer or run, such as a TensorRT plugin. After it, the file's word is
taken for ranks, and for sizes too if the model's inputs are static.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

from onnx import NodeProto

from ..model.model import called_id
from .agreement import agreed
from .axis_names import NamedAxes, axis_names
from .flow import Flow
from .inference import Inference, Types
from .known import Known
from .measured import can_be_measured
from .operation import Operation
from .operators import is_standard
from .propagation import Propagation
from .value_type import ValueType, combined_dims, value_type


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
