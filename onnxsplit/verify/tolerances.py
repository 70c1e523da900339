"""How far the outputs of correct parts may be from the model's, as `compare` measures it."""

from onnx import TensorProto

from ..folder.manifest import Manifest
from ..model.model import Model, weight_type
from ..model.walk import every_node, subgraphs
from ..ort.difference import FINE_ROUNDING

SLICED_SUMS = FINE_ROUNDING
ANOTHER_DEVICE = 1e-3
OPTIMISED = 1e-3
OPTIMISED_COARSELY = 5e-2
BEYOND_ROUNDING = 0.25
"""An error that not even another kernel in half precision explains."""

_HALVES = {TensorProto.FLOAT16: 1e-2, TensorProto.BFLOAT16: 5e-2}
_NAME_A_TYPE = {"to", "dtype", "output_dtype"}


def half_tolerance(model: Model, manifest: Manifest) -> float:
    """Return the tolerance that half precision needs, or 0 if the model and its parts have none.

    The CPU computes half precision in single, so a cut forces a rounding that the whole model
    skips.
    """
    ports = [port for part in manifest.parts for port in (*part.inputs, *part.outputs)]
    elements = {weight_type(item.proto) for item in model.weights}
    for half in _HALVES:
        spelled = f"tensor({TensorProto.DataType.Name(half).lower()})"
        elements.update(half for port in ports if spelled in port.type)
    for node in every_node(model):
        for held in node.attribute:
            named = [held.i] if held.name in _NAME_A_TYPE else []
            elements.update(named, [held.t.data_type, held.sparse_tensor.values.data_type])
        for graph in subgraphs(node):
            elements.update(weight.data_type for weight in graph.initializer)
    return max((limit for half, limit in _HALVES.items() if half in elements), default=0.0)


def rounds_coarsely(model: Model) -> bool:
    """Tell whether activations may be quantised, so that a tiny change can move one a whole level.

    A quantised weight counts too: default sessions fuse its dequantisation and its product into a
    kernel that quantises the activations.
    """
    quantisers = (
        *("DequantizeLinear", "DynamicQuantize", "QuantizeLinear"),
        *("MatMulNBits", "QAttention", "QMoE"),
    )
    return any(node.op_type.startswith(quantisers) for node in every_node(model))
