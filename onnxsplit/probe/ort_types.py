"""Types from onnxruntime, which knows operators that onnx does not."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from ..errors import DeviceError, RunError
from ..graph.inference import type_of_weight
from ..graph.value_type import ValueType, parse_type, value_type
from ..model.model import Model, copy_of, weight_name
from ..model.read import is_unloaded
from ..model.store import has_markers
from ..model.write import encode_mapped
from ..ort.devices import CPU
from ..ort.sessions import Settings, open_session
from ..progress import note


def ort_types(
    model: Model, names: Sequence[str], custom_ops: Sequence[str] = ()
) -> dict[str, ValueType]:
    """Load a skeleton, with weights as inputs and `names` as untyped outputs; do not run it."""
    header, kept = copy_of(model.header), []
    graph = header.graph
    inputs = {value.name for value in graph.input}
    for item in model.weights:
        dense = isinstance(item.proto, TensorProto)
        if not (dense and (has_markers(item.encoded) or is_unloaded(item.proto))):
            kept.append(item)
        elif (name := weight_name(item.proto)) not in inputs:
            graph.input.append(type_of_weight(item.proto).declare(name))
    header.ir_version = max(header.ir_version, 4)
    for name in set(names) - {value.name for value in graph.output}:
        graph.output.add(name=name)
    skeleton = encode_mapped(replace(model, header=header, weights=kept))
    try:
        session = open_session(
            skeleton, CPU, Settings(exact=True, threads=1, custom_ops=custom_ops)
        )
    except (RunError, DeviceError) as error:
        note(f"onnxruntime cannot add types: {error}")
        return {}
    found = {}
    for output in session.get_outputs():
        if typed := value_type(parse_type(output.type)):
            # It reports [] for a scalar and for an unknown rank alike.
            ranked = typed.element and output.shape
            found[output.name] = typed._replace(
                dims=(None,) * len(output.shape) if ranked else None
            )
    return found
