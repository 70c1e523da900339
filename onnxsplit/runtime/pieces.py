"""Joining the pieces of an output, and judging in a trial whether that gives the whole."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..inputs.proofs import Proof
from ..inputs.roles import CARRIED, Roles
from ..ort.difference import FINE_ROUNDING, difference, says_something

UNLIKE_SHAPES = "has pieces that do not join to the whole"
_WIDER_FOR_CACHES = 4


def joined(pieces: Sequence[Any], axis: int | None, room: Callable[..., Any] = np.empty) -> Any:
    """Raise ValueError if the pieces do not fit. `room` allocates an array of a shape and type."""
    if axis is None:
        return pieces[-1]
    if isinstance(pieces[0], list):
        return [row for piece in pieces for row in piece]
    shape = list(pieces[0].shape)
    if any(piece.ndim != len(shape) for piece in pieces) or axis >= len(shape):
        raise ValueError("the pieces have other ranks")
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    return np.concatenate(pieces, axis, out=room(tuple(shape), pieces[0].dtype))


def limits_for(roles: Roles, tolerance: float) -> dict[str, float]:
    """Return how far each output may move in a trial.

    Coarse rounding builds up in the caches of deep layers, to thrice what the logits show. What
    only a cache can show, a token in the wrong place, moves it by its whole range.
    """
    wider = tolerance * (_WIDER_FOR_CACHES if tolerance > FINE_ROUNDING else 1)
    presents = (role.output or "" for role in roles.of_kind(*CARRIED))
    return defaultdict(lambda: tolerance, dict.fromkeys(presents, wider))


def judge(
    whole: Mapping[str, Any],
    pieces: Mapping[str, Sequence[Any]],
    limits: Mapping[str, float],
    undivided: str,
    altered: Callable[[], Mapping[str, Any]] | None = None,
) -> Proof:
    """Compare each output's pieces with the whole, which is called `undivided` in a fault.

    A wide limit could hide that the first piece depends on the others. So then `altered` runs
    the whole again, with other data in all but the first piece.
    """
    joins, faults, doubted = {}, {}, []
    for name, expected in whole.items():
        axis = _axis_that_adds_up(pieces[name], expected)
        try:
            apart = difference(expected, actual := joined(pieces[name], axis))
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
                first = range(pieces[name][0].shape[axis])
                apart = difference(whole[name].take(first, axis), other[name].take(first, axis))
                # Two runs of one shape add up in one order, however coarsely the model rounds.
                if apart.exceeds(FINE_ROUNDING):
                    faults[name] = f"differs from {undivided}{apart.amount}"
    proven = {name: axis for name, axis in joins.items() if name not in (*faults, *doubted)}
    return Proof(bool(proven), joins=proven, faults=faults)


def _extent(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list) else np.shape(value)


def _axis_that_adds_up(pieces: Sequence[Any], whole: Any) -> int | None:
    """There is one such axis at most, since the pieces must equal the whole on all the others."""
    sizes, extents = _extent(whole), [_extent(piece) for piece in pieces]
    if any(len(extent) != len(sizes) for extent in extents):
        return None
    totals = (sum(extent[axis] for extent in extents) for axis in range(len(sizes)))
    return next((axis for axis, total in enumerate(totals) if total == sizes[axis] != 0), None)
