"""Comparing the outputs of a chain of parts with the model's, within a tolerance."""

from collections.abc import Mapping
from typing import Any

from ..arguments import option
from ..ort.difference import difference


class Mismatch(Exception):
    """A difference in an output. The message says which output differs, and how."""


class CannotRun(Mismatch):
    """The failure of a part to load, or to run a sample that the model accepts."""


class Inconclusive(Exception):
    """A comparison that neither proves nor refutes anything. The message says why."""


def largest_error(
    expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: float
) -> float:
    """Return the largest difference between floats, as a fraction of the element's scale.

    Raise Mismatch if it exceeds `tolerance`, or if a shape or a type differs. Labels and indices
    must be equal. But where floats may differ, rounding can flip a few labels, so Inconclusive is
    raised if no more than half of an output's labels differ.
    """
    largest, flipped = 0.0, []
    for name, value in expected.items():
        apart = difference(value, actual[name])
        if not apart.fits:
            raise Mismatch(f"{name!r} has another shape or type than the model's")
        if apart.error > tolerance:
            limit = f"over the tolerance of {tolerance:g}" if tolerance else "not bit-identical"
            amount = f" by {apart.error:.2g} of an element's scale, {limit}"
            raise Mismatch(f"{name!r} differs from the model's{amount if apart.amount else ''}")
        if apart.flipped:
            flipped.append(
                f"{name!r} differs from the model's in {apart.flipped} of {apart.labels} places"
            )
            if not tolerance or apart.flips_most_labels:
                raise Mismatch(flipped[-1])
        largest = max(largest, apart.error)
    if flipped:
        raise Inconclusive(
            f"{flipped[0]}, which rounding may explain. Try other {option('inputs')}."
        )
    return largest
