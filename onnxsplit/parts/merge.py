"""Joining parts back into one model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import get_args

from onnx import NodeProto, ValueInfoProto

from ..arguments import check_choice
from ..errors import InputError
from ..graph.flow import Flow
from ..model.model import Item, Model, Weight, copy_of, function_id, weight_name
from ..model.store import Store
from ..model.stream import write_files
from ..model.write import ExternalData, encode_files
from .audit import read_part
from .manifest import FolderPath, Manifest, open_folder
from .publish import staged_files


def merge_folder(
    folder: FolderPath,
    output: str | os.PathLike[str],
    *,
    external_data: ExternalData = "auto",
    force: bool = False,
) -> list[Path]:
    """Write the parts in `folder` as the one model `output`, and return its files.

    Nodes and weights return to their first order, and each is stored once.
    """
    check_choice("external_data", external_data, get_args(ExternalData))
    folder, manifest = open_folder(folder)
    path = Path(output)
    encoded = encode_files(_merged(folder, manifest), path.name, external_data)
    targets = [path.with_name(name) for name in encoded.files]
    sources = {(folder / name).resolve() for name in manifest.files}
    for target in targets:
        if target.resolve() in sources or target.is_dir():
            what = "a folder" if target.is_dir() else "one of the parts"
            raise InputError(f"{str(target)!r} is {what}. Name another file with -o.")
        if os.path.lexists(target) and not force:
            raise InputError(f"{str(target)!r} exists. Pass --force, or name another file with -o.")
    with staged_files(targets, encoded.size) as staging:
        write_files(staging, encoded.files)
    return targets


def _merged(folder: Path, manifest: Manifest) -> Model:
    nodes: dict[int, Item[NodeProto]] = {}
    weights: dict[int, Item[Weight]] = {}
    parts, store = [], Store()
    for entry in manifest.parts:
        part, node_places, weight_places = read_part(folder, entry)
        nodes.update(zip(node_places, part.nodes, strict=True))
        weights.update(zip(weight_places, part.weights, strict=True))
        store.update(part.store)
        parts.append(part)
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
        "output": [outputs[port.name] for port in manifest.outputs],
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
