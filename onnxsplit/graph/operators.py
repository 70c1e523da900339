"""What is known of operators: which are random, and which may be copied."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from onnx import FunctionProto, NodeProto, defs

from ..errors import InputError
from ..limits import MAX_CALL_DEPTH, MAX_NODES, too_many_nodes
from ..model.model import FunctionId, Item, Model, called_id, function_id, standard
from ..model.walk import all_nodes
from .arithmetic import Array
from .value_type import Dim, ValueType

MICROSOFT, ML = "com.microsoft", "ai.onnx.ml"
SHAPE_READERS = frozenset({"Shape", "Size"})
NEED_PREPACKING = frozenset({"DequantizeLinear", "MatMulNBits"})
"""Without it, their products turn the whole weight into floats at every run."""
_RANDOM = frozenset(
    {
        "Bernoulli",
        "BiasDropout",
        "BitmaskBiasDropout",
        "BitmaskDropout",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)
_PURE_CONTRIB = frozenset(
    {"DequantizeLinear", "FusedMatMul", "GatherBlockQuantized", "QuantizeLinear"}
)


def is_random(node: NodeProto) -> bool:
    if standard(node.domain) not in ("", MICROSOFT):
        return False
    may_train = node.op_type == "Dropout" and len(node.input) > 2 and bool(node.input[2])
    return may_train or node.op_type in _RANDOM


@cache
def is_standard(domain: str, op_type: str) -> bool:
    """Tell whether onnx itself defines an operator."""
    return isinstance(op_type, str) and defs.has(op_type, standard(domain))


class Operation(NamedTuple):
    """A node, with what is known of the values that it reads."""

    node: NodeProto
    opsets: Mapping[str, int]
    types: Mapping[str, ValueType | None]
    values: Mapping[str, Array]

    @property
    def whole_values(self) -> dict[str, Array]:
        return {name: value for name, value in self.values.items() if value.dtype != object}

    def operand(self, place: int) -> str:
        return self.node.input[place] if place < len(self.node.input) else ""

    def dims(self, place: int) -> tuple[Dim, ...] | None:
        typed = self.types.get(self.operand(place))
        return typed.dims if typed else None

    def elements(self, place: int) -> list[Any] | None:
        """Return an operand's elements, of which some may be names or None."""
        value = self.values.get(self.operand(place))
        return None if value is None else list(value.ravel().tolist())


class Functions:
    """A model's local functions, and what follows from calling them."""

    def __init__(self, model: Model) -> None:
        self.items: Mapping[FunctionId, Item[FunctionProto]] = {
            function_id(item.proto): item for item in model.functions
        }
        self._called: dict[FunctionId, dict[FunctionId, None]] = {}
        self._pure: dict[FunctionId, bool] = {}
        self._expanded: dict[FunctionId, int] = {}
        if self.items and self._count((item.proto for item in model.nodes), ()) > MAX_NODES:
            raise too_many_nodes()

    def called_by(self, node: NodeProto) -> list[FunctionId]:
        """Return every function that running a node may call."""
        if not self.items:
            return []
        return list({f: None for call in self._calls([node]) for f in self._called[call]})

    def is_pure(self, node: NodeProto) -> bool:
        """Tell whether two runs of a node on equal inputs are sure to give equal outputs."""
        return all(map(self._is_pure_alone, all_nodes([node])))

    def _is_pure_alone(self, node: NodeProto) -> bool:
        if self.items and called_id(node) in self._pure:
            return self._pure[called_id(node)]
        known = is_standard(node.domain, node.op_type) or (
            node.domain == MICROSOFT and node.op_type in _PURE_CONTRIB
        )
        return known and not is_random(node)

    def _calls(self, nodes: Iterable[NodeProto]) -> Iterator[FunctionId]:
        return (call for call in map(called_id, all_nodes(nodes)) if call in self.items)

    def _count(self, nodes: Iterable[NodeProto], callers: tuple[FunctionId, ...]) -> int:
        """Count nodes as onnxruntime would expand them, studying each function on the way."""
        total = 0
        for call in map(called_id, all_nodes(nodes)):
            if call in self.items and call not in self._expanded:
                self._study(call, callers)
            total += self._expanded.get(call, 1)
        return total

    def _study(self, call: FunctionId, callers: tuple[FunctionId, ...]) -> None:
        if call in callers:
            raise InputError(
                f"the function {call[1]!r} calls itself, which ONNX forbids. "
                "Export the model again."
            )
        if len(callers) >= MAX_CALL_DEPTH:
            raise InputError(
                f"the model nests function calls more than {MAX_CALL_DEPTH} deep, which is the "
                "limit. Inline its functions."
            )
        body = self.items[call].proto.node
        self._expanded[call] = 1 + self._count(body, (*callers, call))
        self._pure[call] = all(map(self.is_pure, body))
        inner = {f: None for callee in self._calls(body) for f in self._called[callee]}
        self._called[call] = {call: None, **inner}
