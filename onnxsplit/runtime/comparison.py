"""Joining an output's pieces, and the comparison with the whole that ends every trial.

A graph's proof takes the roles and onnxruntime's kernels to be right. A trial checks that.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..inputs.proofs import Proof
from ..inputs.roles import CARRIED, Roles
from ..ort.difference import FINE_ROUNDING, difference, says_something

_WIDER_FOR_CACHES = 4
"""How much further coarse rounding may move a cache, since it builds up in deep layers."""


class NoTrial(Exception):
    """The error for a trial that could not be made. The message says why."""


def joined(pieces: Sequence[Any], axis: int | None, room: Callable[..., Any] = np.empty) -> Any:
    """Join pieces along an axis, in an array that `room` allocates, or raise ValueError.

    With no axis, the last piece is the whole.
    """
    if axis is None or len(pieces) == 1:
        return pieces[-1]
    if isinstance(pieces[0], list):
        return [row for piece in pieces for row in piece]
    shape = list(pieces[0].shape)
    if any(piece.ndim != len(shape) for piece in pieces) or axis >= len(shape):
        raise ValueError("the pieces have other ranks")
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    return np.concatenate(pieces, axis, out=room(tuple(shape), pieces[0].dtype))


def compared(
    shown: Proof | None,
    whole: Mapping[str, Any],
    pieces: Mapping[str, Sequence[Any]],
    roles: Roles,
    tolerance: float,
) -> Proof:
    """Return what is left of a proof once each output's joined pieces are compared with the whole.

    If nothing was `shown`, the pieces' shapes tell how they join.
    """
    axes = {name: _axis_that_adds_up(pieces[name], value) for name, value in whole.items()}
    proof, faults = shown or Proof(axes=axes), {}
    presents = {role.output for role in roles.of_kind(*CARRIED)}
    for name, axis in proof.axes.items():
        is_wider = name in presents and tolerance > FINE_ROUNDING
        try:
            apart = difference(whole[name], joined(pieces[name], axis))
        except ValueError:
            apart = difference(whole[name], None)
        if apart.is_beyond_rounding(tolerance * (_WIDER_FOR_CACHES if is_wider else 1)):
            faults[name] = f"in a trial, its pieces differed from the whole{apart.amount}"
        elif not (shown or says_something({name: whole[name]}) or name in presents):
            faults[name] = "in a trial it was all NaN or empty, which shows nothing"
    return proof.refuting(faults)


def refusal(what: str, error: Exception) -> Proof:
    """Return the proof of a trial whose pieces failed, with onnxruntime's own words."""
    words = re.split(r" failed: |Status Message: ", str(error))[-1].rstrip(".")
    return Proof(f"the model refuses {what} ({words})")


def _axis_that_adds_up(pieces: Sequence[Any], whole: Any) -> int | None:
    """Return the axis along which several pieces' sizes add up to the whole's, or None."""
    sizes, *extents = ((len(x),) if isinstance(x, list) else np.shape(x) for x in (whole, *pieces))
    if len(pieces) == 1 or any(len(extent) != len(sizes) for extent in extents):
        return None
    totals = (sum(extent[axis] for extent in extents) for axis in range(len(sizes)))
    return next((axis for axis, total in enumerate(totals) if total == sizes[axis] != 0), None)
