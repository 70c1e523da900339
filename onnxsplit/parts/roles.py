"""Working out roles and proofs from a folder's parts, where its manifest lacks them."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from onnx import helper

from ..folder.manifest import Manifest, part_source
from ..graph.flow import Flow
from ..graph.inference import Inference
from ..graph.known import opsets_of
from ..independence.prove import Prover
from ..inputs.corrections import Corrections
from ..inputs.roles import Roles
from ..model.model import Model, copy_of, function_id, weight_name
from ..model.read import read_stored
from ..model.store import Store
from ..probe.ort_types import ort_types
from ..roles.find import find_roles
from .merge_edited import join_edited


def roles_from_parts(folder: Path, manifest: Manifest, corrections: Corrections) -> Roles:
    """Find the roles of the model's inputs and outputs by analysing its joined parts."""
    model = graph_of_parts(folder, manifest)
    return find_roles(Flow(model), Inference(model, partial(ort_types, ())), corrections)


def prover_of_parts(folder: Path, manifest: Manifest, roles: Roles) -> Prover:
    model = graph_of_parts(folder, manifest)
    return Prover(Flow(model), Inference(model, partial(ort_types, ())), roles)


def graph_of_parts(folder: Path, manifest: Manifest) -> Model:
    """Join the parts into one graph, to be analysed. It need not be fit to save or to run."""
    parts = [read_stored(part_source(folder, entry)) for entry in manifest.parts]
    if manifest.is_edited:  # a converter may have used one name in several parts
        imports = [opset for part in parts for opset in part.header.opset_import]
        return join_edited(manifest, parts, opsets_of(sorted(imports, key=lambda o: o.version)))
    graphs, store = [part.header.graph for part in parts], Store()
    for part in parts:
        store.update(part.store)
    weights = {weight_name(item.proto): item for part in parts for item in part.weights}
    defined, nodes = {*weights, *(port.name for port in manifest.inputs)}, []
    for item in (item for part in parts for item in part.nodes):
        if defined.isdisjoint(made := set(filter(None, item.proto.output))):
            defined |= made
            nodes.append(item)
    declared = {value.name: value for g in graphs for value in (*g.output, *g.input)}
    header = copy_of(parts[0].header)
    del header.graph.input[:], header.graph.output[:], header.graph.value_info[:]
    for ports, values in (
        (manifest.inputs, header.graph.input),
        (manifest.outputs, header.graph.output),
    ):
        for port in ports:
            values.append(declared[port.name])
            if port.shape is not None:  # a part may declare less of the shape
                element = values[-1].type.tensor_type.elem_type
                values[-1].type.CopyFrom(helper.make_tensor_type_proto(element, port.shape))
    header.graph.value_info.extend(value for graph in graphs for value in graph.value_info)
    functions = {function_id(item.proto): item for part in parts for item in part.functions}
    return replace(
        parts[0],
        header=header,
        nodes=nodes,
        weights=list(weights.values()),
        functions=list(functions.values()),
        store=store,
    )
