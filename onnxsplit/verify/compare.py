"""Comparing a chain's outputs with a model's."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..arguments import option

_TYPICAL_RANGE = 4  # times the typical magnitude
_MASKS_FROM, _GAP_BELOW_MASKS, _SPREAD_OF_MASKS = 1e3, 100, 4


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
        wanted, got = list(_arrays(value)), list(_arrays(actual[name]))
        if [(a.dtype, a.shape) for a in wanted] != [(a.dtype, a.shape) for a in got]:
            raise Mismatch(f"{name!r} has another shape or type than the model's")
        for theirs, ours in zip(wanted, got, strict=True):
            if "float" in theirs.dtype.name or theirs.dtype.kind == "c":
                largest = max(largest, _error(theirs, ours))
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
    """An element's scale is its own magnitude, but no less than its output's typical range."""
    if wanted.tobytes() == got.tobytes():
        return 0.0
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    wanted, got = wanted.astype(wide), got.astype(wide)
    finite = np.isfinite(wanted)
    if not np.array_equal(wanted[~finite], got[~finite], equal_nan=True):
        return np.inf
    magnitudes = np.abs(wanted[finite])
    scales = np.maximum(magnitudes, _typical_range(magnitudes))
    with np.errstate(all="ignore"):
        error = (np.abs(wanted[finite] - got[finite]) / scales).max(initial=0)
    return float(error) if np.isfinite(error) else np.inf


def _typical_range(magnitudes: NDArray[Any]) -> float:
    """A sum that cancels to nearly zero is rounded as coarsely as its neighbours, so it is judged
    by them: by the ordinary ones, not by masked logits or by a few coordinates among scores."""
    ordered = np.sort(magnitudes[magnitudes > 0])
    ordinary = ordered[: _first_mask(ordered, has_zeros=len(ordered) < len(magnitudes))]
    if not len(ordinary):
        return 1.0
    with np.errstate(over="ignore"):
        typical = max(np.median(ordinary), min(np.sqrt(np.mean(ordinary**2)), 1))
    return float(min(_TYPICAL_RANGE * typical, ordinary[-1]))


def _first_mask(ordered: NDArray[Any], has_zeros: bool) -> int:
    """Masks are large and far above the rest. Where they are the most, they are also alike."""
    below = np.concatenate([[1 if has_zeros else np.inf], ordered])[:-1]
    for first in np.flatnonzero((ordered >= _MASKS_FROM) & (ordered / _GAP_BELOW_MASKS > below)):
        above = ordered[first:]
        if len(above) <= first or np.median(above) / _SPREAD_OF_MASKS <= above[0]:
            return int(first)
    return len(ordered)
