"""The rules for operators that measure tensors, make them from sizes, or lay them out anew."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from onnx import numpy_helper

from ...inputs.proofs import CHUNKS
from .pieces import ZERO, Axis, Interval, Size, Slots, formula, hull, quotient, varies
from .symbolic import (
    MOST_FORMULAS,
    Array,
    Carried,
    Node,
    NotShown,
    Rule,
    Shape,
    Tensor,
    compact,
    free_factors,
    is_followed,
    static_shape,
)

_MOST_PLACES = 1 << 16
"""The most elements of a cache, in one slot of one row, that are followed when it is moved."""


def moved(x: Tensor, shape: Shape, move: Callable[[Array], Array]) -> Tensor:
    """Return a tensor with the elements of `x`, which `move` lays out. No slot changes places."""
    result = Tensor(shape, bounds=x.bounds)
    if x.formulas is not None and math.prod(compact(shape)) <= MOST_FORMULAS:
        result.formulas = np.array(move(x.formulas), object)
    if x.carried and (places := _places(x)) is not None:
        result.carried = x.carried._replace(places=move(places))
    return result


def _places(x: Tensor) -> Array | None:
    """Return where a cache's elements come from. A state's new tokens have no such place."""
    shape = compact(x.axes)
    if not x.carried or math.prod(shape) > _MOST_PLACES:
        return None
    if x.carried.places is None:
        return np.arange(math.prod(shape)).reshape(shape)
    return x.carried.places if x.carried.places.shape == shape else None


def _shape(node: Node) -> Tensor:
    x = node.apart(0)
    if node.op == "Size":
        return Tensor((), formulas=np.array(math.prod(x.sizes), object))
    for axis in x.axes:
        node.pieces.remember(axis)
    sizes = x.sizes[node.attribute("start", 0) : node.attribute("end")]
    return Tensor(static_shape([len(sizes)]), formulas=np.array(sizes, object))


def _transpose(node: Node) -> Tensor:
    x = node.data(0)
    order = node.attribute("perm") or range(len(x.axes))[::-1]
    result = moved(x, tuple(x.axes[k] for k in order), lambda array: array.transpose(order))
    if x.axes.count((node.pieces.new,)) > 1:  # the later one stood for the slots
        result.bounds = node.anywhere(x)
    return result


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    if free_factors(shape) != free_factors(x.axes):
        return Tensor(shape, bounds=x.bounds)
    return moved(x, shape, lambda array: array.reshape(compact(shape)))


def _reshape(node: Node) -> Tensor:
    x, asked, pieces = node.data(0), node.sizes(1, "shape") or [], node.pieces
    if not node.attribute("allowzero"):
        asked = [x.sizes[k] if size == 0 else size for k, size in enumerate(asked)]
    if -1 in asked:
        whole, others = math.prod(x.sizes), math.prod(size for size in asked if size != -1)
        rest = quotient(whole, others)
        if rest is None:
            steady = _without_followed(x.axes, others)
            (rest,) = node.unknown_axis(None, *([] if steady else [whole, others]))
        asked[asked.index(-1)] = rest
    if (shape := _regrouped(x.axes, asked)) is None:
        node.spoil("cuts across the rows or the tokens")
        sizes = (
            n if pieces.bounds(n).low >= 0 else node.unknown_axis(k, *x.sizes, n)[0]
            for k, n in enumerate(asked)
        )
        return Tensor(tuple(map(pieces.axis_of, sizes)), bounds=node.anywhere(x))
    for axis in shape:
        node.pieces.remember(axis)
    return _reshaped(x, shape)


def _without_followed(shape: Shape, size: Size) -> bool:
    """Tell whether `size` has just the followed factors of a shape, times some that are not."""
    rest = quotient(size, math.prod(filter(varies, free_factors(shape))))
    return rest is not None and not varies(rest)


def _regrouped(shape: Shape, sizes: Sequence[Size]) -> Shape | None:
    """Deal the factors of a shape out to axes of some sizes, or return None if one is cut."""
    pending, axes = [factor for axis in shape for factor in axis], list[Axis]()
    for number, size in enumerate(sizes):
        axis: list[Size] = []
        while size != 1:
            first, *later = pending or [0]
            if first != 0 and (rest := quotient(size, first)) is not None and size != 0:
                axis, size, pending = [*axis, first], rest, later
            elif first != 0 and not varies(first) and (rest := quotient(first, size)) is not None:
                axis, size, pending = [*axis, size], 1, [rest, *later]
            elif later and not varies(first) and not varies(later[0]):
                pending = [first * later[0], *later[1:]]
            elif any(map(varies, [*pending, size, *sizes[number + 1 :]])):
                return None
            else:  # the run fails unless the rest fits, and nothing in it is followed
                axis, size, pending = [*axis, size], 1, []
        axes.append(tuple(axis))
    return None if any(map(varies, pending)) else tuple(axes)


def _flatten(node: Node) -> Tensor:
    x, first = node.data(0), node.attribute("axis", 1)
    return _reshaped(x, (sum(x.axes[:first], ()), sum(x.axes[first:], ())))


def _squeeze(node: Node) -> Tensor:
    x, listed = node.data(0), node.numbers(1, "axes")
    if not listed and free_factors(x.axes):
        raise NotShown("drops an axis whenever its size is 1")
    ones = [k for k, axis in enumerate(x.axes) if not axis]
    dropped = {k % len(x.axes) for k in listed or ones}
    node.mixes((x.axes[k] for k in dropped), "takes only one of")
    return _reshaped(x, tuple(axis for k, axis in enumerate(x.axes) if k not in dropped))


def _unsqueeze(node: Node) -> Tensor:
    x, listed = node.data(0), node.numbers(1, "axes") or []
    axes = list(x.axes)
    for k in sorted(k % (len(axes) + len(listed)) for k in listed):
        axes.insert(k, ())
    return _reshaped(x, tuple(axes))


def _spread(x: Tensor, shape: Shape) -> Tensor:
    """Return `x` broadcast to a shape."""
    result, free = Tensor(shape, bounds=x.bounds), free_factors(shape)
    is_plain = all(free.count(factor) == 1 for factor in free_factors(x.axes))
    if is_plain and math.prod(compact(shape)) <= MOST_FORMULAS and (free or not x.constant):
        elements = x.elements()
        result.formulas = None if elements is None else np.broadcast_to(elements, compact(shape))
    return result


def _expand(node: Node) -> Tensor:
    x, asked = node.data(0), tuple(map(node.pieces.axis_of, node.sizes(1) or []))
    return _spread(x, node.broadcast(x.axes, asked))


def _tile(node: Node) -> Tensor:
    x, repeats = node.data(0), node.sizes(1) or []
    pairs = list(zip(x.axes, repeats, strict=True))
    shape = tuple(node.pieces.axis_of(times) + axis for axis, times in pairs)
    if all(times == 1 or not axis for axis, times in pairs):
        return _spread(x, shape)
    return Tensor(shape, bounds=x.bounds)


def _constant_of_shape(node: Node) -> Tensor:
    value = node.attribute("value")
    filler = np.float32(0) if value is None else numpy_helper.to_array(value).reshape(())
    bounds = Interval(float(filler), float(filler))
    one = Tensor((), bounds=lambda _: bounds, constant=lambda: np.asarray(filler))
    return _spread(one, tuple(map(node.pieces.axis_of, node.sizes(0) or [])))


def _range(node: Node) -> Tensor:
    (start,), (stop,), (step,) = (node.sizes(place) or [0] for place in range(3))
    if all(node.operand(place).constant for place in range(3)):
        first, last, delta = (node.operand(place).bounds(Slots.ALL).low for place in range(3))
        return Tensor(static_shape([max(math.ceil((last - first) / delta), 0)]))
    size = stop - start
    if step != 1 or node.pieces.bounds(size).low < 0:
        if any(map(varies, (start, stop, step))):
            node.spoil("counts something other than the rows or the tokens")
        return Tensor((node.unknown_axis(None, start, stop, step),))
    if isinstance(size, int):
        places = np.arange(min(size, MOST_FORMULAS + 1)).astype(object)
        if size > MOST_FORMULAS:
            node.mixes([(start,)], "counts from")
        return Tensor(
            static_shape([size]), formulas=places + start if len(places) == size else None
        )
    return Tensor(((size,),), formulas=np.array([start + formula(node.pieces.index(size))], object))


def _concat(node: Node) -> Tensor:
    along, pieces = node.attribute("axis"), node.pieces
    is_empty = [
        x.shape is not None and x.sizes[along:][:1] == [0] for x in map(node.data, node.places)
    ]
    joined = [place for place in node.places if not is_empty[place]] or [0]
    parts = [node.operand(place) for place in joined]
    along %= len(parts[0].axes)
    if len(parts) == 1:
        return moved(parts[0], parts[0].axes, lambda array: array)
    if len(parts) == 2 and (extended := _extended(node, joined, along)):
        return extended
    rest = node.broadcast(*(x.axes[:along] + x.axes[along + 1 :] for x in parts))
    size = sum(x.sizes[along] for x in parts)
    shape = (*rest[:along], pieces.axis_of(size), *rest[along:])
    if any(free_factors(x.axes[along : along + 1]) for x in parts):
        node.mixes((x.axes[along] for x in parts), "joins something to")
        return Tensor(shape, bounds=node.anywhere(*parts))
    result = Tensor(shape, bounds=cache(lambda slots: hull(x.bounds(slots) for x in parts)))
    are_laid_alike = all(free_factors(x.axes) == free_factors(shape) for x in parts)
    has_formulas = any(x.formulas is not None for x in parts)
    if are_laid_alike and has_formulas and math.prod(compact(shape)) <= MOST_FORMULAS:
        result.formulas = np.concatenate([node.formulas_of(x) for x in parts], along)
    if are_laid_alike and (first := parts[0].carried):
        same = (x for x in parts if x.carried and x.carried.name == first.name)
        places = [
            _places(x) for x in same if x.carried and x.carried.is_extended == first.is_extended
        ]
        if len(places) == len(parts) and all(each is not None for each in places):
            result.carried = first._replace(places=np.concatenate(places, along))  # type: ignore[arg-type]
    return result


def _extended(node: Node, places: Sequence[int], along: int) -> Tensor | None:
    """Return the result of a Concat that adds the new tokens to the past, or None for another."""
    old, new, pieces = node.operand(places[0]), node.operand(places[1]), node.pieces
    before, others = old.sizes[along], old.axes[:along] + old.axes[along + 1 :]
    is_a_window = isinstance(before, int) and old.carried and pieces.way == CHUNKS
    if not varies(pieces.past) or (before != pieces.past and not is_a_window):
        return None
    carried: Carried | None = None
    if pieces.way == CHUNKS and (carried := node.extend(places[0])) and is_a_window:
        carried = carried._replace(places=_places(old))
    if new.shape is None or new.sizes[along] != pieces.new:  # a rewind needs no more than this
        node.spoil("adds something other than the new tokens to a cache")
        axis = node.unknown_axis(None, before)
        return Tensor((*others[:along], axis, *others[along:]), carried=carried)
    if not (carried or pieces.is_left_padded):
        node.spoil("joins the past to the new tokens, in something that is no KV cache")
    others = node.broadcast(others, new.axes[:along] + new.axes[along + 1 :])
    shape = (*others[:along], (before + pieces.new,), *others[along:])
    if is_a_window:
        return Tensor(shape, carried=carried)

    def bounds(slots: Slots) -> Interval:
        if pieces.is_left_padded:
            return (new if slots == Slots.FROM_THE_PART else old).bounds(slots)
        earlier = [node.anywhere(old)(slots)] if slots in (Slots.EARLIER, Slots.ALL) else []
        is_square = new.axes.count((pieces.new,)) == 2 and along == len(new.axes) - 1
        return hull([*earlier, (new.bounds if is_square else node.anywhere(new))(slots)])

    return Tensor(shape, bounds=cache(bounds), carried=carried)


def _split(node: Node) -> list[Tensor]:
    x, lengths = node.data(0), node.sizes(1, "split")
    along, count = node.attribute("axis", 0) % len(x.axes), len(node.proto.output)
    node.mixes([x.axes[along], tuple(lengths or ())], "splits")
    if not lengths and (share := quotient(x.sizes[along], count)) is not None:
        lengths = [share] * count
    lengths = lengths or [node.unknown_axis(k, x.sizes[along])[0] for k in range(count)]
    results, start = [], 0
    for length in lengths:
        shape = (*x.axes[:along], node.pieces.axis_of(length), *x.axes[along + 1 :])
        if free_factors((x.axes[along], tuple(lengths))):
            results.append(Tensor(shape, bounds=node.anywhere(x)))
        else:
            own = range(start, start := start + length)  # type: ignore[arg-type, assignment]
            results.append(moved(x, shape, lambda array, own=own: array.take(own, along)))  # type: ignore[misc]
    return results


def _pad(node: Node) -> Tensor:
    x, pads = node.data(0), node.sizes(1, "pads") or []
    listed, axes = node.numbers(3) or range(len(x.axes)), list(x.axes)
    for k, before, after in zip(listed, pads, pads[len(listed) :], strict=False):
        if before != 0 or after != 0:
            node.mixes([axes[k], (before, after)], "pads")
            axes[k] = node.pieces.axis_of(x.sizes[k] + before + after)
    is_idle = all(pad == 0 for pad in pads)
    return moved(x, x.axes, lambda array: array) if is_idle else Tensor(tuple(axes))


def _trilu(node: Node) -> Tensor:
    """Keep the elements whose column less their row is at least the offset, or at most that."""
    x, pieces, (offset,) = node.data(0), node.pieces, node.sizes(1) or [0]
    rows, columns = (formula(pieces.index(size)) if size != 1 else 0 for size in x.sizes[-2:])
    if x.sizes[-2:] == [pieces.new] * 2 and pieces.way == CHUNKS:
        columns = formula(pieces.slot) - pieces.past
    elif x.sizes[-2] == x.sizes[-1] or any(len(axis) > 1 for axis in x.axes[-2:]):
        node.mixes([*x.axes[-2:], (offset,)], "masks by the order of")
        return Tensor(x.shape, bounds=lambda slots: hull([x.bounds(slots), ZERO]))
    gap = (columns - rows - offset) * (1 if node.attribute("upper", 1) else -1)
    if not pieces.is_steady(gap):
        node.spoil("draws a diagonal that does not allow for the past")

    def bounds(slots: Slots) -> Interval:
        low, high = pieces.bounds(gap, slots)
        if high < 0:
            return ZERO
        return x.bounds(slots) if low >= 0 else hull([x.bounds(slots), ZERO])

    return Tensor(x.shape, bounds=cache(bounds))


def _resize(node: Node) -> Tensor:
    x, scales_slot = node.data(0), 1 if node.op == "Upsample" or node.opset < 11 else 2
    listed = [k % len(x.axes) for k in node.attribute("axes") or range(len(x.axes))]
    if b"crop" in node.attribute("coordinate_transformation_mode", b"") or node.attribute(
        "keep_aspect_ratio_policy", b"stretch"
    ) not in (b"stretch",):
        raise NotShown("has no rule for these attributes")
    sizes: list[Size | None] = [*(node.sizes(3) or ())]
    if not sizes:
        given = node.operand(scales_slot).constant if node.has(scales_slot) else None
        scales = given() if given else node.attribute("scales")
        if scales is None:
            raise NotShown("has scales that are no constants")
        pairs = zip(listed, np.ravel(scales).tolist(), strict=True)
        sizes = [None if scale % 1 else x.sizes[k] * int(scale) for k, scale in pairs]
    axes = list(x.axes)
    for k, size in zip(listed, sizes, strict=True):
        if size != x.sizes[k]:
            node.mixes([axes[k], (size or 1,)], "resamples")
            axes[k] = (
                node.unknown_axis(k, x.sizes[k]) if size is None else node.pieces.axis_of(size)
            )
    return Tensor(tuple(axes))


def _one_hot(node: Node) -> Tensor:
    axes, (depth,) = list(node.data(0).axes), node.sizes(1) or [0]
    if is_followed((depth,)):
        node.spoil("takes a length for its depth")
    axes.insert(node.attribute("axis", -1) % (len(axes) + 1), node.pieces.axis_of(depth))
    return Tensor(tuple(axes), bounds=node.anywhere(node.operand(2)))


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Shape": _shape,
    "Size": _shape,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
    "Upsample": _resize,
}
