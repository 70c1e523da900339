"""Making each part of a partition a model of its own."""

from dataclasses import dataclass, replace

from onnx import GraphProto, ModelProto, ValueInfoProto

from ..cuts.analysis import Analysis
from ..cuts.partition import Partition
from ..graph.contents import PartContents
from ..graph.inference import type_of_weight
from ..graph.value_type import ValueType, value_type
from ..model.model import Model, copy_of, weight_name


@dataclass(frozen=True)
class Part:
    """A part as a model of its own."""

    model: Model
    nodes: list[int]
    weights: list[int]
    """Like `nodes`, the index of each in the whole model."""


def build_parts(partition: Partition) -> list[Part]:
    analysis = partition.schedule.analysis
    model, flow = analysis.model, analysis.flow
    node_ranks = {model.nodes[node]: rank for rank, node in enumerate(flow.order)}
    weight_places = {item: index for index, item in enumerate(model.weights)}
    hints = {hint.name: hint for hint in model.header.graph.value_info}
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
            analysis, blank, contents, held, is_last=contents is partition.contents[-1]
        )
        if hints or model.header.graph.quantization_annotation:
            inner = [*held, *(name for node in nodes for name in flow.writes[node])]
            _annotate(analysis, header.graph, inner, hints)
        part = replace(
            model,
            header=header,
            nodes=[model.nodes[node] for node in nodes],
            weights=[model.weights[index] for index in weights],
            functions=[item for item in model.functions if item in contents.items],
        )
        parts.append(Part(part, nodes, weights))
    return parts


def _header(
    analysis: Analysis, blank: ModelProto, contents: PartContents, weights: list[str], is_last: bool
) -> ModelProto:
    flow, types = analysis.flow, analysis.types
    header = copy_of(blank)

    def declare(name: str) -> ValueInfoProto:
        if name in flow.declared_inputs:
            return flow.declared_inputs[name]
        return (types.get(name) or type_of_weight(flow.weights[name].proto)).declare(name)

    listed = [name for name in weights if name in flow.declared_inputs or header.ir_version < 4]
    if flow.model.header.ir_version < 4 and not flow.weights.keys() & flow.declared_inputs.keys():
        listed = []  # the model does without, and so may its parts
    header.graph.input.extend(map(declare, dict.fromkeys([*contents.inputs, *listed])))
    for name in contents.outputs:
        returned = flow.declared_outputs.get(name)
        passes = name in contents.inputs and not is_last
        header.graph.output.append(declare(name) if returned is None or passes else returned)
    return header


def _annotate(
    analysis: Analysis, graph: GraphProto, inner: list[str], hints: dict[str, ValueInfoProto]
) -> None:
    """Keep what the model says of the part's inner values, unless it is plainly stale."""
    declared = {value.name for value in (*graph.input, *graph.output)}
    graph.value_info.extend(
        hints[name]
        for name in inner
        if name in hints
        and name not in declared
        and not _contradicts(value_type(hints[name].type), analysis.types.get(name))
    )
    names = declared.union(inner)
    annotations = analysis.model.header.graph.quantization_annotation
    graph.quantization_annotation.extend(a for a in annotations if a.tensor_name in names)


def _contradicts(hint: ValueType | None, inferred: ValueType | None) -> bool:
    if not (hint and inferred) or hint.dims is None or inferred.dims is None:
        return False
    return len(hint.dims) != len(inferred.dims) or any(
        claimed is not None and known is not None and claimed != known
        for claimed, known in zip(hint.dims, inferred.dims, strict=True)
    )
