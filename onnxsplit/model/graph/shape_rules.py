"""Our own rules for output shapes, where onnx knows less than is certain, or is wrong.

A com.microsoft operator goes in `_CONTRIB_RULES`.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from ..files.model import attribute, standard
from .arithmetic import Operation
from .inference import Types
from .operators import MICROSOFT, ML, head_size, is_standard
from .value_type import Dim, Dims, Shape, ValueType

UNKNOWN_SIZE = 64
"""The size that an estimate assumes when it cannot work one out."""

_ML_RANKS = {
    **dict.fromkeys(
        ["DictVectorizer", "FeatureVectorizer", "LinearRegressor", "SVMRegressor"], (2,)
    ),
    "TreeEnsembleRegressor": (2,),
    "TreeEnsembleClassifier": (1, 2),
    "SVMClassifier": (1, 2),
}


def by_our_rules(operation: Operation, inferred: Types) -> Types:
    """Return the types that were inferred of a node's outputs, completed or corrected."""
    node, found = operation.node, list(inferred)
    domain, op = standard(node.domain), node.op_type
    if domain == ML:
        return _by_ml_rules(operation, found)
    if (domain, op) == ("", "Attention"):
        return _attention(operation)
    if op in ("DFT", "MaxUnpool") and not domain and not (found[0] and found[0].ranked):
        first = operation.types.get(operation.operand(0))
        return [first and first.rank_only()]
    if op in ("MeanVarianceNormalization", "STFT") and not any(found):
        found = [operation.types.get(operation.operand(0))]
    if domain in ("", MICROSOFT) and op in _FIRST_OUTPUT_DIMS and found and found[0]:
        found[0] = found[0]._replace(dims=_FIRST_OUTPUT_DIMS[op](operation))
    if domain in ("", MICROSOFT) and not is_standard(domain, op):
        return _contrib_types(operation, found)
    return found


def _attention(operation: Operation) -> Types:
    """Return the types of an Attention's result, its two caches and its scores.

    onnx takes a size that it does not know for 0, and gives the caches no type without a past.
    """
    query, key, value = (operation.types.get(operation.operand(place)) for place in range(3))
    if not (query and key and value):
        return [None] * len(operation.node.output)

    def by_head(place: int, heads_attribute: str) -> tuple[Dim, ...]:
        """Return an operand's rows, heads, tokens and head size, though it may have three axes."""
        dims, heads = operation.dims(place) or (), attribute(operation.node, heads_attribute)
        if len(dims) != 3:
            return dims if len(dims) == 4 else (None,) * 4
        return (
            dims[0],
            heads,
            dims[1],
            dims[2] // heads if isinstance(dims[2], int) and heads else None,
        )

    rows, heads, queries, _ = by_head(0, "q_num_heads")
    _, kv_heads, keys, key_size = by_head(1, "kv_num_heads")
    value_size = by_head(2, "kv_num_heads")[3]
    if operation.operand(4):
        past = by_head(4, "kv_num_heads")[2]
        keys = past + keys if isinstance(past, int) and isinstance(keys, int) else None
    width = heads * value_size if isinstance(heads, int) and isinstance(value_size, int) else None
    results = {3: (rows, queries, width), 4: (rows, heads, queries, value_size)}
    return [
        query._replace(dims=results.get(len(query.dims or ()))),
        key._replace(dims=(rows, kv_heads, keys, key_size)),
        value._replace(dims=(rows, kv_heads, keys, value_size)),
        query._replace(dims=(rows, heads, queries, keys)),
    ][: len(operation.node.output)]


def _listed(operation: Operation, place: int) -> list[Dim] | None:
    """Return the sizes that an operand lists, with None for the unknown ones."""
    return operation.elements(place) if len(operation.dims(place) or ()) == 1 else None


def _constant_of_shape(operation: Operation) -> Dims:
    sizes = _listed(operation, 0)
    return None if sizes is None else tuple(sizes)


def _expand(operation: Operation) -> Dims:
    dims, sizes = operation.dims(0), _listed(operation, 1)
    if dims is None or sizes is None:
        return None
    pairs = zip_longest(reversed(dims), reversed(sizes), fillvalue=1)
    return tuple(itertools.starmap(_broadcast, pairs))[::-1]


def _broadcast(first: Dim, second: Dim) -> Dim:
    """Return the size that two sizes broadcast to, or None if that is not known."""
    if first == second or second == 1:
        return first
    if first == 1:
        return second
    return next((dim for dim in (first, second) if isinstance(dim, int)), None)


def _reshape(operation: Operation) -> Dims:
    dims, sizes = operation.dims(0), _listed(operation, 1)
    if sizes is None:
        return None
    for axis, size in enumerate(sizes):
        if size == 0 and not attribute(operation.node, "allowzero"):
            sizes[axis] = dims[axis] if dims and axis < len(dims) else None
    others = [size for size in sizes if size != -1]
    return tuple(_remainder(dims, others) if size == -1 else size for size in sizes)


def _remainder(dims: Dims, others: Sequence[Dim]) -> Dim:
    """Return the size that a Reshape's -1 stands for, or None if that is not known.

    It is the size that, times the `others`, makes as many elements as `dims` does.
    """
    if dims is None or None in (*dims, *others):
        return None
    names, other_names = (Counter(d for d in each if isinstance(d, str)) for each in (dims, others))
    count, other_count = (
        math.prod(d for d in each if isinstance(d, int)) for each in (dims, others)
    )
    left = list((names - other_names).elements())
    if other_names - names or other_count < 1 or count % other_count:
        return None
    if not left:
        return count // other_count
    return left[0] if len(left) == 1 and count == other_count else None


def _stft(operation: Operation) -> Dims:
    """Return the dims of an STFT's output.

    torch leaves out the signal's axis for real and imaginary parts. onnx's inference then fails,
    though onnxruntime runs the node.
    """
    signal, step, window = (
        operation.dims(0) or (None, None),
        operation.elements(1),
        operation.dims(2),
    )
    length = (window or operation.elements(3) or [None])[0]
    if not isinstance(length, int):
        return signal[0], None, None, 2
    bins = length // 2 + 1 if attribute(operation.node, "onesided", 1) else length
    samples, hop = signal[1 % len(signal)], (step or [None])[0]
    known = isinstance(samples, int) and isinstance(hop, int) and hop > 0 and samples >= length
    return signal[0], (samples - length) // hop + 1 if known else None, bins, 2  # type: ignore[operator]


_FIRST_OUTPUT_DIMS: Mapping[str, Callable[[Operation], Dims]] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "MeanVarianceNormalization": lambda operation: operation.dims(0),
    "Reshape": _reshape,
    "STFT": _stft,
}


def _by_ml_rules(operation: Operation, found: list[ValueType | None]) -> Types:
    """Complete the types of the scikit-learn operators for which onnx gives no or a wrong shape."""
    op, first = operation.node.op_type, operation.types.get(operation.operand(0))
    if first and op in ("Imputer", "Normalizer", "Scaler"):
        return [first if op == "Imputer" else first._replace(element=TensorProto.FLOAT)]
    if first and op == "ArrayFeatureExtractor":  # a vector gives one row
        picked = operation.types.get(operation.operand(1))
        count = math.prod(picked.sizes) if picked and picked.is_static else None
        return [first._replace(dims=(*(first.dims[:-1] or [1]), count) if first.dims else None)]
    for place, rank in enumerate(_ML_RANKS.get(op, ())[: len(found)]):
        typed = found[place]
        if typed and not typed.ranked:
            found[place] = typed._replace(dims=(None,) * rank)
        elif not typed and rank == 2:  # scores are floats; labels may be anything
            found[place] = ValueType(TensorProto.FLOAT, (None, None))
    return found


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


def _contrib_types(operation: Operation, inferred: Types) -> Types:
    """Complete the types that onnxruntime inferred for a contrib node's outputs, if any."""
    rule, types = _CONTRIB_RULES.get(operation.node.op_type, Rule()), list(inferred)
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
    rule = _CONTRIB_RULES.get(node.op_type, Rule()).likely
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
_CONTRIB_RULES = {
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
