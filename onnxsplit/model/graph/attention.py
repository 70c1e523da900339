"""What fused attention needs as it runs: memory for its scores, and certain CUDA kernels."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx import NodeProto, TensorProto

from ...ort.sessions import EFFICIENT_ATTENTION, ONE_GPU_KERNELS, PREPACKED_MATMUL, XQA
from ..files.model import Model, all_nodes, attribute, every_node
from .flow import Flow
from .value_type import Shape, ValueType

PAST_PLACES = {"Attention": 4, "GroupQueryAttention": 3, "MultiHeadAttention": 6, "QAttention": 8}
"""The operators of fused attention, and the operand in which each takes earlier keys."""
_TAKE_XQA = ("GroupQueryAttention", "PagedAttention")
_WIDEST_HEADS: Mapping[int, int] = {
    TensorProto.FLOAT: 64,
    TensorProto.FLOAT16: 128,
    TensorProto.BFLOAT16: 128,
}
"""The widest heads for which memory-efficient attention keeps within 48 KiB of shared memory."""


def key_count(node: NodeProto, operands: Sequence[Shape]) -> int:
    """Return the number of keys, past and new, that each query of a fused attention meets."""
    padded = [*operands, *[()] * 9]
    query, key, past = padded[0], padded[1], padded[PAST_PLACES[node.op_type]]
    keys = query if len(key) < 3 else key  # packed with the query, or projected from it
    new = keys[1] if len(keys) == 5 else math.prod(keys[-2:-1])
    return new + (past[-2] if len(past) > 1 else 0)


def score_count(node: NodeProto, shapes: Mapping[str, Shape]) -> int:
    """Return the number of scores that a node holds if it is fused attention, and otherwise 0."""
    if node.op_type not in PAST_PLACES or not node.output:
        return 0
    result = shapes.get(node.output[0], ())
    queries = math.prod(result) // max(_head_size(node, result), 1)
    return queries * key_count(node, [shapes.get(name, ()) for name in node.input])


def cuda_kernels(
    flow: Flow, tasks: Iterable[int], types: Mapping[str, ValueType], shapes: Mapping[str, Shape]
) -> set[str]:
    """Return the kernels that work on one GPU only, and that some of the `tasks` may use."""
    return {kernel for task in tasks for kernel in _kernels_of(flow, task, types, shapes)}


def prepacked_kernels(model: Model) -> set[str]:
    """Return the kernel for weights in CUDA's own layout, if the model has any."""
    products = (node for node in every_node(model) if node.op_type == "MatMulNBits")
    is_prepacked = any(attribute(node, "weight_prepacked") for node in products)
    return {PREPACKED_MATMUL} if is_prepacked else set()


def _kernels_of(
    flow: Flow, task: int, types: Mapping[str, ValueType], shapes: Mapping[str, Shape]
) -> Iterator[str]:
    node, op = flow.nodes[task], flow.ops[task]
    if task in flow.control_flow or (flow.functions.items and flow.functions.called_by(node)):
        bodies = [inner for item in flow.model.functions for inner in item.proto.node]
        if any(inner.op_type.endswith("Attention") for inner in all_nodes([node, *bodies])):
            yield from ONE_GPU_KERNELS  # the sizes in a body are not at hand
    elif op.endswith("Attention") or _weighs_values(flow, task, shapes):
        if op in _TAKE_XQA:
            yield XQA
        result = next(iter(node.output), "")
        widest = _WIDEST_HEADS.get(types[result].element, 0) if result in types else 0
        if _head_size(node, shapes.get(result, ())) > widest:
            yield EFFICIENT_ATTENTION


def _weighs_values(flow: Flow, task: int, shapes: Mapping[str, Shape]) -> bool:
    """Tell whether a node is the last product of an attention, which a session may fuse."""
    weights = flow.reads[task][0] if flow.ops[task] == "MatMul" and flow.reads[task] else ""
    is_by_head = len(shapes.get(weights, ())) == 4
    return is_by_head and weights in flow.producer and flow.ops[flow.producer[weights]] == "Softmax"


def _head_size(node: NodeProto, result: Shape) -> int:
    """Return the size of the heads in an attention's result, which may hold them side by side."""
    heads = attribute(node, "num_heads") or attribute(node, "q_num_heads")
    return math.prod(result[-1:]) // (int(heads) if heads and len(result) < 4 else 1)
