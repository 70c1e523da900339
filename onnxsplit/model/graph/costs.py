"""Estimating each task's cost without a run: floating-point operations, or else bytes moved."""

import math
from collections.abc import Mapping

from onnx import NodeProto

from ..files.model import all_nodes, attribute
from .attention import PAST_PLACES, key_count, score_count
from .flow import Flow
from .part_contents import TaskConstants
from .value_type import Shape

_FREE = {"Shape", "Size", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Dropout"}
_PICKERS = {"Gather", "GatherBlockQuantized", "GatherElements", "GatherND", "Slice"}
_MATMULS = {
    *("DynamicQuantizeMatMul", "FusedMatMul", "MatMul", "MatMulBnb4", "MatMulInteger"),
    *("MatMulIntegerToFloat", "MatMulNBits", "QLinearMatMul", "FusedGemm", "Gemm", "QGemm"),
}
_KERNEL_PLACES = {
    **dict.fromkeys(["Conv", "ConvInteger", "FusedConv", "NhwcConv", "NhwcFusedConv"], 1),
    "QLinearConv": 3,
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}
_COUNTED = {*_MATMULS, *_KERNEL_PLACES, *_GATES, *PAST_PLACES, "ConvTranspose", "Einsum"}
_SOFTMAX = 8
"""The cost of a score within fused attention: the bytes that a Softmax would read and write."""


def estimate_flops(
    flow: Flow, constants: TaskConstants, shapes: Mapping[str, Shape], sizes: Mapping[str, int]
) -> list[float]:
    """Return a cost for each node. Constants cost nothing, since onnxruntime folds them."""
    costs, calls = [0.0] * len(flow.nodes), bool(flow.functions.items)
    for task in flow.tasks:
        op, writes = flow.ops[task], flow.writes[task]
        if op in _FREE or not writes:
            continue
        if op in _COUNTED:
            node = flow.nodes[task]
            operands = [shapes.get(name, ()) for name in node.input[:]]
            costs[task] = 2.0 * _multiply_adds(node, operands, shapes.get(writes[0], ()))
            costs[task] += _SOFTMAX * score_count(node, shapes)
        elif task in flow.control_flow or (calls and flow.functions.called_by(flow.nodes[task])):
            # Assume that the body applies each of its weights once to each token or pixel.
            data = [n for n in (*flow.reads[task], *writes) if n not in flow.constants]
            convolves = any(
                node.op_type in _KERNEL_PLACES for node in all_nodes([flow.nodes[task]])
            )
            uses = _tokens_or_pixels([shapes.get(name, ()) for name in data], convolves)
            costs[task] = uses * constants.task_sizes[task] / 2
        if not costs[task]:
            for name in (*writes, *(writes if op in _PICKERS else flow.reads[task])):
                costs[task] += sizes.get(name, 0)
    return costs


def _tokens_or_pixels(shapes: list[Shape], channels_first: bool) -> int:
    """Estimate how many tokens, or else pixels or rows, a node works on, from its data's shapes."""
    tokens = [shape[0] * shape[2 if channels_first else 1] for shape in shapes if len(shape) == 3]
    pixels = [shape[0] * math.prod(shape[2:]) for shape in shapes if len(shape) > 3]
    return min(tokens or pixels or [shape[0] for shape in shapes if shape], default=1)


def _multiply_adds(node: NodeProto, operands: list[Shape], result: Shape) -> int:
    """Count the multiply-adds of a node whose operator is in `_COUNTED`."""
    op = node.op_type
    if op in _MATMULS:
        first = next(iter(operands), ())
        inner = first[-2:-1] if node.attribute and attribute(node, "transA") else first[-1:]
        return math.prod(result) * math.prod(inner)
    first, second, *_ = padded = [*operands, *[()] * 9]
    if op in _KERNEL_PLACES:
        return math.prod(result) * math.prod(padded[_KERNEL_PLACES[op]][1:])
    if op == "ConvTranspose":
        return math.prod(first) * math.prod(second[1:])
    if op in _GATES:
        hidden, directions = int(attribute(node, "hidden_size", 0)), math.prod(second[:1])
        width = math.prod(first[-1:]) + hidden
        return math.prod(first[:-1]) * directions * _GATES[op] * hidden * width
    if op == "Einsum":
        terms = attribute(node, "equation", b"").decode().replace(" ", "").split("->")[0]
        extents: dict[object, int] = {}
        for term, shape in zip(terms.split(","), operands, strict=False):
            before, _, after = term.partition("...")
            extents.update(
                zip(
                    [*before, *range(len(shape) - len(before + after)), *after], shape, strict=False
                )
            )
        return math.prod(extents.values())
    assert op in PAST_PLACES, f"{op} is counted, and has no formula"
    # Attention: any projections, and then the scores and their weighted sum.
    projections = math.prod(first[:-1]) * math.prod(second) if len(second) == 2 else 0
    return projections + 2 * math.prod(result) * key_count(node, operands)
