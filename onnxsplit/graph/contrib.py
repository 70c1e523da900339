"""The output shapes of onnxruntime's contrib operators, which onnx's inference does not know."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnx import NodeProto

from ..model.walk import attribute
from .inference import Types
from .operation import Operation
from .operators import head_size
from .value_type import Dim, Dims, Shape

UNKNOWN_SIZE = 64
"""The size that an estimate assumes when it cannot work one out."""


class Rule(NamedTuple):
    """What is known of one operator's output shapes."""

    certain: Callable[[Operation], Sequence[Dims]] | None = None
    """The rule for the outputs' dims that hold for every feed, so that a part may declare them."""
    likely: Callable[[NodeProto, int, Sequence[Shape]], Shape | None] | None = None
    """The rule for one output's usual shape, given the operands' shapes. It is not certain."""
    typed_like: Sequence[int] = ()
    """For each of the first outputs, the operand whose element type it has.

    onnxruntime tells us the types only of nodes that the CPU can run.
    """


def certain_types(operation: Operation, inferred: Types) -> Types:
    """Complete the types that onnxruntime inferred for a contrib node's outputs, if any."""
    rule, types = _RULES.get(operation.node.op_type, Rule()), list(inferred)
    for output, place in zip(range(len(types)), rule.typed_like, strict=False):
        operand = operation.types.get(operation.operand(place))
        types[output] = types[output] or (operand and operand.element_only())
    shapes = rule.certain(operation) if rule.certain else ()
    for output, (typed, dims) in enumerate(zip(types, shapes, strict=False)):
        if typed and dims is not None:
            types[output] = typed._replace(dims=dims)
    return types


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


def _like_the_input_twice(operation: Operation) -> list[Dims]:
    return [operation.dims(0)] * 2


def _halved(operation: Operation) -> list[Dims]:
    """Return the dims of a gated activation, which multiplies its input's two halves."""
    dims = operation.dims(0)
    return [(*dims[:-1], dims[-1] // 2 if isinstance(dims[-1], int) else None) if dims else None]


def _channels_last_conv(operation: Operation) -> list[Dims]:
    """Return the dims of a convolution whose image and kernels both have their channels last."""
    node, image, kernels = operation.node, operation.dims(0), operation.dims(1)
    if not image or not kernels or len(image) != len(kernels):
        return [None]
    rank, padding = len(image) - 2, attribute(node, "auto_pad", b"NOTSET")
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    if (len(strides), len(dilations), len(pads)) != (rank, rank, 2 * rank):
        return [None]

    def side(axis: int) -> Dim:
        size, taps, stride = image[1 + axis], kernels[1 + axis], strides[axis]
        if not isinstance(taps, int) or stride < 1:
            return None
        lost = (taps - 1) * dilations[axis] - pads[axis] - pads[rank + axis]
        lost = 0 if padding.startswith(b"SAME") else lost
        if isinstance(size, int):
            return int((size - lost - 1) // stride + 1)
        return size if (lost, stride) == (0, 1) else None

    return [(image[0], *map(side, range(rank)), kernels[0])]


def _multi_head_attention(operation: Operation) -> list[Dims]:
    """Return the dims of a MultiHeadAttention's result, which is as wide as its values.

    Keys and values may be packed with the query, or with each other, in a tensor of five axes.
    """
    query = operation.dims(0)
    if not query or len(query) < 3:
        return [None]
    values = operation.dims(max(place for place in range(3) if operation.operand(place))) or ()
    if len(values) == 3:
        return [(*query[:2], values[2])]
    heads, size = attribute(operation.node, "num_heads"), values[-1] if values else None
    return [(*query[:2], heads * size if heads and isinstance(size, int) else None)]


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


_ELEMENTWISE = Rule(certain=_like_the_input, typed_like=[0])
_SKIP_NORMALISATION = Rule(certain=_skip_normalisation, typed_like=[0])
_RULES = {
    "BiasAdd": _ELEMENTWISE,
    "BiasGelu": _ELEMENTWISE,
    "BiasSplitGelu": Rule(certain=_halved, typed_like=[0]),
    "DequantizeLinear": Rule(certain=_like_the_input),
    "DynamicQuantizeLSTM": Rule(likely=_likely_lstm),
    "DynamicQuantizeMatMul": Rule(likely=_likely_product),
    "EmbedLayerNormalization": Rule(likely=_likely_embedding),
    "FastGelu": _ELEMENTWISE,
    "FusedGemm": Rule(likely=_likely_product),
    "FusedMatMul": Rule(likely=_likely_product),
    "GatherBlockQuantized": Rule(likely=_likely_gather),
    "Gelu": _ELEMENTWISE,
    "GroupNorm": _ELEMENTWISE,
    "GroupQueryAttention": Rule(_group_query_attention, _likely_attention, typed_like=[0, 3, 4]),
    "Inverse": _ELEMENTWISE,
    "MatMulBnb4": Rule(likely=_likely_packed_product),
    "MatMulIntegerToFloat": Rule(likely=_likely_product),
    "MatMulNBits": Rule(_packed_product, _likely_packed_product, typed_like=[0]),
    "MoE": _ELEMENTWISE,
    "MultiHeadAttention": Rule(certain=_multi_head_attention, typed_like=[0, 0, 0]),
    "NhwcConv": Rule(certain=_channels_last_conv, typed_like=[0]),
    "QGemm": Rule(likely=_likely_qgemm),
    "QMoE": _ELEMENTWISE,
    "QuantizeLinear": Rule(certain=_like_the_input),
    "QuickGelu": _ELEMENTWISE,
    "RotaryEmbedding": _ELEMENTWISE,
    "SimplifiedLayerNormalization": Rule(certain=_like_the_input),
    "SkipGroupNorm": Rule(certain=_like_the_input_twice, typed_like=[0, 0]),
    "SkipLayerNormalization": _SKIP_NORMALISATION,
    "SkipSimplifiedLayerNormalization": _SKIP_NORMALISATION,
}
