"""How far the outputs of right parts may be from the model's."""

from collections.abc import Sequence

from onnx import TensorProto

from ..model.model import Model, weight_type
from ..model.walk import all_nodes, attribute
from ..rewrite.request import Applied

_SLICED_SUMS_TOLERANCE = 1e-4
_HALF_TOLERANCES = {TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 5e-2}
DEVICE_TOLERANCE = 1e-3


def cpu_tolerance(model: Model, rewrites: Sequence[Applied]) -> float:
    """The CPU computes half precision in single, so a cut forces a rounding that it would skip."""
    nodes = all_nodes([item.proto for item in model.nodes])
    elements = {attribute(node, "to") for node in nodes if node.op_type == "Cast"}
    elements |= {weight_type(item.proto) for item in model.weights}
    elements |= {value.type.tensor_type.elem_type for value in model.header.graph.input}
    sums = 0.0 if all(applied.exact for applied in rewrites) else _SLICED_SUMS_TOLERANCE
    return max([sums, *(limit for half, limit in _HALF_TOLERANCES.items() if half in elements)])
