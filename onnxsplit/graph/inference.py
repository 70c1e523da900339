"""onnx's shape inference, on a whole model or one node, without weights or stale declarations."""

from collections.abc import Iterable, Mapping
from contextlib import suppress

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    checker,
    shape_inference,
)

from ..model import wire
from ..model.lists import list_has_marker, loaded
from ..model.model import FunctionId, Weight, copy_of, standard, weight_type
from ..model.read import is_unloaded
from ..model.store import has_markers
from ..model.walk import all_nodes, all_subgraphs
from .flow import Flow
from .value_type import ValueType, forget_sizes, value_type

_INFERENCE_ERRORS = (shape_inference.InferenceError, checker.ValidationError, ValueError)
_RESHAPE_INFERS_RANK_FROM = 14
_BATCH_BYTES = 1 << 18


class Inference:
    """onnx's shape inference, set up for one model."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self.symbols = {
            dim.dim_param
            for value in flow.declared_inputs.values()
            for dim in value.type.tensor_type.shape.dim
        } - {"", "?"}
        """The dimension names of the model's inputs. Any other may stand for two sizes."""
        self._types: dict[bytes, ValueType | None] = {}
        self._functions = {
            key: self._function_sketch(item.proto) for key, item in flow.functions.items.items()
        }

    def _given(self) -> dict[str, ValueType]:
        """Return the types of the model's inputs and weights."""
        flow = self._flow
        types = {name: type_of_weight(item.proto) for name, item in flow.weights.items()}
        for name in (*flow.inputs, *flow.overridable):
            if declared := value_type(flow.declared_inputs[name].type, self.symbols):
                types[name] = declared
        return types

    def whole_model(self) -> dict[str, ValueType]:
        """Infer a batch of nodes at a time, since onnx needs many times their size in memory."""
        flow, types = self._flow, self._given()
        batch: dict[int, bytes] = {}
        size, nodes, last = 0, flow.model.nodes, flow.order[-1:]
        for index in flow.order:
            encoded = nodes[index].encoded
            if index in flow.control_flow or nodes[index].size != len(encoded):  # it has payloads
                encoded = self.sketch(index).SerializeToString()
            batch[index] = encoded
            size += len(encoded)
            if size > _BATCH_BYTES or index in last:
                types.update(self._batch(batch, types))
                batch, size = {}, 0
        return types

    def _batch(
        self, nodes: Mapping[int, bytes], types: Mapping[str, ValueType]
    ) -> dict[str, ValueType]:
        """`types` holds those of all that was given or made before the batch."""
        flow, inputs = self._flow, {}
        fields = [wire.repeated(wire.NODE, nodes.values())]
        for name in {name: None for node in nodes for name in flow.reads[node] if name in types}:
            if (tensor := self.known_tensor(name)) is None:
                inputs[name] = types[name]
            else:
                weight = flow.weights.get(name)
                encoded = weight.encoded if weight else tensor.SerializeToString()
                fields.append(wire.field(wire.INITIALIZER, encoded))
        return self.types_in(self._infer(b"".join(fields), inputs, self._functions))

    def one_node(
        self, node: NodeProto, inputs: Mapping[str, ValueType], values: Iterable[TensorProto]
    ) -> GraphProto:
        """Infer a sketched node from the types, and some of the values, that it reads."""
        known = {tensor.name: tensor for tensor in values}
        graph = GraphProto(node=[node], initializer=known.values())
        unknown = {name: typed for name, typed in inputs.items() if name not in known}
        if node.op_type == "STFT" and (signal := unknown.get(node.input[0])) and signal.dims:
            # torch leaves out the axis for real and imaginary parts, and onnxruntime allows that.
            unknown[node.input[0]] = signal._replace(dims=(*signal.dims, 1)[:3])
        least = _RESHAPE_INFERS_RANK_FROM if node.op_type == "Reshape" and node.input[1:] else 0
        called = self._flow.functions.called_by(node)
        return self._infer(graph.SerializeToString(), unknown, called, least)

    def types_in(self, graph: GraphProto) -> dict[str, ValueType]:
        found, known = {}, self._types
        for value in graph.value_info:
            key = value.type.SerializeToString()
            if key not in known:
                known[key] = value_type(value.type, self.symbols)
            if typed := known[key]:
                found[value.name] = typed
        return found

    def known_tensor(self, name: str) -> TensorProto | None:
        """Return the value of a small weight or Constant node that no feed can replace."""
        flow = self._flow
        if item := flow.weights.get(name):
            dense = isinstance(item.proto, TensorProto) and not is_unloaded(item.proto)
            if dense and not has_markers(item.encoded) and name not in flow.overridable:
                return item.proto  # type: ignore[return-value]
        elif (node := flow.producer.get(name)) is not None and flow.ops[node] == "Constant":
            marked = has_markers(flow.model.nodes[node].encoded)
            return None if marked else _constant_tensor(flow.nodes[node], name)
        return None

    def sketch(self, index: int) -> NodeProto:
        """Return a copy of a node that inference can read, and that cannot mislead it."""
        node = copy_of(self._flow.nodes[index])
        self._prepare([node])
        return node

    def _function_sketch(self, function: FunctionProto) -> bytes:
        function = copy_of(function)
        self._prepare(function.node)
        function.ClearField("value_info")
        return wire.field(wire.FUNCTION, function.SerializeToString())

    def _prepare(self, nodes: Iterable[NodeProto]) -> None:
        for graph in all_subgraphs(nodes):
            for value in (*graph.input, *graph.output, *graph.value_info):
                forget_sizes(value.type)
        for node in all_nodes(nodes):
            if any(map(list_has_marker, node.attribute)):
                self._even_lists(node)

    def _even_lists(self, node: NodeProto) -> None:
        """Cut the lists whose length says nothing of the output to one element; load the rest."""
        mapper = node.op_type in ("LabelEncoder", "CategoryMapper")
        for attribute in node.attribute:
            if mapper or attribute.name.startswith(("nodes_", "target_", "class_", "leaf_")):
                del attribute.ints[1:], attribute.floats[1:], attribute.strings[1:]
            elif list_has_marker(attribute):
                attribute.CopyFrom(loaded(attribute, self._flow.model.store))

    def _infer(
        self,
        graph: bytes,
        inputs: Mapping[str, ValueType],
        functions: Iterable[FunctionId],
        least_opset: int = 0,
    ) -> GraphProto:
        header = self._flow.model.header
        model = ModelProto(ir_version=max(header.ir_version, 4), opset_import=header.opset_import)
        for opset in model.opset_import:
            if not standard(opset.domain):
                opset.domain, opset.version = "", max(opset.version, least_opset)
        model.graph.input.extend(t.declare(n) for n, t in inputs.items() if isinstance(n, str))
        pieces = [model.SerializeToString(), wire.field(wire.GRAPH, graph)]
        pieces += map(self._functions.__getitem__, functions)
        with suppress(*_INFERENCE_ERRORS):
            return shape_inference.infer_shapes(b"".join(pieces)).graph
        return GraphProto()


def type_of_weight(weight: Weight) -> ValueType:
    return ValueType(weight_type(weight), tuple(weight.dims[:]))


def _constant_tensor(node: NodeProto, name: str) -> TensorProto | None:
    for attribute in node.attribute:
        if attribute.name == "value" and not is_unloaded(attribute.t):
            tensor = copy_of(attribute.t)
            tensor.name = name
            return tensor
        if attribute.name in ("value_int", "value_ints"):
            dims = [len(attribute.ints)] if attribute.name == "value_ints" else []
            data = attribute.ints if dims else [attribute.i]
            return TensorProto(name=name, data_type=TensorProto.INT64, dims=dims, int64_data=data)
    return None
