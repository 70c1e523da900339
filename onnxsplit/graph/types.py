"""The types of a model's values, with only those ranks and sizes that hold for every feed."""

from collections.abc import Callable, Mapping, Sequence

from onnx import NodeProto, TensorProto, TypeProto

from ..model.walk import attribute, subgraphs
from .flow import Flow
from .inference import Inference
from .operators import ML, SHAPE_READERS, is_standard
from .value_type import ValueType, value_type

AskOnnxruntime = Callable[[Sequence[str]], Mapping[str, ValueType]]
"""Gives the types that onnxruntime finds for some values, or none if it cannot load the model."""

_SHAPE_OPERANDS = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Squeeze": 1, "Unsqueeze": 1}
_ML_RANKS = {
    **dict.fromkeys(
        ["DictVectorizer", "FeatureVectorizer", "LinearRegressor", "SVMRegressor"], (2,)
    ),
    "TreeEnsembleRegressor": (2,),
    "TreeEnsembleClassifier": (1, 2),
    "SVMClassifier": (1, 2),
}


def infer_types(
    flow: Flow, inference: Inference, ask_onnxruntime: AskOnnxruntime
) -> dict[str, ValueType]:
    """Return the type of every value that has a known one."""
    types = inference.whole_model()
    all_typed = types.keys() >= flow.producer.keys()
    if not (all_typed and all(typed.ranked for typed in set(types.values()))):
        _GapFiller(flow, inference, types, ask_onnxruntime).fill()
    for name in [name for name in types if not isinstance(name, str)]:
        del types[name]  # a name that is not UTF-8 cannot be declared, so it cannot cross a cut
    return types


class _GapFiller:
    """Takes inference past the nodes at which it stops, one node at a time.

    What the file declares may date from one traced run, so only types and ranks are taken from it,
    and only where inference is silent.
    """

    def __init__(
        self, flow: Flow, inference: Inference, types: dict[str, ValueType], ask: AskOnnxruntime
    ) -> None:
        self._flow, self._inference, self._types, self._ask = flow, inference, types, ask
        graph = flow.model.header.graph
        self._declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        self._from_onnxruntime: Mapping[str, ValueType] | None = None
        self._varying = {name for name in flow.inputs if not self._ranked(name)}
        """Values whose rank depends on the feeds."""

    def fill(self) -> None:
        for node in self._flow.order:
            if not all(map(self._ranked, self._flow.writes[node])):
                self._fill_node(node)

    def _ranked(self, name: str) -> bool:
        return name in self._types and self._types[name].ranked

    def _fill_node(self, index: int) -> None:
        flow, types = self._flow, self._types
        node = self._inference.sketch(index)
        inferred = self._infer(node, flow.reads[index])
        varying = not self._varying.isdisjoint(flow.reads[index]) or self._varies(node)
        foreign = not is_standard(node.domain, node.op_type) or index in flow.control_flow
        for name in flow.writes[index]:
            if self._ranked(name):
                continue
            best = inferred.get(name) or types.get(name)
            if not (best and best.ranked):
                best = _better(best, self._from_file(name))
            if best is None or (foreign and not best.ranked and not varying):
                best = _better(best, self._onnxruntime_type(name))
            if best and varying and not (name in inferred and inferred[name].ranked):
                best = best._replace(dims=None)
                self._varying.add(name)
            if best:
                types[name] = best

    def _infer(self, node: NodeProto, reads: Sequence[str]) -> dict[str, ValueType]:
        if not all(name in self._types for name in reads):
            return {}
        inputs = {name: self._sharpened(name) for name in reads}
        values = [t for t in map(self._inference.known_tensor, reads) if t is not None]
        carried = self._assume_carried_ranks(node) if node.op_type == "Loop" else []
        graph = self._inference.one_node(node, inputs, values)
        found = self._inference.types_in(graph)
        if carried and graph.node:  # a rank that one turn of the loop keeps, every turn keeps
            state = attribute(graph.node[0], "body").output[1 : 1 + len(carried)]
            if [_rank_of(value.type) for value in state] == carried:
                found |= dict(zip(node.output, carried, strict=False))
        return found | _by_ml_rule(node, inputs, found) if node.domain == ML else found

    def _sharpened(self, name: str) -> ValueType:
        """ConstantOfShape(Shape(x)) has the shape of x; torch's `repeat` expands by such a list."""
        flow, source = self._flow, name
        for op_type in ("ConstantOfShape", "Shape"):
            node = flow.nodes[flow.producer[source]] if source in flow.producer else NodeProto()
            if node.op_type != op_type or not node.input or (op_type == "Shape" and node.attribute):
                return self._types[name]
            source = node.input[0]
        like = self._types.get(source)
        return self._types[name]._replace(dims=like.dims) if like else self._types[name]

    def _assume_carried_ranks(self, loop: NodeProto) -> list[ValueType]:
        """Declare the body's state to have the ranks of its first values, and return those."""
        body = next(subgraphs(loop), None)
        if body is None or not all(map(self._ranked, loop.input[2:])):
            return []
        carried = [self._types[name].rank_only() for name in loop.input[2:]]
        for value, typed in zip(body.input[2:], carried, strict=False):
            value.CopyFrom(typed.declare(value.name))
        return carried

    def _varies(self, node: NodeProto) -> bool:
        """Tell whether the feeds decide the rank of a node's outputs, if inference could not."""
        if node.op_type == "If":
            ranks = [
                [len(v.type.tensor_type.shape.dim) for v in branch.output]
                for branch in subgraphs(node)
                if all(v.type.tensor_type.HasField("shape") for v in branch.output)
            ]
            return len(ranks) == 2 and ranks[0] != ranks[1]
        if (place := _SHAPE_OPERANDS.get(node.op_type)) is None:
            return False
        if operand := next(iter(node.input[place:]), ""):
            return self._length_is_fed(operand)
        return node.op_type == "Squeeze" and attribute(node, "axes") is None

    def _length_is_fed(self, name: str) -> bool:
        """Follow a list of unknown length back to a model input, if it comes from one."""
        flow, pending, seen = self._flow, [name], {name}
        while pending:
            name = pending.pop()
            dims = self._types[name].dims if name in self._types else None
            if dims is not None and all(isinstance(dim, int) for dim in dims):
                continue
            if name in flow.declared_inputs:
                return True
            if name in flow.producer and flow.ops[flow.producer[name]] not in SHAPE_READERS:
                pending += set(flow.reads[flow.producer[name]]) - seen
                seen.update(pending)
        return False

    def _from_file(self, name: str) -> ValueType | None:
        return _rank_of(self._declared[name]) if name in self._declared else None

    def _onnxruntime_type(self, name: str) -> ValueType | None:
        if self._from_onnxruntime is None:
            wanted = [n for n in self._flow.producer if not self._ranked(n) and isinstance(n, str)]
            self._from_onnxruntime = self._ask(wanted)
        return self._from_onnxruntime.get(name)


def _by_ml_rule(
    node: NodeProto, inputs: Mapping[str, ValueType], found: Mapping[str, ValueType]
) -> dict[str, ValueType]:
    """onnx infers no shape for these scikit-learn operators."""
    first = inputs.get(next(iter(node.input), ""))
    if first and node.op_type in ("Imputer", "Normalizer", "Scaler"):
        element = first.element if node.op_type == "Imputer" else TensorProto.FLOAT
        return {node.output[0]: ValueType(element, first.dims)}
    return {
        name: ValueType(found[name].element if name in found else TensorProto.FLOAT, (None,) * rank)
        for name, rank in zip(node.output, _ML_RANKS.get(node.op_type, ()), strict=False)
        if name in found or rank == 2  # scores are floats; labels may be anything
    }


def _rank_of(proto: TypeProto) -> ValueType | None:
    declared = value_type(proto)
    return declared and declared.rank_only()


def _better(known: ValueType | None, other: ValueType | None) -> ValueType | None:
    if known is None:
        return other
    return other if other and other.ranked and other.element == known.element else known
