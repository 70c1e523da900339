"""A model's local functions: which of them a node calls, and whether a node is pure."""

from collections.abc import Iterable, Iterator, Mapping

from onnx import FunctionProto, NodeProto

from ..errors import InputError
from ..limits import MAX_CALL_DEPTH, MAX_NODES, too_many_nodes
from ..model.model import FunctionId, Item, Model, called_id, function_id
from ..model.walk import all_nodes
from .operators import MICROSOFT, is_random, is_standard

_PURE_CONTRIB = frozenset(
    {"DequantizeLinear", "FusedMatMul", "GatherBlockQuantized", "QuantizeLinear"}
)


class Functions:
    """A model's local functions, with the calls that each makes and whether it is pure."""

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
        """Tell whether a node is pure, leaving aside the nodes in its subgraphs."""
        if self.items and called_id(node) in self._pure:
            return self._pure[called_id(node)]
        known = is_standard(node.domain, node.op_type) or (
            node.domain == MICROSOFT and node.op_type in _PURE_CONTRIB
        )
        return known and not is_random(node)

    def _calls(self, nodes: Iterable[NodeProto]) -> Iterator[FunctionId]:
        return (call for call in map(called_id, all_nodes(nodes)) if call in self.items)

    def _count(self, nodes: Iterable[NodeProto], callers: tuple[FunctionId, ...]) -> int:
        """Count nodes as onnxruntime would expand them, and record each function on the way."""
        total = 0
        for call in map(called_id, all_nodes(nodes)):
            if call in self.items and call not in self._expanded:
                self._study(call, callers)
            total += self._expanded.get(call, 1)
        return total

    def _study(self, call: FunctionId, callers: tuple[FunctionId, ...]) -> None:
        """Record a function's expanded size, whether it is pure, and all that it calls.

        Raise InputError if it calls itself, or if calls are nested too deeply.
        """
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
