"""Merging unedited parts back into one model."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import NodeProto, ValueInfoProto, helper

from ..folder.manifest import Manifest
from ..graph.flow import Flow
from ..graph.interface import port_of
from ..model.model import Item, Model, Weight, copy_of, function_id, weight_name
from ..model.store import Store
from ..ort.ports import Port
from .build import Part


def merge_parts(manifest: Manifest, stored: Sequence[Part]) -> Model:
    """Return the model that the parts make, with each node and weight at its recorded index.

    What several parts hold is kept once. Raise InputError if the parts do not add up to a model.
    """
    nodes: dict[int, Item[NodeProto]] = {}
    weights: dict[int, Item[Weight]] = {}
    parts, store = [part.model for part in stored], Store()
    for part in stored:
        nodes.update(zip(part.nodes, part.model.nodes, strict=True))
        weights.update(zip(part.weights, part.model.weights, strict=True))
        store.update(part.model.store)
    graphs = [part.header.graph for part in parts]
    inputs = {value.name: value for graph in reversed(graphs) for value in graph.input}
    outputs = {value.name: value for graph in graphs for value in graph.output}
    held = [weight_name(weights[place].proto) for place in sorted(weights)]
    fed = [port.name for port in manifest.inputs] + [name for name in held if name in inputs]
    hints: dict[str, ValueInfoProto] = {v.name: v for graph in graphs for v in graph.value_info}
    annotations = {a.tensor_name: a for graph in graphs for a in graph.quantization_annotation}
    header = copy_of(parts[0].header)
    for field, values in {
        "input": [inputs[name] for name in dict.fromkeys(fed)],
        "output": [_as_in_the_model(outputs[port.name], port) for port in manifest.outputs],
        "value_info": hints.values(),
        "quantization_annotation": annotations.values(),
    }.items():
        del getattr(header.graph, field)[:]
        getattr(header.graph, field).extend(values)
    functions = {function_id(item.proto): item for part in parts for item in part.functions}
    model = replace(
        parts[0],
        header=header,
        nodes=[nodes[place] for place in sorted(nodes)],
        weights=[weights[place] for place in sorted(weights)],
        functions=list(functions.values()),
        store=store,
        data_files=tuple(path for part in parts for path in part.data_files),
    )
    Flow(model)  # refuses parts that do not add up to a model
    return model


def _as_in_the_model(output: ValueInfoProto, port: Port) -> ValueInfoProto:
    """Return an output with the shape that the model declared, of which a part may declare less."""
    if port_of(output).shape == port.shape:
        return output
    restored = copy_of(output)
    element = output.type.tensor_type.elem_type
    restored.type.CopyFrom(helper.make_tensor_type_proto(element, port.shape))
    return restored
