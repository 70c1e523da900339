"""Merging parts back into one model, to save it or to work out what their manifest lacks."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ...errors import InputError
from ...folder.manifest import Manifest, PartEntry, part_source
from ...inputs.roles import Corrections, Roles, given_in
from ...model.files.equality import difference, same_tensor
from ...model.files.model import (
    FunctionId,
    Item,
    Model,
    Weight,
    all_nodes,
    all_subgraphs,
    called_id,
    copy_of,
    defined_names,
    fresh_name,
    function_id,
    is_sparse,
    rename,
    weight_name,
)
from ...model.files.read import make_item, read_stored
from ...model.files.store import Store
from ...model.graph.arithmetic import opsets_of
from ...model.graph.flow import Flow, port_of
from ...model.graph.inference import Inference, ort_types
from ...model.graph.value_type import forget_sizes, parse_type
from ...model.independence.prove import Prover
from ...model.roles.find import find_roles
from ...ort.values import Port, element_of
from ...progress import note
from .writer import Part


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


def merge_edited(manifest: Manifest, parts: Sequence[Model], opsets: Mapping[str, int]) -> Model:
    """Merge parts that are all at `opsets` into a model that is fit to save and to run.

    Raise InputError if they do not fit together, as when only some of them were made static.
    """
    _check_fixed_sizes(manifest)
    return join_edited(manifest, parts, opsets)


def join_edited(manifest: Manifest, parts: Sequence[Model], opsets: Mapping[str, int]) -> Model:
    """Return the parts one after another, in one model that declares `opsets`.

    Only a part's inputs and outputs mean the same in the other parts. Any other weight, constant or
    function whose name is taken is shared if it is the same. Whatever else clashes is renamed.
    """
    merger = _Merger(manifest, [Flow(part) for part in parts])
    header = copy_of(parts[0].header)
    header.ir_version = max(4, *(part.header.ir_version for part in parts))
    metadata = {p.key: p.value for part in reversed(parts) for p in part.header.metadata_props}
    helper.set_model_props(header, metadata)
    _replace_all(header.opset_import, (helper.make_opsetid(*each) for each in opsets.items()))
    _replace_all(header.graph.input, map(_declared, manifest.inputs))
    _replace_all(header.graph.output, map(_declared, manifest.outputs))
    _replace_all(header.graph.value_info, merger.hints.values())
    header.graph.ClearField("quantization_annotation")
    model = replace(
        parts[0],
        header=header,
        nodes=merger.nodes,
        weights=sorted(merger.weights.values(), key=is_sparse),
        functions=list(merger.functions.values()),
        store=merger.store,
        data_files=tuple(path for part in parts for path in part.data_files),
    )
    Flow(model)  # refuses parts that do not add up to a model
    return model


class _Merger:
    """The nodes, weights and functions of all parts, under names that do not clash."""

    def __init__(self, manifest: Manifest, flows: Sequence[Flow]) -> None:
        self.store = Store()
        self.nodes: list[Item[NodeProto]] = []
        self.weights: dict[str, Item[Weight]] = {}
        self.functions: dict[FunctionId, Item[FunctionProto]] = {}
        self.hints: dict[str, ValueInfoProto] = {}
        self._constants: dict[str, Item[NodeProto]] = {}
        self._node_names: set[str] = set()
        self._ports = {port.name for port in manifest.inputs}.union(*map(_ports_of, manifest.parts))
        in_subgraphs = [
            {name for graph in all_subgraphs(flow.nodes) for name in defined_names(graph)}
            for flow in flows
        ]
        self._in_subgraphs = Counter(name for names in in_subgraphs for name in names)
        self._defined = set(self._ports)
        """The values that the merged graph has, or is to have."""
        self._in_use = self._ports.union(
            self._in_subgraphs, *({*flow.weights, *flow.producer} for flow in flows)
        )
        for flow, entry in zip(flows, manifest.parts, strict=True):
            self.store.update(flow.model.store)
            self._add_weights_that_are_ports(flow, _ports_of(entry))
        for flow, entry, own in zip(flows, manifest.parts, in_subgraphs, strict=True):
            self._add_part(flow, _ports_of(entry), own)

    def _add_weights_that_are_ports(self, flow: Flow, ports: Collection[str]) -> None:
        """Add the weights that are ports, or raise InputError if an earlier part's copy differs.

        A port cannot be renamed, so all copies must be alike.
        """
        for name in (name for name in flow.weights if name in ports):
            self.weights.setdefault(name, flow.weights[name])
            if not self._has_weight(name, flow.weights[name]):
                raise InputError(
                    f"{flow.model.name!r} and an earlier part hold different values for the input "
                    f"{name!r}. Convert both alike."
                )

    def _add_part(self, flow: Flow, ports: Collection[str], own_inner: Collection[str]) -> None:
        """Add a part's weights, functions and nodes, sharing or renaming those whose names clash.

        `own_inner` has the names that the part's own subgraphs define.
        """
        names: dict[str, str] = {}

        def claim(name: str) -> str:
            """Reserve and return a value's name in the merged graph: a fresh one if it clashes.

            A name in another part's subgraph clashes too, since a subgraph may not define a name
            that the graph around it has.
            """
            in_others_subgraphs = self._in_subgraphs[name] > (name in own_inner)
            if name not in ports and (name in self._defined or in_others_subgraphs):
                names[name] = fresh_name(name, self._in_use)
            self._defined.add(names.get(name, name))
            return names.get(name, name)

        for name, weight in flow.weights.items():
            if name not in ports and not self._has_weight(name, weight):
                new = claim(name)
                self.weights[new] = weight if new == name else self._weight_named(weight, new)
        calls = self._add_functions(flow)
        for index in flow.order:
            item = self._calling(flow.model.nodes[index], calls)
            outputs = flow.writes[index]
            is_constant = flow.constants.issuperset(outputs) and bool(outputs)
            if is_constant and names.keys().isdisjoint(flow.reads[index]) and self._has(item):
                continue
            for name in outputs:
                claim(name)
            self.nodes.append(self._renamed(item, names, index in flow.control_flow))
            if is_constant:
                self._constants[names.get(outputs[0], outputs[0])] = self.nodes[-1]
        self._add_hints(flow.model.header, names, {*flow.weights, *flow.producer} - {*ports})

    def _add_hints(self, header: ModelProto, names: Mapping[str, str], own: set[str]) -> None:
        """Keep the `value_info` of a part's `own` values, with types and ranks but no sizes.

        Each tool numbers its unknown axes from 0, so the names of those axes would clash.
        """
        for hint in (copy_of(hint) for hint in header.graph.value_info if hint.name in own):
            hint.name = names.get(hint.name, hint.name)
            forget_sizes(hint.type)
            if hint.name not in self._ports:
                self.hints.setdefault(hint.name, hint)

    def _add_functions(self, flow: Flow) -> dict[FunctionId, str]:
        """Add a part's functions, callees first, and return the new names of any that clashed."""
        items, calls = flow.functions.items, dict[FunctionId, str]()

        def reach(name: FunctionId) -> int:
            return len(flow.functions.called_by(_call_of(name)))

        for name in sorted(items, key=reach):
            item, new = self._calling(items[name], calls), name
            earlier = self.functions.get(name)
            if earlier and difference(item, self.store, earlier, self.store):
                while new in self.functions or new in items:
                    new = new[0], f"{new[1]}_", new[2]
                function = copy_of(item.proto)
                function.name = calls[name] = new[1]
                item = make_item(function, self.store)
            self.functions.setdefault(function_id(item.proto), item)
        return calls

    def _calling(self, item: Item[Any], calls: Mapping[FunctionId, str]) -> Item[Any]:
        """Return a node or a function whose calls go to the functions' new names."""
        if not calls:
            return item
        proto = copy_of(item.proto)
        for node in all_nodes(proto.node if isinstance(proto, FunctionProto) else [proto]):
            node.op_type = calls.get(called_id(node), node.op_type)
        return make_item(proto, self.store)

    def _renamed(
        self, item: Item[NodeProto], names: Mapping[str, str], has_subgraphs: bool
    ) -> Item[NodeProto]:
        """Return a node with its values renamed by `names`, and a name that no other node has."""
        node = copy_of(item.proto)
        if has_subgraphs or not names.keys().isdisjoint([*node.input, *node.output]):
            rename(
                node,
                names,
                lambda name: fresh_name(name, self._in_use) if name in self._ports else name,
            )
        if node.name:
            node.name = fresh_name(node.name, self._node_names)
        return item if node == item.proto else make_item(node, self.store)

    def _weight_named(self, item: Item[Weight], name: str) -> Item[Weight]:
        weight = copy_of(item.proto)
        (weight if isinstance(weight, TensorProto) else weight.values).name = name
        return make_item(weight, self.store)

    def _has_weight(self, name: str, item: Item[Weight]) -> bool:
        """Tell whether the merged graph already has an equal weight under this name."""
        earlier = self.weights.get(name)
        if earlier is None or earlier is item:
            return earlier is item
        return same_tensor(item.proto, self.store, earlier.proto, self.store)

    def _has(self, constant: Item[NodeProto]) -> bool:
        """Tell whether an earlier part computes the same constant, under the same name."""
        earlier = self._constants.get(next(filter(None, constant.proto.output)))
        return earlier is not None and not difference(constant, self.store, earlier, self.store)


def _check_fixed_sizes(manifest: Manifest) -> None:
    """Raise InputError if an edited part fixes a size that the part which feeds it does not.

    Once merged, such a part could be fed other sizes, and nothing would report it.
    """
    for entry in manifest.parts:
        for port in entry.inputs:
            emitted = [] if port.from_part is None else manifest.parts[port.from_part].outputs
            given = next((each.shape for each in emitted if each.name == port.name), None)
            sizes = zip(port.shape or (), given or (), strict=False)
            if entry.edited and any(isinstance(a, int) and a != b for a, b in sizes):
                raise InputError(
                    f"{entry.files[0]!r} takes {port.name!r} only in the shape {port.shape}, and "
                    f"the part before it gives {given}. Fix the sizes of all parts, or of none."
                )


def _ports_of(entry: PartEntry) -> set[str]:
    return {port.name for port in (*entry.inputs, *entry.outputs)}


def _declared(port: Port) -> ValueInfoProto:
    proto = parse_type(port.type)
    if element_of(port.type):
        proto = helper.make_tensor_type_proto(proto.tensor_type.elem_type, port.shape)
    return ValueInfoProto(name=port.name, type=proto)


def _call_of(function: FunctionId) -> NodeProto:
    domain, name, overload = function
    return NodeProto(domain=domain, op_type=name, overload=overload)


def _replace_all(field: Any, values: Iterable[Any]) -> None:
    del field[:]
    field.extend(values)


def roles_from_parts(folder: Path, manifest: Manifest, corrections: Corrections) -> Roles:
    """Find the roles anew, with the `corrections` besides those that the manifest records."""
    note("the roles are worked out anew, from the parts")
    model = graph_of_parts(folder, manifest)
    inference = Inference(model, partial(ort_types, ()))
    return find_roles(Flow(model), inference, {**given_in(manifest.roles), **corrections})


def prover_of_parts(folder: Path, manifest: Manifest, roles: Roles) -> Prover:
    model = graph_of_parts(folder, manifest)
    return Prover(Flow(model), Inference(model, partial(ort_types, ())), roles)


def graph_of_parts(folder: Path, manifest: Manifest) -> Model:
    """Join the parts into one graph, to be analysed. It need not be fit to save or to run.

    The join is that for edited parts, since a folder with no checksums may hide edits.
    """
    parts = [read_stored(part_source(folder, entry)) for entry in manifest.parts]
    imports = [opset for part in parts for opset in part.header.opset_import]
    return join_edited(manifest, parts, opsets_of(sorted(imports, key=lambda o: o.version)))
