"""The rules for operators that work on each element by itself."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import product
from typing import Any

import numpy as np
from onnx import TensorProto

from .pieces import (
    EITHER,
    ONE,
    UNBOUNDED,
    ZERO,
    Interval,
    Size,
    Slots,
    formula,
    hull,
    quotient,
    substituted,
    varies,
)
from .symbolic import Array, Node, Rule, Shape, Tensor, each, free_factors

_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_MONOTONIC: dict[str, Callable[..., Any]] = {
    **_ORDERS,
    **dict.fromkeys(["Add", "Sum"], lambda *addends: sum(addends)),
    **dict.fromkeys(["And", "Min"], min),
    **dict.fromkeys(["Or", "Max"], max),
    "Ceil": np.ceil,
    "Div": np.divide,
    "Exp": np.exp,
    "Floor": np.floor,
    "Log": np.log,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": lambda x: 1 - x,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: max(x, 0),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Tanh": np.tanh,
}
"""Functions whose extremes lie at those of their operands."""
_WITHIN_ONE = {"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sign", "Sin", "Softsign"}
_TESTS = {"IsInf", "IsNaN", "Xor"}
_OTHERS = {
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitShift", "BitwiseAnd"),
    *("BitwiseNot", "BitwiseOr", "BitwiseXor", "Celu", "Clip", "Cosh", "Elu", "Equal", "Gelu"),
    *("HardSwish", "LeakyRelu", "Mean", "Mish", "Mod", "PRelu", "Round", "Selu", "Shrink", "Sinh"),
    *("Expm1", "Log1p", "Softplus", "Swish", "Tan", "ThresholdedRelu", "Where"),
    *("com.microsoft." + op for op in ("BiasAdd", "BiasGelu", "FastGelu", "Gelu", "QuickGelu")),
    *("com.microsoft.QLinear" + op for op in ("Add", "LeakyRelu", "Mul", "Sigmoid")),
    *("ai.onnx.ml." + op for op in ("Binarizer", "CategoryMapper", "LabelEncoder")),
}
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "Neg": operator.neg, "Sub": operator.sub}
_HOLD_LENGTHS = {TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.DOUBLE}
_FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}


def _elementwise(node: Node) -> Tensor:
    operands = [node.data(place) for place in node.places]
    shape = node.broadcast(*(operand.axes for operand in operands))
    result = Tensor(shape, bounds=cache(lambda slots: _bounds(node, operands, slots)))
    if any(operand.formulas is not None for operand in operands):
        _compute(node, operands, result)
    if node.op in (*_ORDERS, "Clip", "Div", "Max", "Min", "Mod") and any(x.fault for x in operands):
        limits = (x.bounds(Slots.ALL) for x in operands if x.constant and not any(x.axes))
        node.pieces.thresholds += [int(each.low) - 1 for each in limits if each.is_finite]
    return result


def _compute(node: Node, operands: Sequence[Tensor], result: Tensor) -> None:
    """Give a result its formulas, or the bounds that follow from those of its operands."""
    if (known := _formulas(node, operands, result.axes)) is None:
        return
    op, pieces, free = node.op, node.pieces, free_factors(result.axes)
    if op in _ORDERS or op == "Equal":
        gaps = each(operator.sub, *known)

        def outcomes(slots: Slots) -> list[Interval]:
            return [_compared(op, pieces.bounds(gap, slots)) for gap in gaps.flat]

        result.bounds = cache(lambda slots: hull(outcomes(slots) or [EITHER]))
        if all(map(pieces.is_steady, gaps.flat)):  # as a distance is, though no position is
            node.as_shape.update(node.places)
        if not free and (decided := outcomes(Slots.ALL)) and all(x.is_point for x in decided):
            result.formulas = np.array([int(x.low) for x in decided], object).reshape(gaps.shape)
    elif len(set(free)) == len(free):
        computed = each(lambda *sizes: _arithmetic(node, sizes), *known)
        result.formulas = None if any(size is None for size in computed.flat) else computed


def _compared(op: str, gap: Interval) -> Interval:
    """Return the bounds of a comparison, given those of the difference between its operands."""
    return _equality(gap, ZERO) if op == "Equal" else _at_corners(op, [gap, ZERO])


def _formulas(node: Node, operands: Sequence[Tensor], shape: Shape) -> list[Array] | None:
    """Return each operand's formulas, if all have some and their indices can be told apart.

    Of two axes for the new tokens, the later one is taken for the slots of those tokens.
    """
    pieces, known = node.pieces, []
    own = [k - len(shape) for k, axis in enumerate(shape) if axis == (pieces.new,)]
    free = [factor for factor in free_factors(shape) if len(own) != 2 or factor != pieces.new]
    if len(set(free)) < len(free):
        return None
    for operand in operands:
        is_a_size = not any(operand.axes) and not operand.constant and node.op in _ARITHMETIC
        elements = node.formulas_of(operand) if is_a_size else operand.elements()
        if elements is None or not set(free_factors(operand.axes)) <= set(free_factors(shape)):
            return None
        if len(own) == 2 and len(operand.axes) >= -own[1] and operand.axes[own[1]]:
            as_slot = {pieces.token: formula(pieces.slot) - pieces.past}
            elements = each(lambda size, values=as_slot: substituted(size, values), elements)
        known.append(elements)
    return known


def _arithmetic(node: Node, sizes: Sequence[Size]) -> Size | None:
    """Return an operator's result as a formula, if it is one."""
    op, pieces = node.op, node.pieces
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](*sizes)  # type: ignore[operator, no-any-return]
    if op == "Div":
        return quotient(*sizes)
    if op == "Where" and isinstance(sizes[0], int):
        return sizes[1] if sizes[0] else sizes[2]
    if op in ("Max", "Min") and len(sizes) == 2:
        rises = pieces.is_at_most(*sizes)
        return None if rises is None else sizes[rises == (op == "Max")]
    is_idle = op in ("Abs", "Ceil", "Floor") or (
        op == "Mod" and not varies(sizes[1]) and pieces.bounds(sizes[1] - sizes[0]).low > 0
    )
    return sizes[0] if is_idle and pieces.bounds(sizes[0]).low >= 0 else None


def _bounds(node: Node, operands: Sequence[Tensor], slots: Slots) -> Interval:
    op = node.op
    if op in _TESTS:
        return EITHER
    if op == "Where":
        condition = operands[0].bounds(slots)
        return hull(operands[2 - int(end)].bounds(slots) for end in _as_bool(condition))
    given = [operand.bounds(slots) for operand in operands]
    if op == "Equal":
        return _equality(*given)
    if op in _WITHIN_ONE and given[0].is_finite:
        return Interval(-1, 1)
    if op == "Abs":
        return Interval(max(0, given[0].low, -given[0].high), max(map(abs, given[0])))
    if op == "Clip" and node.opset > 10:
        limits = ({1: "Max", 2: "Min"}[place] for place in node.places[1:])
        steps = zip(limits, given[1:], strict=True)
        return reduce(lambda x, step: _at_corners(step[0], [x, step[1]]), steps, given[0])
    has_a_pole = op in ("Div", "Reciprocal") and given[-1].low <= 0 <= given[-1].high
    if op not in _MONOTONIC or has_a_pole or (op == "Pow" and given[0].low <= 0):
        return UNBOUNDED
    result = _at_corners(op, given)
    if op in ("Div", "Pow") and not any(map(_is_float, operands)):
        return hull([result, _truncated(result)])
    return result


def _at_corners(op: str, given: Sequence[Interval]) -> Interval:
    if len(given) > 2:
        return reduce(lambda first, second: _at_corners(op, [first, second]), given)
    with np.errstate(all="ignore"):
        ends = [float(_MONOTONIC[op](*map(np.float64, corner))) for corner in product(*given)]
    if op == "Mul" and any(x.low <= 0 <= x.high for x in given):
        ends += [0.0 if all(x.is_finite for x in given) else math.nan]
    return UNBOUNDED if any(map(math.isnan, ends)) else Interval(min(ends), max(ends))


def _equality(first: Interval, second: Interval) -> Interval:
    if first.high < second.low or second.high < first.low:
        return ZERO
    return ONE if first.is_point and first == second else EITHER


def _as_bool(interval: Interval) -> Interval:
    return ZERO if interval == ZERO else EITHER if interval.low <= 0 <= interval.high else ONE


def _truncated(interval: Interval) -> Interval:
    return Interval(*map(float, np.trunc(interval)))


def _is_float(tensor: Tensor) -> bool:
    array = tensor.constant() if tensor.constant and not any(tensor.axes) else None
    return array is not None and array.dtype.kind == "f"


def _identity(node: Node) -> list[Tensor]:
    """Also the rule of a Dropout that does not train, whose second output is its mask."""
    x = node.data(0)
    same = Tensor(x.shape, "", x.bounds, x.formulas, x.constant, x.table, x.carried)
    return [same, Tensor(x.shape)]


def _cast(node: Node) -> Tensor:
    x, element = node.data(0), node.attribute("to")
    if node.op == "CastLike" and node.apart(1).is_bool:
        element = TensorProto.BOOL

    def bounds(slots: Slots) -> Interval:
        given = x.bounds(slots)
        if element == TensorProto.BOOL:
            return _as_bool(given)
        if element in _FLOATS or given in (ZERO, ONE, EITHER):
            return given
        if element is None:  # CastLike's, which is taken to hold the value, but for any fraction
            return hull([given, _truncated(given)])
        fits = element in _HOLD_LENGTHS and max(map(abs, given)) < 2**31
        return _truncated(given) if fits else UNBOUNDED

    result = Tensor(x.shape, bounds=cache(bounds))
    if element in _HOLD_LENGTHS:
        result.formulas = x.formulas
    if element in _FLOATS:
        result.carried = x.carried
    return result


RULES: dict[str, Rule] = {
    **dict.fromkeys([*_MONOTONIC, *_WITHIN_ONE, *_TESTS, *_OTHERS], _elementwise),
    **dict.fromkeys(["Dropout", "Identity"], _identity),
    **dict.fromkeys(["Cast", "CastLike"], _cast),
}
