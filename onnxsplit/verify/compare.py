"""Comparing a chain's outputs with a model's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arguments import option


class Mismatch(Exception):
    """An output differs. The message says which, and how."""


class Inconclusive(Exception):
    """The outputs neither prove nor refute anything. The message says why."""


def largest_error(
    expected: Mapping[str, Any], actual: Mapping[str, Any], tolerance: float
) -> float:
    """Return the largest difference between floats, as a fraction of its output's range.

    Raise Mismatch if that passes `tolerance`. Labels and indices must be equal; but where floats
    may differ, rounding can flip a few, and that proves nothing either way.
    """
    largest, flipped = 0.0, []
    for name, value in expected.items():
        wanted, got = list(_arrays(value)), list(_arrays(actual[name]))
        if [(a.dtype, a.shape) for a in wanted] != [(a.dtype, a.shape) for a in got]:
            raise Mismatch(f"{name!r} has another shape or type than the model's")
        for ours, theirs in zip(wanted, got, strict=True):
            if "float" in ours.dtype.name:
                largest = max(largest, _error(ours, theirs))
            elif unequal := np.count_nonzero(ours != theirs):
                flipped.append(
                    f"{name!r} differs from the model's in {unequal} of {ours.size} places"
                )
                if not tolerance or 2 * unequal > ours.size:
                    raise Mismatch(flipped[-1])
        if largest > tolerance:
            limit = f"over the tolerance of {tolerance:g}" if tolerance else "not bit-identical"
            amount = f" by {largest:.2g} of its range, {limit}" if largest < np.inf else ""
            raise Mismatch(f"{name!r} differs from the model's{amount}")
    if flipped:
        raise Inconclusive(
            f"{flipped[0]}, which rounding may explain. Try other {option('inputs')}."
        )
    return largest


def says_something(outputs: Mapping[str, Any]) -> bool:
    """Outputs that are all NaN or empty would match any chain that gives the same."""
    arrays = (array for value in outputs.values() for array in _arrays(value))
    return any((array == array).any() for array in arrays)


def _arrays(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, dict):
        yield from (np.array(list(value)), np.array(list(value.values())))
    elif isinstance(value, list):
        yield from (array for item in value for array in _arrays(item))
    elif value is not None:
        yield np.asarray(value)


def _error(wanted: NDArray[Any], got: NDArray[Any]) -> float:
    if wanted.tobytes() == got.tobytes():
        return 0.0
    wanted, got = wanted.astype(np.float64), got.astype(np.float64)
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(wanted[finite] - got[finite]).max(initial=0)
    scale = np.abs(wanted[finite]).max(initial=0) or 1.0
    return float(difference / scale) if np.isfinite(difference) else np.inf
