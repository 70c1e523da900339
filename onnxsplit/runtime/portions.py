"""Joining the portions of an output, and judging in a trial whether that gives the whole.

A *portion* of an output is what one micro-batch or one chunk gives of it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..inputs.proofs import Proof
from ..inputs.roles import CARRIED, Roles
from ..ort.difference import FINE_ROUNDING, difference, says_something

UNLIKE_SHAPES = "has portions that do not join to the whole"
_WIDER_FOR_CACHES = 4


def joined(portions: Sequence[Any], axis: int | None, room: Callable[..., Any] = np.empty) -> Any:
    """Join portions along an axis, in an array that `room` allocates, or raise ValueError.

    With no axis, the last portion is the whole.
    """
    if axis is None:
        return portions[-1]
    if isinstance(portions[0], list):
        return [row for portion in portions for row in portion]
    shape = list(portions[0].shape)
    if any(portion.ndim != len(shape) for portion in portions) or axis >= len(shape):
        raise ValueError("the portions have other ranks")
    shape[axis] = sum(portion.shape[axis] for portion in portions)
    return np.concatenate(portions, axis, out=room(tuple(shape), portions[0].dtype))


def limits_for(roles: Roles, tolerance: float) -> dict[str, float]:
    """Return how far each output may move in a trial.

    Caches and states get a wider limit if rounding is coarse, since it builds up in deep layers to
    three times what the logits show. That hides no fault: a token in the wrong place, which only a
    cache can show, moves the cache by its whole range.
    """
    wider = tolerance * (_WIDER_FOR_CACHES if tolerance > FINE_ROUNDING else 1)
    presents = (role.output or "" for role in roles.of_kind(*CARRIED))
    return defaultdict(lambda: tolerance, dict.fromkeys(presents, wider))


def judge(
    whole: Mapping[str, Any],
    portions: Mapping[str, Sequence[Any]],
    limits: Mapping[str, float],
    undivided: str,
    altered: Callable[[], Mapping[str, Any]] | None = None,
) -> Proof:
    """Compare each output's joined portions with the whole, and return what that proves.

    `undivided` is what the message of a fault calls the whole. A wide limit could hide that the
    first portion depends on the others. In that case `altered` is called to run the whole again,
    with other data in all but the first portion, which must then stay the same.
    """
    joins, faults, doubted = {}, {}, []
    for name, expected in whole.items():
        axis = _axis_that_adds_up(portions[name], expected)
        try:
            apart = difference(expected, actual := joined(portions[name], axis))
        except ValueError:
            faults[name] = UNLIKE_SHAPES
            continue
        if apart.is_beyond_rounding(limits[name]):
            fits = _extent(actual) == _extent(expected)
            faults[name] = f"differs from {undivided}{apart.amount}" if fits else UNLIKE_SHAPES
        elif says_something({name: expected}):
            joins[name] = axis
            doubted += [name] if apart.flipped else []
    is_wide = any(limits[name] > FINE_ROUNDING for name in whole)
    if altered and is_wide and any(axis is not None for axis in joins.values()):
        other = altered()
        for name, axis in joins.items():
            is_an_array = isinstance(whole[name], np.ndarray)
            if axis is not None and is_an_array and np.shape(other[name]) == whole[name].shape:
                first = range(portions[name][0].shape[axis])
                apart = difference(whole[name].take(first, axis), other[name].take(first, axis))
                # Runs of the same shape sum in the same order, so the fine limit applies.
                if apart.exceeds(FINE_ROUNDING):
                    faults[name] = f"differs from {undivided}{apart.amount}"
    proven = {name: axis for name, axis in joins.items() if name not in (*faults, *doubted)}
    return Proof(bool(proven), joins=proven, faults=faults)


def _extent(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list) else np.shape(value)


def _axis_that_adds_up(portions: Sequence[Any], whole: Any) -> int | None:
    """Return the axis along which the portions' sizes add up to the whole's, or None.

    At most one axis can join them, since they must be as large as the whole on all the others.
    """
    sizes, extents = _extent(whole), [_extent(portion) for portion in portions]
    if any(len(extent) != len(sizes) for extent in extents):
        return None
    totals = (sum(extent[axis] for extent in extents) for axis in range(len(sizes)))
    return next((axis for axis, total in enumerate(totals) if total == sizes[axis] != 0), None)
