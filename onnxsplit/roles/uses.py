"""Following an input's values to the operators that read them, and to the slots that they reach."""

from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

from onnx import NodeProto

from ..graph.flow import Flow
from ..graph.operators import SHAPE_READERS
from ..model.walk import attribute, dense_constant

REARRANGE = frozenset(
    {
        *("Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze"),
        *("Transpose", "Unsqueeze", "Where"),
    }
)
"""Operators that keep the values of their data."""
COMPUTE_MASKS = REARRANGE | {
    *("Add", "And", "CastLike", "Clip", "Equal", "Gather", "GatherND", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Range", "ReduceMax"),
    *("ReduceSum", "ScatterND", "Split", "Sub", "Tile", "Trilu"),
}
"""`REARRANGE`, and the operators with which models work on masks, counts and positions."""
_FIRST_IS_THE_DATA = {"Expand", "Gather", "GatherND", "Reshape", "Slice", "Squeeze", "Tile"}
_FIRST_IS_THE_DATA |= {"ReduceMax", "ReduceSum", "Split", "Trilu", "Unsqueeze"}
_FARTHEST = 32  # nodes; what goes on for longer is the model's trunk


class Use(NamedTuple):
    """A node that reads an input's values, and the operators that they passed on their way."""

    node: NodeProto
    slot: int
    path: tuple[str, ...]


def uses_of(
    flow: Flow,
    name: str,
    through: Container[str] = REARRANGE,
    ends: Callable[[NodeProto], bool] = lambda node: False,
) -> Iterator[Use]:
    """Yield the uses of a value, the nearest first.

    The value is followed through the operators in `through`, but not past a node for which `ends`
    is true. Nodes that read only its shape are left out.
    """
    pending: deque[tuple[str, tuple[str, ...]]] = deque([(name, ())])
    seen = {name}
    while pending:
        name, path = pending.popleft()
        for reader in flow.readers.get(name, ()):
            node = flow.nodes[reader]
            if name not in node.input or node.op_type in SHAPE_READERS:
                continue
            slot = list(node.input).index(name)
            yield Use(node, slot, path)
            passes = node.op_type in through and not (slot and node.op_type in _FIRST_IS_THE_DATA)
            if passes and len(path) < _FARTHEST and not ends(node):
                unseen = [made for made in flow.writes[reader] if made not in seen]
                seen.update(unseen)
                pending.extend((made, (*path, node.op_type)) for made in unseen)


def table_rows(flow: Flow, name: str) -> int | None:
    """Return the rows of the smallest table of weights that an input indexes."""
    return min(filter(None, (_rows(flow, use) for use in uses_of(flow, name))), default=None)


def _rows(flow: Flow, use: Use) -> int | None:
    """Return the number of rows in the constant table that a use indexes, if it indexes one."""
    node = use.node
    if node.op_type == "EmbedLayerNormalization" and use.slot < 2:
        return next(iter(_dims(flow, node.input[2 + 2 * use.slot])), None)
    if node.op_type in ("Gather", "GatherBlockQuantized") and use.slot == 1:
        # A quantised table may be reshaped first, and has a row of scales for each of its own.
        dims = _dims(flow, node.input[0]) or _dims(flow, "".join(node.input[2:3]))
        axis = attribute(node, "axis" if node.op_type == "Gather" else "gather_axis", 0)
        return dims[axis] if -len(dims) <= axis < len(dims) else None
    return None


def _dims(flow: Flow, name: str) -> list[int]:
    """Return the dims of a stored tensor, perhaps cast, dequantised or transposed; or else `[]`."""
    if name in flow.weights:
        return list(flow.weights[name].proto.dims)
    node = flow.nodes[flow.producer[name]] if name in flow.producer else NodeProto()
    if (tensor := dense_constant(node)) is not None:
        return list(tensor.dims)
    if name in flow.constants and node.op_type in ("Cast", "DequantizeLinear", "Transpose"):
        return _dims(flow, node.input[0])[:: -1 if node.op_type == "Transpose" else 1]
    return []
