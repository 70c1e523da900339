"""How a model's numbers behave: how far rounding may move them, and which may be infinite."""

from collections.abc import Collection, Iterable

import numpy as np
from onnx import NodeProto, TensorProto

from ...ort.difference import COARSE_ROUNDING, FINE_ROUNDING, HALF_ROUNDING
from ...ort.values import Port
from ...standalone import FROM_THE_PART, may_give_infinity
from ..files.model import Model, all_nodes, all_tensors, every_node, subgraphs, weight_type
from ..files.store import byte_size, to_array
from .flow import Flow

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

_FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_LARGEST_TABLE = 1 << 26  # bytes; a larger constant is an embedding, and no mask
_MAKE_INFINITIES = {"Div", "Exp", "Log", "LogSoftmax", "Reciprocal"}
_STOP_INFINITIES = (
    *("Attention", "Clip", "Conv", "Equal", "Gemm", "Greater", "IsInf", "IsNaN", "Less", "MatMul"),
    *("Norm", "Shape", "Sigmoid", "Softmax", "Tanh"),
)
"""Words in the names of the operators through which no mask passes."""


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


def sources_of_infinity(model: Model, names: Collection[str]) -> dict[str, list[str]]:
    """Return, for each of some values, what may put an infinity in it by right.

    That is the inputs that reach it as a mask would, and `FROM_THE_PART` for a constant or a node.
    """
    if not names:
        return {}
    flow = Flow(model)
    sources = {name: {name} for name in flow.inputs}

    def of(name: str) -> set[str]:
        if name not in sources:  # a weight, which is read only if it may be a mask
            weight = [flow.weights[name].proto] if name in flow.weights else []
            sources[name] = {FROM_THE_PART} if _has_a_fill(model, weight) else set()
        return sources[name]

    for index in flow.order:
        passes = not any(word in flow.ops[index] for word in _STOP_INFINITIES)
        found = {each for name in flow.reads[index] if passes for each in of(name)}
        found |= {FROM_THE_PART} if _makes_infinities(flow, flow.nodes[index]) else set()
        sources |= dict.fromkeys(flow.writes[index], found)
    return {name: sorted(of(name)) for name in names}


def _makes_infinities(flow: Flow, node: NodeProto) -> bool:
    """Tell whether a node, or one in its body, holds a mask's fill or may give an infinity."""
    if node.op_type == "Div" and len(node.input) == 2:  # a norm divides by a root, never by 0
        maker = flow.producer.get(divisor := node.input[1])
        return divisor not in flow.constants and (maker is None or flow.ops[maker] != "Sqrt")
    is_a_call = flow.functions.items and flow.functions.called_by(node)
    bodies = [inner for item in flow.model.functions if is_a_call for inner in item.proto.node]
    nodes = list(all_nodes([node, *bodies]))
    listed = [
        x for n in nodes if n.op_type == "Constant" for a in n.attribute for x in (a.f, *a.floats)
    ]
    return (
        any(each.op_type in _MAKE_INFINITIES for each in nodes)
        or may_give_infinity(np.array(listed))
        or _has_a_fill(flow.model, all_tensors([node, *bodies]))
    )


def _has_a_fill(model: Model, tensors: Iterable[object]) -> bool:
    return any(
        may_give_infinity(to_array(tensor, model.store))
        for tensor in tensors
        if isinstance(tensor, TensorProto) and tensor.data_type in _FLOATS
        if byte_size(tensor.data_type, tensor.dims) <= _LARGEST_TABLE
    )
