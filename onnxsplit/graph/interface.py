"""A model's declared inputs and outputs, as ports."""

from onnx import ValueInfoProto

from ..model.model import Model, weight_name
from ..ort.ports import Port
from .value_type import type_text


def input_ports(model: Model) -> list[Port]:
    """Return the inputs that may be fed.

    From IR 4 on, a weight that is also an input is among them, as an optional port.
    """
    weights = {weight_name(item.proto) for item in model.weights}
    return [
        port_of(value, optional=value.name in weights or value.type.HasField("optional_type"))
        for value in model.header.graph.input
        if value.name not in weights or model.header.ir_version >= 4
    ]


def output_ports(model: Model) -> list[Port]:
    return [port_of(value) for value in model.header.graph.output]


def port_of(value: ValueInfoProto, optional: bool = False) -> Port:
    tensor = value.type.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return Port(
        value.name, type_text(value.type), shape if tensor.HasField("shape") else None, optional
    )
