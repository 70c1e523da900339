"""How far a model's number types let its outputs move, for verification and for trials."""

from collections.abc import Iterable

from onnx import TensorProto

from ..model.model import Model, weight_type
from ..model.walk import every_node, subgraphs
from ..ort.difference import COARSE_ROUNDING, FINE_ROUNDING, HALF_ROUNDING
from ..ort.ports import Port

_HALVES = {TensorProto.FLOAT16: HALF_ROUNDING, TensorProto.BFLOAT16: COARSE_ROUNDING}
_NAME_A_TYPE = {"to", "dtype", "output_dtype"}
_QUANTISE = (
    "DequantizeLinear",
    "DynamicQuantize",
    "MatMulNBits",
    "QAttention",
    "QMoE",
    "QuantizeLinear",
)


def half_tolerance(model: Model, ports: Iterable[Port]) -> float:
    """Return the tolerance that half precision needs, or 0 if the model and the `ports` have none.

    The CPU computes half precision in single, so a cut forces a rounding that the whole model
    skips.
    """
    types = {port.type for port in ports}
    elements = {weight_type(item.proto) for item in model.weights}
    for half in _HALVES:
        spelled = f"tensor({TensorProto.DataType.Name(half).lower()})"
        elements.update(half for text in types if spelled in text)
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
    return any(node.op_type.startswith(_QUANTISE) for node in every_node(model))


def trial_tolerance(model: Model, inputs: Iterable[Port]) -> float:
    """Return how far an output may move between a run in pieces and the whole run.

    Dynamic quantisation earns nothing, since its error comes from the other rows or tokens.
    """
    is_dynamic = any(node.op_type.startswith("DynamicQuantize") for node in every_node(model))
    rounding = COARSE_ROUNDING if not is_dynamic and rounds_coarsely(model) else FINE_ROUNDING
    return max(rounding, half_tolerance(model, inputs))
