"""The rules for operators that pick elements by their indices, or write them there.

Picking is aligned if each element of the result comes from the same row, token or place in a piece
as in the whole. So its index, added to the origin of the axis, must be steady.
"""

import math
from functools import cache

import numpy as np

from ...inputs.proofs import CHUNKS
from .pieces import (
    UNBOUNDED,
    Axis,
    Interval,
    Pieces,
    Size,
    Slots,
    formula,
    substituted,
    variables_in,
    varies,
)
from .reshaping import moved
from .symbolic import (
    Array,
    Bounds,
    Node,
    NotShown,
    Rule,
    Tensor,
    are_alike,
    compact,
    each,
    free_factors,
    has_data,
    is_followed,
)

_BY_PLACE = "picks by a length or a position"


def _slice(node: Node) -> Tensor:
    x = result = node.data(0)
    starts, ends = node.sizes(1, "starts") or [], node.sizes(2, "ends") or []
    axes = node.numbers(3, "axes") or range(len(starts))
    steps = node.numbers(4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        result = _slice_axis(node, result, axis % len(x.axes), start, end, step)
    if result.table:  # the table itself decides, whatever an earlier slice of it was like
        node.apart(0)
        node.fault = ""
        _read_table(node, result)
    return moved(x, x.axes, lambda array: array) if result is x else result


def _slice_axis(node: Node, x: Tensor, along: int, start: Size, end: Size, step: int) -> Tensor:
    pieces, whole = node.pieces, x.sizes[along]

    def with_axis(axis: Axis) -> tuple[Axis, ...]:
        return (*x.axes[:along], axis, *x.axes[along + 1 :])

    if isinstance(whole, int) and isinstance(start, int) and isinstance(end, int):
        if step < 0 and (start < -whole or end >= whole):
            return Tensor(with_axis(node.unknown_axis(along)))  # runtimes clamp these differently
        kept = range(whole)[start:end:step]
        result = moved(x, with_axis(pieces.axis_of(len(kept))), lambda a: a.take(kept, along))
        result.table = _moved_table(x, along, kept.start) if step == 1 and x.table else None
        result.is_last = x.is_last
        return result
    first, last = (_place(pieces, each, whole) for each in (start, end))
    if step != 1 or first is None or last is None or pieces.bounds(last - first).low < 0:
        node.mixes([(whole, start, end)], "picks some of")
        axis = node.unknown_axis(along, whole, start, end)
        if not is_followed(axis) and step == 1 and pieces.bounds(start).low >= 0:
            axis = (pieces.clamped(end - start, axis),)
        return Tensor(with_axis(axis), bounds=node.anywhere(x), is_last=x.is_last)
    if first == 0 and last == whole:
        return x
    size = last - first
    result = Tensor(with_axis(pieces.axis_of(size)), is_last=x.is_last)
    result.bounds = _bounds_at(node, x, whole, first + _index(pieces, size))
    result.table = _moved_table(x, along, first)
    if len(x.axes[along]) > 1 or len(result.axes[along]) > 1:
        node.mixes([(whole, start, end)], "picks some of")
        return result
    result.formulas = _sliced_formulas(pieces, x, along, first, size)
    before, after = pieces.origin(whole), pieces.origin(size)
    if before is not None and after is not None and not varies(before + first - after):
        return result
    if before is not None and isinstance(size, int) and _is_last(pieces, before + first):
        result.is_last = True
        places = x.carried.places if x.carried and x.carried.is_extended else None
        if (
            places is not None
            and last == whole == size + pieces.new
            and places.shape[along] == size
        ):
            result.carried = x.carried  # the newest tokens, which are a convolution's next state
    else:
        node.spoil(_BY_PLACE)
    return result


def _index(pieces: Pieces, size: Size) -> Size:
    return 0 if size == 1 else formula(pieces.index(size))


def _is_last(pieces: Pieces, place: Size) -> bool:
    """Tell whether a place lies at a fixed distance from the end of the step."""
    return pieces.way == CHUNKS and isinstance(place - pieces.total, int)


def _place(pieces: Pieces, given: Size, size: Size) -> Size | None:
    """Return where a start or an end lies, once it is counted from the front and clamped."""
    if pieces.bounds(given).high < 0:
        is_before = pieces.is_at_most(size + given, 0)
        return None if is_before is None else 0 if is_before else size + given
    is_beyond = pieces.is_at_most(size, given) if pieces.is_at_most(0, given) else None
    return None if is_beyond is None else size if is_beyond else given


def _sliced_formulas(
    pieces: Pieces, x: Tensor, along: int, first: Size, size: Size
) -> Array | None:
    whole, formulas = x.sizes[along], x.formulas
    if formulas is None or isinstance(whole, int) or has_data(formulas):
        return None
    if size != 1 and (isinstance(size, int) or size in free_factors(x.axes)):
        return None
    shifted = {pieces.index(whole): first + _index(pieces, size)}
    return each(lambda element: substituted(element, shifted), formulas)


def _bounds_at(node: Node, x: Tensor, size: Size, place: Size) -> Bounds:
    """Return the bounds of the elements that are picked at `place`, on an axis of `size`."""
    pieces = node.pieces
    if size != pieces.total or place == formula(pieces.slot):
        is_square = free_factors(x.axes).count(size) > 1
        is_of_slots = pieces.slot in variables_in(place) and size != pieces.total
        return node.anywhere(x) if is_square or is_of_slots or size == pieces.new else x.bounds
    if place == pieces.past + _index(pieces, pieces.new) and pieces.new not in free_factors(x.axes):
        return lambda _: x.bounds(
            Slots.FROM_THE_PART if Slots.FROM_THE_PART in pieces.regions else Slots.ALL
        )
    return node.anywhere(x)


def _moved_table(x: Tensor, along: int, first: Size) -> tuple[Array, tuple[Size, ...]] | None:
    """Return the constant that `x` is or is cut from, and where a slice from `first` on starts."""
    table, starts = x.table or (None, (0,) * len(x.axes))
    if table is None and x.constant:
        table = x.constant()
    moved_on = tuple(start + first if k == along else start for k, start in enumerate(starts))
    return None if table is None else (table, moved_on)


def _read_table(node: Node, result: Tensor) -> None:
    """Check a slice of a table, such as a stored causal mask, against the whole table."""
    assert result.table
    pieces, (table, starts) = node.pieces, result.table
    places = [
        start + _index(pieces, size) for start, size in zip(starts, result.sizes, strict=True)
    ]
    moving = [k for k, place in enumerate(places) if varies(place)]
    own = pieces.past + _index(pieces, pieces.new)
    is_square = [places[k] for k in moving] == [own, formula(pieces.slot)]
    square = np.moveaxis(table, moving, (-2, -1)) if is_square else table
    by_distance = is_square and (square[..., 1:, 1:] == square[..., :-1, :-1]).all()
    is_laid_out = all(len(axis) < 2 for axis in result.axes)
    if not is_laid_out or not (by_distance or all(map(pieces.is_steady, places))):
        node.spoil("reads a table at a place that depends on the length")

    def bounds(slots: Slots) -> Interval:
        values = square
        if is_square and slots != Slots.ALL:
            rows, columns = np.ogrid[: square.shape[-2], : square.shape[-1]]
            chosen = {Slots.FROM_THE_PART: np.equal, Slots.FUTURE: np.greater}.get(slots, np.less)
            values = square[..., chosen(columns, rows)]
        is_usable = values.size and (values == values).all()
        return Interval(float(values.min()), float(values.max())) if is_usable else UNBOUNDED

    result.bounds = cache(bounds)


def _picked(node: Node, x: Tensor, axis: Axis, places: Array | None) -> Bounds:
    """Check that `places` pick each element's own from a followed axis, and return the bounds."""
    pieces = node.pieces
    if places is None or not all(_is_aligned(pieces, axis, place) for place in places.flat):
        node.mixes([axis], "picks among")
        return node.anywhere(x)
    inner = {_inner(pieces, axis, place) for place in places.flat}
    return _bounds_at(node, x, axis[-1], inner.pop()) if len(inner) == 1 else node.anywhere(x)


def _inner(pieces: Pieces, axis: Axis, place: Size) -> Size:
    """Return what is left of an index into a flattened axis, without the own outer indices."""
    for k, factor in enumerate(axis[:-1]):
        place -= formula(pieces.index(factor)) * math.prod(axis[k + 1 :])
    return place


def _is_aligned(pieces: Pieces, axis: Axis, place: Size) -> bool:
    """Tell whether an index names the same element of an axis in a piece as in the whole.

    An inner index that is too large needs no check. It is the same for all rows, so the last fails.
    """
    size, place = axis[-1], _inner(pieces, axis, place)
    outer = {pieces.index(factor) for factor in axis[:-1]}
    origins = [pieces.origin(factor) for factor in axis]
    if any(origin is None for origin in origins) or outer & variables_in(place):
        return False
    if place == formula(pieces.index(size)):
        return True
    is_inside = not varies(size) or pieces.bounds(size - place).low > 0
    is_shared = not any(variable.is_data for variable in variables_in(place))
    is_steady = pieces.is_steady(place + (origins[-1] or 0))
    return is_inside and is_shared and is_steady and pieces.bounds(place).low >= 0


def _gather(node: Node) -> Tensor:
    x, index, pieces = node.data(0), node.data(1), node.pieces
    along = node.attribute("axis" if node.op == "Gather" else "gather_axis", 0) % len(x.axes)
    axis, shape = x.axes[along], x.axes[:along] + index.axes + x.axes[along + 1 :]
    if node.op != "Gather":  # its last axis may be packed
        node.mixes(x.axes, "picks among")
        return Tensor((*shape[:-1], node.unknown_axis()))
    if not is_followed(axis):
        chosen = index.constant() if index.constant and not free_factors((axis,)) else None
        if chosen is not None:
            return moved(x, shape, lambda array: np.take(array, chosen, along))
        return Tensor(shape, bounds=node.anywhere(x) if index.is_followed else x.bounds)
    places, size = node.apart(1).elements(), math.prod(axis)
    if places is not None and not any(index.axes):
        place = places.item() + (size if pieces.bounds(places.item()).high < 0 else 0)
        origin, places = pieces.origin(size), np.array(place, object)
        if origin is not None and place == size - 1 and _is_last(pieces, origin + place):
            return Tensor(shape, bounds=node.anywhere(x), is_last=True)
    return Tensor(shape, bounds=_picked(node, x, axis, places))


def _gather_nd(node: Node) -> Tensor:
    x, index, shared = node.data(0), node.data(1), node.attribute("batch_dims", 0)
    depth, places = index.sizes[-1], index.elements()
    if not isinstance(depth, int) or not all(map(are_alike, x.axes[:shared], index.axes)):
        raise NotShown("picks by the data")
    picked = x.axes[shared : shared + depth]
    result = Tensor(index.axes[:-1] + x.axes[shared + depth :], bounds=node.anywhere(x))
    for k, axis in enumerate(picked if any(map(is_followed, picked)) else ()):
        own = None if places is None else places[..., k]
        node.apart(1)
        if is_followed(axis):
            bounds = _picked(node, x, axis, own)
            result.bounds = bounds if axis == (node.pieces.total,) else result.bounds
        elif own is None or not all(map(node.pieces.is_steady, own.flat)):
            node.spoil(_BY_PLACE)
    return result


def _gather_elements(node: Node) -> Tensor:
    x, index = node.data(0), node.data(1)
    along = node.attribute("axis", 0) % len(x.axes)
    node.mixes([x.axes[along]], "picks among")
    _check_other_axes(node, along, x, index)
    return Tensor(index.shape, bounds=node.anywhere(x))


def _check_other_axes(node: Node, along: int, *tensors: Tensor) -> None:
    for k, axes in enumerate(zip(*(tensor.axes for tensor in tensors), strict=True)):
        if k != along and not all(are_alike(axes[0], other) for other in axes):
            node.mixes(axes, "picks among")


def _written(node: Node, x: Tensor, along: int, places: Array | None, new: Size) -> Tensor:
    """Return a cache of a fixed length after a scatter, which may write the new tokens' slots."""
    updates = node.operand(1 if node.op == "TensorScatter" else 2)
    pieces, result = node.pieces, Tensor(x.shape, bounds=_bounds_after(node, x, updates))
    own = {pieces.past + k for k in range(new)} if isinstance(new, int) else set()
    own = own or {pieces.past + _index(pieces, new)}
    is_own = new == pieces.new and places is not None and set(places.flat) <= own
    if pieces.way == CHUNKS and is_own and x.carried and x.carried.places is None:
        node.spoil("writes into a cache of a fixed length")
        carried = node.extend(0)
        result.carried = carried and carried._replace(written=along)
    return result


def _is_a_reduction(node: Node) -> bool:
    return bool(node.attribute("reduction", b"none") != b"none")


def _bounds_after(node: Node, x: Tensor, updates: Tensor) -> Bounds:
    return (lambda _: UNBOUNDED) if _is_a_reduction(node) else node.anywhere(x, updates)


def _scatter_elements(node: Node) -> Tensor:
    x, index, updates = map(node.data, range(3))
    along = node.attribute("axis", 0) % len(x.axes)
    node.mixes([x.axes[along], index.axes[along]], "writes across")
    _check_other_axes(node, along, x, index, updates)
    return _written(node, x, along, index.elements(), index.sizes[along])


def _tensor_scatter(node: Node) -> Tensor:
    x, updates, first = map(node.data, range(3))
    along = node.attribute("axis", -2) % len(x.axes)
    node.mixes([x.axes[along], updates.axes[along]], "writes across")
    _check_other_axes(node, along, x, updates)
    node.broadcast(x.axes[:1], first.axes)
    new, starts = updates.sizes[along], first.elements()
    offset = 0 if isinstance(new, int) else _index(node.pieces, new)
    return _written(node, x, along, None if starts is None else starts + offset, new)


def _scatter_nd(node: Node) -> Tensor:
    """Follow a ScatterND that keeps each row and token in its place, as torch's `x[...] = y`."""
    x, index, updates, pieces = node.data(0), node.data(1), node.data(2), node.pieces
    depth, places = index.sizes[-1], index.elements()
    result = Tensor(x.shape, bounds=_bounds_after(node, x, updates))
    if not isinstance(depth, int):
        raise NotShown("writes by the data")
    node.broadcast(updates.axes, index.axes[:-1] + x.axes[depth:])
    spread = [axis for axis in index.axes if is_followed(axis)]
    if not (spread or any(map(is_followed, x.axes[:depth]))):
        return result
    if places is None:
        node.spoil("writes by the data")
        return result
    node.apart(1)
    own = [_own_indices(pieces, axis, k, index.axes[:-1]) for k, axis in enumerate(x.axes[:depth])]
    is_own = [k is not None and (places[..., n] == k).all() for n, k in enumerate(own)]
    if all(is_own) and index.axes[:-1] == x.axes[:depth] and not _is_a_reduction(node):
        node.apart(0)
        return Tensor(x.shape, bounds=updates.bounds)
    for n, axis in enumerate(x.axes[:depth]):
        column = set(places[..., n].flat)
        if is_followed(axis) and column == {formula(pieces.index(axis[0]))} and axis in spread:
            spread.remove(axis)
        elif is_followed(axis) or not all(map(pieces.is_steady, column)):
            node.spoil("writes by a length or a position")
    node.mixes(spread, "writes across")
    of_slots = [n for n in range(depth) if any(map(varies, places[..., n].flat))]
    if len(of_slots) == 1 and pieces.way == CHUNKS:
        return _written(node, x, of_slots[0], places[..., of_slots[0]], pieces.new)
    return result


def _own_indices(pieces: Pieces, axis: Axis, along: int, shape: tuple[Axis, ...]) -> Array | None:
    """Return each element's own index along one axis of a shape, as formulas."""
    if along >= len(shape) or shape[along] != axis or len(axis) > 1:
        return None
    if free_factors((axis,)):
        return np.array(formula(pieces.index(axis[0])), object)
    return np.array(np.indices(compact(shape))[along], object)


RULES: dict[str, Rule] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "TensorScatter": _tensor_scatter,
    "com.microsoft.GatherBlockQuantized": _gather,
}
