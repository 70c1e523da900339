"""The rules for operators that work along some axes: reductions, products and other layers."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...inputs.proofs import CHUNKS, DECODE_BATCHES
from .pieces import (
    EITHER,
    FINITE,
    UNBOUNDED,
    ZERO,
    Axis,
    Interval,
    Size,
    Slots,
    formula,
    substituted,
    terms_of,
    variables_in,
)
from .symbolic import (
    Array,
    Node,
    NotShown,
    Rule,
    Shape,
    Tensor,
    are_alike,
    each,
    free_factors,
    is_followed,
)

SCORES = Interval(-1e3, 1e3)
"""What attention's scores are taken to lie within, as every additive mask takes for granted."""
_GAP = 1e3
"""How far a score must lie below another for Softmax to make it 0."""
_MS, _ML = "com.microsoft.", "ai.onnx.ml."


def is_slots(node: Node, axis: Axis) -> bool:
    """Tell whether an axis has the slots, of which the whole has more than a piece."""
    return axis == (node.pieces.total,) and node.pieces.hidden in node.pieces.regions


def hides(node: Node, scores: Tensor) -> bool:
    """Tell whether a Softmax gives no weight to the slots that only the whole has.

    A token's own slot must be open, since a row in which all are hidden weighs all alike.
    """
    own = scores.bounds(Slots.FROM_THE_PART).low
    return math.isfinite(own) and scores.bounds(node.pieces.hidden).high <= own - _GAP


def _softmax_axes(node: Node) -> Shape:
    """Return the axes that Softmax or its like works over. Before opset 13, all from `axis`."""
    axes, is_flattened = node.data(0).axes, node.attribute("opset", node.opset) < 13
    first = node.attribute("axis", 1 if is_flattened else -1) % len(axes)
    return axes[first : None if is_flattened else first + 1]


def _like_softmax(node: Node) -> Tensor:
    node.mixes(_softmax_axes(node))
    return Tensor(node.operand(0).shape)


def _softmax(node: Node) -> Tensor:
    x, hidden = node.data(0), node.pieces.hidden
    over = _softmax_axes(node)
    if len(over) > 1 or not is_slots(node, over[0]):
        node.mixes(over)
    elif x.fault or hides(node, x):
        return Tensor(
            x.shape, bounds=lambda slots: ZERO if slots == hidden and not x.fault else EITHER
        )
    else:
        node.spoil(
            f"is not shown to hide {'later tokens' if hidden == Slots.FUTURE else 'padding'}"
        )
    return Tensor(x.shape, bounds=lambda _: EITHER)


def _cumulative_sum(node: Node) -> Tensor:
    x, (along,), pieces = node.data(0), node.numbers(1) or [0], node.pieces
    is_forwards = x.axes[along] == (pieces.total,) and not node.attribute("reverse")
    if not is_forwards or (pieces.is_left_padded and x.bounds(Slots.PADDING) != ZERO):
        node.mixes([x.axes[along]], "counts along")

    def bounds(slots: Slots) -> Interval:
        low, high = node.anywhere(x)(slots)
        count = pieces.bounds(x.sizes[along]).high
        return Interval(min(low, 0) * count, max(high, 0) * count)

    return Tensor(x.shape, bounds=bounds)


def _reduce(node: Node) -> Tensor:
    x, pieces = node.data(0), node.pieces
    listed = [node.attribute("axis", 0)] if node.op.startswith("Arg") else node.numbers(1, "axes")
    if not listed and not node.attribute("noop_with_empty_axes"):
        listed = list(range(len(x.axes)))
    over, keeps = {k % len(x.axes) for k in listed or ()}, node.attribute("keepdims", 1)
    shape = tuple(
        () if k in over else axis for k, axis in enumerate(x.axes) if keeps or k not in over
    )
    result = Tensor(shape)
    is_empty_at_times = any(pieces.bounds(x.sizes[k]).low < 1 for k in over)
    if node.op in ("ReduceMax", "ReduceMean", "ReduceMin") and not is_empty_at_times:
        result.bounds = node.anywhere(x)
    if x.formulas is not None and (reduced := _reduced(node, x, sorted(over))) is not None:
        result.formulas = reduced if keeps else reduced.squeeze(tuple(over))
    for k in over:
        if x.fault or not is_slots(node, x.axes[k]):
            node.mixes([x.axes[k]], "reduces over")
        elif node.op == "ReduceMax" and len(over) == 1 and hides(node, x):
            result.bounds = partial(_of_the_largest, node, x)
        elif node.op != "ReduceSum" or x.bounds(pieces.hidden) != ZERO:
            node.mixes([x.axes[k]], "reduces over")
    return result


def _of_the_largest(node: Node, scores: Tensor, slots: Slots) -> Interval:
    return Interval(scores.bounds(Slots.FROM_THE_PART).low, node.anywhere(scores)(slots).high)


def _reduced(node: Node, x: Tensor, over: Sequence[int]) -> Array | None:
    """Return the formulas of a reduction, such as a mask's sum or the last position, or None."""
    formulas = x.formulas
    assert formulas is not None
    for k in over:
        if len(x.axes[k]) > 1 or node.op not in ("ReduceMax", "ReduceProd", "ReduceSum"):
            return None
        if free_factors(x.axes[k : k + 1]):
            formulas = each(partial(_along_a_free_axis, node, x.sizes[k]), formulas)
            if any(size is None for size in formulas.flat):
                return None
        elif node.op != "ReduceMax":
            formulas = (np.sum if node.op == "ReduceSum" else np.prod)(formulas, k, keepdims=True)
        elif all((formulas == formulas.take([0], k)).flat):
            formulas = formulas.take([0], k)
        else:
            return None
    return formulas


def _along_a_free_axis(node: Node, size: Size, element: Size) -> Size | None:
    pieces, index = node.pieces, node.pieces.index(size)
    data = {variable for variable in variables_in(element) if variable.is_data}
    if node.op == "ReduceSum":
        is_the_mask = any(pieces.is_a_mask(v) and element == formula(v) for v in data)
        return pieces.length if is_the_mask and size != pieces.rows and size != pieces.new else None
    if node.op != "ReduceMax" or pieces.bounds(size).low < 1 or data - {pieces.own_length}:
        return None
    greatest = {index: size - 1}
    if size == pieces.rows and pieces.way == DECODE_BATCHES:
        greatest[pieces.own_length] = pieces.total
    terms = terms_of(element).items()
    grows = all(
        len(term) == 1 and n > 0 for term, n in terms if not greatest.keys().isdisjoint(term)
    )
    return substituted(element, greatest) if grows else None


def contract(node: Node, first: Tensor, second: Tensor, axes: Sequence[Axis]) -> None:
    """Check a sum of products along some axes, to which hidden slots must add nothing."""
    if not all(is_slots(node, axis) for axis in axes):
        node.mixes(axes, "sums over")
    elif not (first.fault or second.fault):
        hidden = first.bounds(node.pieces.hidden), second.bounds(node.pieces.hidden)
        if ZERO not in hidden:
            node.spoil("sums over slots that are not hidden")


def _product(node: Node, shape: Shape, *operands: Tensor) -> Tensor:
    """Return a product of some operands, in which padding must not have become NaN."""
    for operand in operands if node.pieces.is_left_padded else ():
        has_slots = node.pieces.total in free_factors(operand.axes)
        if has_slots and not operand.fault and not operand.bounds(Slots.PADDING).is_finite:
            node.spoil("may be given NaN in the padding")
    has_slots = node.pieces.total in free_factors(shape)
    return Tensor(shape, bounds=lambda _: SCORES if has_slots else FINITE)


def _matmul(node: Node) -> Tensor:
    a, b = node.data(0), node.data(3 if node.op in ("QGemm", "QLinearMatMul") else 1)
    if node.attribute("transBatchA") or node.attribute("transBatchB"):
        raise NotShown("has no rule for these attributes")
    left, right = a.axes, b.axes
    if node.attribute("transA"):
        left = (*left[:-2], left[-1], left[-2])
    if node.attribute("transB"):
        right = (*right[:-2], right[-1], right[-2])
    contract(node, a, b, [left[-1], right[-2:][0]])
    shape = node.broadcast(left[:-2], right[:-2]) + left[-2:-1] + right[1:][-1:]
    if node.op in ("Gemm", "FusedGemm") and node.has(2):
        shape = node.broadcast(shape, node.data(2).axes)
    if node.op.startswith("Dynamic"):
        node.mixes(left, "measures one scale over")
    return _product(node, shape, a, b)


def _einsum(node: Node) -> Tensor:
    operands = [node.data(place) for place in node.places]
    terms, arrow, kept = node.attribute("equation").decode().replace(" ", "").partition("->")
    axes: dict[str, list[Shape]] = {}
    for term, operand in zip(terms.split(","), operands, strict=True):
        before, dots, after = term.partition("...")
        stop = len(operand.axes) - len(after)
        named = [
            *zip(before + after, operand.axes[: len(before)] + operand.axes[stop:], strict=True)
        ]
        if not arrow or len({letter for letter, _ in named}) < len(named):
            raise NotShown("has no rule for this equation")
        for letter, axis in named:
            axes.setdefault(letter, []).append((axis,))
        if dots:
            axes.setdefault(".", []).append(operand.axes[len(before) : stop])
    kept = kept.replace("...", ".")
    for letter in axes.keys() - set(kept):
        summed = [axis for shape in axes[letter] for axis in shape]
        if len(summed) == len(operands) == 2:
            contract(node, *operands, summed)  # type: ignore[call-arg, arg-type]
        else:
            node.mixes(summed, "sums over")
    shape = tuple(axis for letter in kept for axis in node.broadcast(*axes[letter]))
    return _product(node, shape, *operands)


def _convolution(node: Node) -> Tensor:
    """Along the tokens, a window that is never padded gives each of them the same in a chunk."""
    x, weight = node.data(0), node.operand(3 if node.op == "QLinearConv" else 1)
    rank = len(x.axes) - 2
    is_sliding = not any(node.attribute("pads", ())) and max(node.attribute("strides", [1])) == 1
    is_sliding &= node.attribute("auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
    spans = zip(weight.sizes[2:], node.attribute("dilations", [1] * rank), strict=True)
    node.mixes(x.axes[1:2])
    axes = [x.axes[0], weight.axes[0]]
    for k, (axis, (width, dilation)) in enumerate(zip(x.axes[2:], spans, strict=True)):
        size = math.prod(axis) - (width - 1) * dilation
        is_tokens = node.pieces.way == CHUNKS and isinstance(size - node.pieces.new, int)
        if not (is_sliding and (width == 1 or is_tokens)):
            node.mixes([axis], "convolves along")
        shrunk = axis if width == 1 else node.pieces.axis_of(size)
        axes.append(shrunk if is_sliding else node.unknown_axis(k, size))
    node.needs_inference = not is_sliding
    return Tensor(tuple(axes))


def _each_row(node: Node, kept: int, ranks: Sequence[int] = ()) -> list[Tensor]:
    """Follow a layer that keeps its first axes, and gives the others new sizes.

    `ranks` are those of its outputs, if they differ from the input's.
    """
    x = node.data(0)
    if len(x.axes) < 2 or node.attribute("channels_last"):
        raise NotShown("has no rule for this layout")
    node.mixes(x.axes[kept:])
    if "Global" in node.op:
        return [Tensor(x.axes[:kept] + ((),) * len(x.axes[kept:]))]
    node.needs_inference = not ranks
    return [
        Tensor(
            (
                *x.axes[:kept],
                *(node.unknown_axis((n, k), *x.sizes[kept:]) for k in range(kept, rank)),
            )
        )
        for n, rank in enumerate(ranks or [len(x.axes)])
    ]


def _along(node: Node, default: int, onwards: bool = False, places: Sequence[int] = (0,)) -> Tensor:
    """Follow a layer that keeps its shape, and works along one axis or from there `onwards`."""
    x, *others = (node.data(place) for place in places if node.has(place))
    if node.op == "BatchNormalization" and (
        node.attribute("training_mode") or any(node.proto.output[1:])
    ):
        raise NotShown("is set to train")
    first = node.attribute("axis", default) % len(x.axes)
    node.mixes(x.axes[first : None if onwards else first + 1])
    return Tensor(node.broadcast(x.axes, *(other.axes for other in others)))


def _normalise(node: Node, places: Sequence[int] = (0,)) -> list[Tensor]:
    """Of the further outputs, only the last is the sum, and the others are statistics."""
    result = _along(node, -1, True, places)
    statistics = Tensor(None, f"{node.label} gives statistics that have no rule")
    return [result, statistics, statistics, Tensor(result.shape)]


def _last_axis(node: Node, places: Sequence[int] = (0,)) -> list[Tensor]:
    """Follow a layer that gives each vector along the last axis a new size."""
    leading = node.broadcast(*(node.data(place).axes[:-1] for place in places))
    node.mixes(node.operand(place).axes[-1] for place in places)
    width = node.attribute("N")
    return [
        Tensor((*leading, node.pieces.axis_of(width) if width else node.unknown_axis(n)))
        for n in range(len(node.proto.output))
    ]


def _top(node: Node) -> Tensor:
    x, (count,) = node.data(0), node.sizes(1, "k") or [0]
    along = node.attribute("axis", -1) % len(x.axes)
    node.mixes([x.axes[along], (count,)], "sorts")
    return Tensor((*x.axes[:along], node.pieces.axis_of(count), *x.axes[along + 1 :]))


def _quantise(node: Node) -> list[Tensor]:
    x = node.data(0)
    if node.op == "DynamicQuantizeLinear":
        node.mixes(x.axes, "measures one scale over")
        return [Tensor(x.shape), Tensor(()), Tensor(())]
    if any(node.operand(1).axes):
        node.mixes(x.axes if node.attribute("block_size") else [x.axes[node.attribute("axis", 1)]])
    return [Tensor(x.shape, bounds=lambda _: FINITE if x.constant else UNBOUNDED)]


def _experts(node: Node) -> Tensor:
    x, router = node.data(0), node.data(1)
    node.mixes([x.axes[-1], router.axes[-1]])
    tokens = sum(x.axes[:-1], ()), sum(router.axes[:-1], ())
    if any(map(is_followed, tokens)) and not are_alike(*tokens):
        raise NotShown("lines up rows or tokens with another axis")
    return Tensor(x.shape)


def _grid_sample(node: Node) -> Tensor:
    x, grid = node.data(0), node.data(1)
    node.mixes([*x.axes[1:], *grid.axes[1:]])
    return Tensor((*node.broadcast(x.axes[:1], grid.axes[:1]), x.axes[1], *grid.axes[1:-1]))


def _feature_extractor(node: Node) -> Tensor:
    x, index = node.data(0), node.data(1)
    node.mixes(x.axes[-1:], "picks among")
    return Tensor((*(x.axes[:-1] or ((),)), sum(index.axes, ())))


_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
_POOLS = ["AveragePool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "LpPool", "MaxPool"]
_NEW_CHANNELS = ["ConvTranspose", "DepthToSpace", "SpaceToDepth", _MS + "NhwcConv"]
_NORMS = ["LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"]
_OVER_CHANNELS = ["GroupNormalization", "InstanceNormalization", "LRN", _MS + "GroupNorm"]
_SKIP_NORMS = [_MS + "SkipLayerNormalization", _MS + "SkipSimplifiedLayerNormalization"]
_PRODUCTS = [_MS + op for op in ("DynamicQuantizeMatMul", "FusedGemm", "FusedMatMul", "QGemm")]
_QUANTISERS = ["DequantizeLinear", "QuantizeLinear"]
_CLASSIFIERS = [_ML + kind + "Classifier" for kind in ("Linear", "SVM", "TreeEnsemble")]
_REGRESSORS = [_ML + kind + "Regressor" for kind in ("Linear", "SVM", "TreeEnsemble")]

RULES: dict[str, Rule] = {
    **dict.fromkeys(["ArgMax", "ArgMin", *("Reduce" + how for how in _REDUCTIONS)], _reduce),
    **dict.fromkeys(["Gemm", "MatMul", "MatMulInteger", "QLinearMatMul", *_PRODUCTS], _matmul),
    **dict.fromkeys(["Conv", "ConvInteger", "QLinearConv", _MS + "FusedConv"], _convolution),
    **dict.fromkeys(_POOLS, partial(_each_row, kept=2)),
    **dict.fromkeys(_NEW_CHANNELS, partial(_each_row, kept=1)),
    **dict.fromkeys(_CLASSIFIERS, partial(_each_row, kept=1, ranks=(1, 2))),
    **dict.fromkeys([*_REGRESSORS, _ML + "TreeEnsemble"], partial(_each_row, kept=1, ranks=[2])),
    **dict.fromkeys(_NORMS, _normalise),
    **dict.fromkeys(_SKIP_NORMS, partial(_normalise, places=(0, 1))),
    **dict.fromkeys(_OVER_CHANNELS, partial(_along, default=1, onwards=True)),
    **dict.fromkeys(["Hardmax", "LogSoftmax", _MS + "QLinearSoftmax"], _like_softmax),
    **dict.fromkeys(
        [_MS + "QLinearAveragePool", _MS + "QLinearGlobalAveragePool"], partial(_each_row, kept=2)
    ),
    **dict.fromkeys(
        [_ML + "Imputer", _ML + "Normalizer", _ML + "Scaler"], partial(_along, default=-1)
    ),
    **dict.fromkeys([*_QUANTISERS, *(_MS + op for op in _QUANTISERS)], _quantise),
    **dict.fromkeys([_MS + "BiasSplitGelu", _MS + "MatMulBnb4", _MS + "MatMulNBits"], _last_axis),
    **dict.fromkeys([_MS + "MoE", _MS + "QMoE"], _experts),
    "BatchNormalization": partial(_along, default=1),
    "CumSum": _cumulative_sum,
    "DynamicQuantizeLinear": _quantise,
    "Einsum": _einsum,
    "GridSample": _grid_sample,
    "LpNormalization": partial(_along, default=-1),
    "Softmax": _softmax,
    "TopK": _top,
    _ML + "ArrayFeatureExtractor": _feature_extractor,
    _ML + "ZipMap": partial(_each_row, kept=1, ranks=[1]),
    _MS + "GatedRMSNorm": partial(_along, default=-1, places=(0, 2)),
    _MS + "LinearAttentionGate": partial(_last_axis, places=(0, 3)),
    _MS + "MatMulIntegerToFloat": _matmul,
    _MS + "SkipGroupNorm": partial(_along, default=1, onwards=True, places=(0, 3)),
}
