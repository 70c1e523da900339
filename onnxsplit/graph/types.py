"""The types of a model's values, with only the ranks, sizes and names that hold for every feed.

All follow from the model's inputs, which onnxruntime checks at each run. What the file declares of
other values may date from one traced run, so it gives an element type at most.
"""

from collections.abc import Container, Mapping

from onnx import NodeProto

from .agreement import agreed
from .axis_names import NamedAxes, axis_names
from .flow import Flow
from .inference import Inference, Types
from .known import Known
from .measured import can_be_measured
from .operation import Operation
from .propagation import Propagation
from .value_type import ValueType, value_type


def infer_types(flow: Flow, inference: Inference) -> dict[str, ValueType]:
    """Return the type of every value that has a known one."""
    names = axis_names(flow)
    declared = {name: value_type(value.type, names) for name, value in flow.declared_inputs.items()}
    inputs = {name: typed for name, typed in declared.items() if typed}
    axes = NamedAxes()
    aliased = {name: axes.aliased(typed) for name, typed in inputs.items()}
    types = axes.restored(_Certain(flow, inference, axes).run(aliased))
    # A name that is not UTF-8 cannot be declared, so it cannot cross a cut.
    return {name: typed for name, typed in types.items() if isinstance(name, str)}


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

    def __init__(self, flow: Flow, inference: Inference, axes: NamedAxes) -> None:
        super().__init__(flow, inference)
        self._axes = axes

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
        if typed is None and name in known.hints and (hint := value_type(known.hints[name])):
            return hint.element_only()
        return typed

    def either(self, first: ValueType, second: ValueType) -> ValueType:
        return first.common(second)

    def loop_state(self, before: ValueType, after: ValueType) -> ValueType:
        return before.common(after)

    def iterations(self, most: int | None, unconditional: bool) -> int | None:
        return most if unconditional else None
