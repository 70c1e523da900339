"""`demo_model`: a small transformer with seeded weights, to try onnxsplit without a download."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

_LAYERS, _WIDTH, _HEADS, _VOCABULARY = 8, 128, 4, 1000


class _Builder:
    """The demo's nodes and seeded weights, as they are added."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._random = np.random.default_rng(0)

    def op(self, op_type: str, output: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, name: str, value: NDArray[Any] | np.generic) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def matrix(self, name: str, rows: int, columns: int) -> str:
        values = self._random.normal(0, rows**-0.5, (rows, columns))
        return self.constant(f"{name}.weight", values.astype(np.float32))

    def linear(self, name: str, x: str, rows: int = _WIDTH, columns: int = _WIDTH) -> str:
        return self.op("MatMul", name, x, self.matrix(name, rows, columns))

    def norm(self, name: str, x: str) -> str:
        scale = self.constant(f"{name}.weight", np.ones(_WIDTH, np.float32))
        return self.op("LayerNormalization", name, x, scale)

    def heads(self, name: str, x: str, perm: list[int]) -> str:
        split = self.op("Reshape", f"{name}.split", self.linear(name, x), "head_shape")
        return self.op("Transpose", f"{name}.heads", split, perm=perm)

    def layer(self, name: str, x: str, bias: str) -> str:
        normed = self.norm(f"{name}.norm1", x)
        query = self.heads(f"{name}.query", normed, [0, 2, 1, 3])
        key = self.heads(f"{name}.key", normed, [0, 2, 3, 1])
        value = self.heads(f"{name}.value", normed, [0, 2, 1, 3])
        scores = self.op(
            "Add", f"{name}.masked", self.op("MatMul", f"{name}.scores", query, key), bias
        )
        mixed = self.op(
            "MatMul", f"{name}.mixed", self.op("Softmax", f"{name}.odds", scores), value
        )
        mixed = self.op("Transpose", f"{name}.tokens", mixed, perm=[0, 2, 1, 3])
        mixed = self.op("Reshape", f"{name}.joined", mixed, "width_shape")
        x = self.op("Add", f"{name}.attended", x, self.linear(f"{name}.project", mixed))
        inner = self.linear(f"{name}.up", self.norm(f"{name}.norm2", x), _WIDTH, 4 * _WIDTH)
        inner = self.linear(f"{name}.down", self.op("Relu", f"{name}.relu", inner), 4 * _WIDTH)
        return self.op("Add", f"{name}.out", x, inner)


def demo_model() -> ModelProto:
    """Build the small transformer of ``onnxsplit demo``, to try things without a download.

    Returns:
        An encoder of eight layers with seeded weights. It takes ``input_ids`` below 1,000 and an
        ``attention_mask``, both int64 of the shape ``[batch, seq]``, and gives ``logits``.
    """
    b = _Builder()
    b.constant("head_shape", np.array([0, 0, _HEADS, _WIDTH // _HEADS], np.int64))
    b.constant("width_shape", np.array([0, 0, _WIDTH], np.int64))
    mask = b.op(
        "Unsqueeze", "mask", "attention_mask", b.constant("axes", np.array([1, 2], np.int64))
    )
    bias = b.op("Log", "mask_bias", b.op("Cast", "mask_float", mask, to=TensorProto.FLOAT))
    x = b.op("Gather", "embedded", b.matrix("embedding", _VOCABULARY, _WIDTH), "input_ids")
    for index in range(_LAYERS):
        x = b.layer(f"layer{index}", x, bias)
    b.linear("logits", b.norm("final_norm", x), _WIDTH, _VOCABULARY)
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "seq"])
        for name in ("input_ids", "attention_mask")
    ]
    logits = helper.make_tensor_value_info(
        "logits", TensorProto.FLOAT, ["batch", "seq", _VOCABULARY]
    )
    graph = helper.make_graph(b.nodes, "demo", inputs, [logits], b.weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
