"""The output shapes of onnxruntime's contrib operators, which onnx's inference does not know."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx import NodeProto

from ..model.walk import attribute
from .operation import Operation
from .operators import head_size
from .value_type import Dims, Shape

UNKNOWN_SIZE = 64
"""The size that an estimate assumes when it cannot work one out."""


class Rule(NamedTuple):
    """What is known of one operator's output shapes."""

    certain: Callable[[Operation], Sequence[Dims]] | None = None
    """The rule for the outputs' dims that hold for every feed, so that a part may declare them."""
    likely: Callable[[NodeProto, int, Sequence[Shape]], Shape | None] | None = None
    """The rule for one output's usual shape, given the operands' shapes. It is not certain."""


def certain_dims(operation: Operation) -> Sequence[Dims]:
    """Return the dims of a contrib node's first outputs, with None for those that are in doubt."""
    rule = _RULES.get(operation.node.op_type, Rule()).certain
    return rule(operation) if rule else ()


def likely_shape(node: NodeProto, output: int, operands: Sequence[Shape]) -> Shape | None:
    """Estimate the shape of one output of a node, if its operator has a rule for that."""
    rule = _RULES.get(node.op_type, Rule()).likely
    return rule(node, output, operands) if rule else None


def _first_two(operands: Sequence[Shape]) -> tuple[Shape, Shape]:
    first, second, *_ = (*operands, (), ())
    return first, second


def _like_the_input(operation: Operation) -> list[Dims]:
    return [operation.dims(0)]


def _skip_normalisation(operation: Operation) -> list[Dims]:
    """Give the input's dims to the result and to the residual sum, but not to the statistics."""
    return [operation.dims(0), None, None, operation.dims(0)]


def _packed_product(operation: Operation) -> list[Dims]:
    dims = operation.dims(0)
    return [(*dims[:-1], attribute(operation.node, "N")) if dims else None]


def _likely_packed_product(node: NodeProto, output: int, operands: Sequence[Shape]) -> Shape:
    return (*operands[0][:-1], attribute(node, "N", UNKNOWN_SIZE))


def _likely_product(node: NodeProto, output: int, operands: Sequence[Shape]) -> Shape:
    left, right = _first_two(operands)
    return (*left[:-1], *(right[-2:-1] if attribute(node, "transB") else right[-1:]))


def _likely_qgemm(node: NodeProto, output: int, operands: Sequence[Shape]) -> Shape | None:
    if len(operands) <= 3:
        return None
    left, right = operands[0], operands[3]
    return (*left[:-1], *(right[:1] if attribute(node, "transB") else right[1:]))


def _likely_gather(node: NodeProto, output: int, operands: Sequence[Shape]) -> Shape:
    table, indices = _first_two(operands)
    return (*indices, *table[1:])


def _likely_embedding(node: NodeProto, output: int, operands: Sequence[Shape]) -> Shape | None:
    if len(operands) <= 2:
        return None
    ids, table = operands[0], operands[2]
    return ids[:1] if output == 1 else (*ids, *table[-1:])


def _group_query_attention(operation: Operation) -> list[Dims]:
    """Return the dims of a GroupQueryAttention's result and of its two caches.

    The caches grow to the total length, unless their buffers are longer than that already.
    """
    node, query, total = operation.node, operation.dims(0), (operation.elements(6) or [None])[0]
    shapes: list[Dims] = [None, None, None]
    if query and len(query) == 3 and isinstance(query[2], int):
        shapes[0] = (*query[:2], _attention_width(node, query[2]))
    for place in (1, 2):
        past = operation.dims(2 + place)
        if past and len(past) == 4 and isinstance(past[2], int) and isinstance(total, int):
            shapes[place] = (*past[:2], max(past[2], total), past[3])
    return shapes


def _likely_attention(node: NodeProto, output: int, operands: Sequence[Shape]) -> Shape | None:
    if len(operands) <= 3 or len(query := operands[0]) != 3:
        return None
    if output and len(past := operands[3]) == 4:
        return (*past[:2], past[2] + query[1], past[3])
    return (*query[:2], _attention_width(node, query[2]))


def _attention_width(node: NodeProto, query_width: int) -> int:
    return int(attribute(node, "num_heads", 1)) * head_size(node, query_width)


def _likely_lstm(node: NodeProto, output: int, operands: Sequence[Shape]) -> Shape | None:
    sequence, weights = _first_two(operands)
    if len(sequence) != 3:
        return None
    state = (*weights[:1], sequence[1], attribute(node, "hidden_size", UNKNOWN_SIZE))
    return state if output else (sequence[0], *state)


_RULES = {
    "BiasGelu": Rule(certain=_like_the_input),
    "DequantizeLinear": Rule(certain=_like_the_input),
    "DynamicQuantizeLSTM": Rule(likely=_likely_lstm),
    "DynamicQuantizeMatMul": Rule(likely=_likely_product),
    "EmbedLayerNormalization": Rule(likely=_likely_embedding),
    "FastGelu": Rule(certain=_like_the_input),
    "FusedGemm": Rule(likely=_likely_product),
    "FusedMatMul": Rule(likely=_likely_product),
    "GatherBlockQuantized": Rule(likely=_likely_gather),
    "Gelu": Rule(certain=_like_the_input),
    "GroupQueryAttention": Rule(certain=_group_query_attention, likely=_likely_attention),
    "MatMulBnb4": Rule(likely=_likely_packed_product),
    "MatMulIntegerToFloat": Rule(likely=_likely_product),
    "MatMulNBits": Rule(certain=_packed_product, likely=_likely_packed_product),
    "QGemm": Rule(likely=_likely_qgemm),
    "QuantizeLinear": Rule(certain=_like_the_input),
    "QuickGelu": Rule(certain=_like_the_input),
    "RotaryEmbedding": Rule(certain=_like_the_input),
    "SimplifiedLayerNormalization": Rule(certain=_like_the_input),
    "SkipLayerNormalization": Rule(certain=_skip_normalisation),
    "SkipSimplifiedLayerNormalization": Rule(certain=_skip_normalisation),
}
