"""Comparing a chain's outputs with a model's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arguments import option
from ..ort.difference import arrays_in, float_error, is_float


class Mismatch(Exception):
    """An output differs. The message says which, and how."""


class Inconclusive(Exception):
    """The outputs neither prove nor refute anything. The message says why."""


def largest_error(
    expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: float
) -> float:
    """Return the largest difference between floats, as a fraction of the element's scale.

    Raise Mismatch if that passes `tolerance`. Labels and indices must be equal; but where floats
    may differ, rounding can flip a few, and that proves nothing either way.
    """
    largest, flipped = 0.0, []
    for name, value in expected.items():
        wanted, got = list(arrays_in(value)), list(arrays_in(actual[name]))
        if [(a.dtype, a.shape) for a in wanted] != [(a.dtype, a.shape) for a in got]:
            raise Mismatch(f"{name!r} has another shape or type than the model's")
        for theirs, ours in zip(wanted, got, strict=True):
            if is_float(theirs):
                largest = max(largest, float_error(theirs, ours))
            elif unequal := np.count_nonzero(theirs != ours):
                flipped.append(
                    f"{name!r} differs from the model's in {unequal} of {theirs.size} places"
                )
                if not tolerance or 2 * unequal > theirs.size:
                    raise Mismatch(flipped[-1])
        if largest > tolerance:
            limit = f"over the tolerance of {tolerance:g}" if tolerance else "not bit-identical"
            amount = f" by {largest:.2g} of an element's scale, {limit}" if largest < np.inf else ""
            raise Mismatch(f"{name!r} differs from the model's{amount}")
    if flipped:
        raise Inconclusive(
            f"{flipped[0]}, which rounding may explain. Try other {option('inputs')}."
        )
    return largest
