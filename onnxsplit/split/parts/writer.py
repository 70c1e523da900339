"""The writer: making each part of a partition a model, and describing the parts in a manifest."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count

from onnx import GraphProto, ModelProto, ValueInfoProto

from ...folder.manifest import (
    ROLES_VERSION,
    Manifest,
    PartEntry,
    PartInput,
    RewriteEntry,
    TypeEntry,
    part_names,
    to_ranges,
)
from ...model.files.model import Model, copy_of, every_node, weight_name
from ...model.files.write import EncodedModel, ExternalData, encode_files
from ...model.graph.attention import cuda_kernels, prepacked_kernels
from ...model.graph.flow import Flow, input_ports, output_ports
from ...model.graph.numerics import sources_of_infinity
from ...model.graph.operators import NEED_PREPACKING, SHAPE_READERS
from ...model.graph.part_contents import PartContents
from ...model.graph.value_type import ValueType, type_of_weight
from ..cuts.ordering import Partition
from ..rewrite.apply import REWRITERS
from ..rewrite.rewriter import Applied


@dataclass(frozen=True)
class Part:
    """A part as a model of its own."""

    model: Model
    nodes: list[int]
    """The index in the whole model of each of its nodes."""
    weights: list[int]
    """The index in the whole model of each of its weights."""


def build_parts(partition: Partition, types: Mapping[str, ValueType] | None = None) -> list[Part]:
    """Build a model for each part of a partition.

    `types` are what the parts declare: by default, all that is known to hold.
    """
    analysis = partition.ordering.analysis
    types = _with_named_axes(partition, analysis.types if types is None else types)
    model, flow = analysis.model, analysis.flow
    node_ranks = {model.nodes[node]: rank for rank, node in enumerate(flow.order)}
    weight_places = {item: index for index, item in enumerate(model.weights)}
    hints = {hint.name for hint in model.header.graph.value_info}
    blank = copy_of(model.header)
    blank.ClearField("training_info")
    for field in ("input", "output", "value_info", "quantization_annotation"):
        blank.graph.ClearField(field)
    parts = []
    for contents in partition.contents:
        ranks = sorted(node_ranks[item] for item in contents.items if item in node_ranks)
        nodes = [flow.order[rank] for rank in ranks]
        weights = sorted(weight_places[item] for item in contents.items if item in weight_places)
        held = [weight_name(model.weights[index].proto) for index in weights]
        header = _header(
            flow, types, blank, contents, held, is_last=contents is partition.contents[-1]
        )
        if hints or model.header.graph.quantization_annotation:
            inner = [*held, *(name for node in nodes for name in flow.writes[node])]
            _annotate(model, types, header.graph, inner, hints)
        part = replace(
            model,
            header=header,
            nodes=[model.nodes[node] for node in nodes],
            weights=[model.weights[index] for index in weights],
            functions=[item for item in model.functions if item in contents.items],
        )
        parts.append(Part(part, nodes, weights))
    return parts


def _with_named_axes(partition: Partition, types: Mapping[str, ValueType]) -> dict[str, ValueType]:
    """Return `types` with a unique name for each open axis at a boundary that has none.

    A unique name claims nothing about the size. But tract refuses an axis with no name, and no tool
    can fix its size. The names start as onnx's own do, which tells tract not to hold an output to
    them.
    """
    flow, named = partition.ordering.analysis.flow, dict(types)
    prefix, numbers = "unk__boundary_", count()
    declared = flow.model.header.graph.SerializeToString()
    while prefix.encode() in declared:  # the model is itself a part
        prefix += "_"
    for name in (name for contents in partition.contents for name in contents.boundary):
        if name in named and (dims := named[name].dims) and None in dims:
            dims = tuple(f"{prefix}{next(numbers)}" if dim is None else dim for dim in dims)
            named[name] = named[name]._replace(dims=dims)
    return named


def _header(
    flow: Flow,
    types: Mapping[str, ValueType],
    blank: ModelProto,
    contents: PartContents,
    weights: list[str],
    is_last: bool,
) -> ModelProto:
    """Return a copy of the `blank` header that declares one part's inputs and outputs."""
    header = copy_of(blank)

    def declare(name: str) -> ValueInfoProto:
        if name in flow.declared_inputs:
            return flow.declared_inputs[name]
        return (types.get(name) or type_of_weight(flow.weights[name].proto)).declare(name)

    # Before IR 4, every weight had to be an input. If the model does without, so may its parts.
    lists_all = header.ir_version < 4 and not flow.weights.keys().isdisjoint(flow.declared_inputs)
    listed = [name for name in weights if lists_all or name in flow.declared_inputs]
    header.graph.input.extend(map(declare, dict.fromkeys([*contents.inputs, *listed])))
    for name in contents.outputs:
        returned = flow.declared_outputs.get(name)
        if returned is None or (name in contents.inputs and not is_last):
            returned = declare(name)
        elif name in flow.readers and name in types:
            returned = _without_doubtful_sizes(returned, types[name])
        header.graph.output.append(returned)
    return header


def _without_doubtful_sizes(declared: ValueInfoProto, typed: ValueType) -> ValueInfoProto:
    """Return an output's declaration, less any size or rank that inference does not confirm.

    A declared size may date from one traced run, and the nodes that read the output would believe
    it.
    """
    value = copy_of(declared)
    dims = value.type.tensor_type.shape.dim
    if dims and typed.dims is not None and len(typed.dims) != len(dims):
        return typed.declare(value.name)
    for dim, known in zip(dims, typed.dims or [None] * len(dims), strict=False):
        if dim.HasField("dim_value") and dim.dim_value != known:
            dim.ClearField("dim_value")
    return value


def _annotate(
    model: Model,
    types: Mapping[str, ValueType],
    graph: GraphProto,
    inner: list[str],
    hints: set[str],
) -> None:
    """Give a part's graph the model's `value_info` and quantisation annotations for its values.

    The `value_info` declares only what is known to hold. onnxruntime believes a false shape unless
    its own inference refutes it, and in a part it has less to refute it with.
    """
    declared = {value.name for value in (*graph.input, *graph.output)}
    graph.value_info.extend(
        types[name].declare(name)
        for name in inner
        if name in hints and name in types and name not in declared
    )
    names = declared.union(inner)
    annotations = model.header.graph.quantization_annotation
    graph.quantization_annotation.extend(a for a in annotations if a.tensor_name in names)


def encode_parts(parts: Sequence[Part], external_data: ExternalData) -> list[EncodedModel]:
    return [
        encode_files(part.model, name, external_data)
        for name, part in zip(part_names(len(parts)), parts, strict=True)
    ]


def describe(
    partition: Partition,
    parts: Sequence[Part],
    encoded: Sequence[EncodedModel],
    rewrites: Sequence[Applied],
    lean: bool = False,
) -> Manifest:
    """Return the manifest of newly built parts, which has no checksums or proofs yet.

    `lean` says that they were planned under a cap on memory.
    """
    analysis = partition.ordering.analysis
    model, flow = analysis.model, analysis.flow
    emitter: dict[str, int] = {}
    entries = []
    for index, (part, files) in enumerate(zip(parts, encoded, strict=True)):
        outputs, held = output_ports(part.model), set(part.nodes)
        passed_on = {port.name for port in outputs}
        ports = [
            PartInput(
                **asdict(port),
                from_part=emitter.get(port.name),
                shape_only=port.name not in passed_on and _only_measured(flow, port.name, held),
            )
            for port in input_ports(part.model)
        ]
        prepack = not lean or any(
            node.op_type in NEED_PREPACKING for node in every_node(part.model)
        )
        tasks, boundary = partition.contents[index].tasks, partition.contents[index].boundary
        halves = [p.name for p in outputs if p.type == "tensor(float16)" and p.name in boundary]
        kernels = cuda_kernels(flow, tasks, analysis.types, analysis.shapes)
        entries.append(
            PartEntry(
                files=list(files.files),
                size=files.size,
                inputs=ports,
                outputs=outputs,
                nodes=to_ranges(part.nodes),
                weights=to_ranges(part.weights),
                lean=lean,
                prepack=prepack,
                cuda_kernels=sorted(kernels | prepacked_kernels(part.model)),
                infinities=sources_of_infinity(part.model, halves),
                cpu_only=bool(partition.forced_by(index)),
                forced_by=list(partition.forced_by(index)),
            )
        )
        emitter |= dict.fromkeys(passed_on, index)
    return Manifest(
        relay=partition.ordering.relay,
        inputs=input_ports(model),
        outputs=output_ports(model),
        roles=analysis.roles,
        roles_version=ROLES_VERSION,
        accelerator_share=partition.placement.share if partition.placement else None,
        rewrites=[_entry(applied) for applied in rewrites],
        parts=entries,
        checksums={},
    )


def _entry(applied: Applied) -> RewriteEntry:
    rewrite = applied.rewrite
    types = [
        TypeEntry(name, element, None if dims is None else list(dims))
        for name, (element, dims) in rewrite.types.items()
    ]
    version, points = REWRITERS[rewrite.kind].version, list(rewrite.divide_at)
    return RewriteEntry(rewrite.kind, version, applied.summary, rewrite.target, points, types)


def _only_measured(flow: Flow, name: str, nodes: set[int]) -> bool:
    """Tell whether some of `nodes` read the value `name`, and all of those read only its shape."""
    readers = [flow.ops[reader] for reader in flow.readers.get(name, ()) if reader in nodes]
    return bool(readers) and SHAPE_READERS.issuperset(readers)
