"""The one measure of how far two outputs are apart, for verification and for trials."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TYPICAL_RANGE = 4  # times the typical magnitude
_MASKS_FROM, _GAP_BELOW_MASKS, _SPREAD_OF_MASKS = 1e3, 100, 4


def difference(expected: Any, actual: Any) -> float:
    """Return the largest error of an output. Another shape, label or index makes it infinite."""
    wanted, got = list(arrays_in(expected)), list(arrays_in(actual))
    if [(a.dtype, a.shape) for a in wanted] != [(a.dtype, a.shape) for a in got]:
        return np.inf
    errors = (
        float_error(a, b) if is_float(a) else 0 if np.array_equal(a, b) else np.inf
        for a, b in zip(wanted, got, strict=True)
    )
    return max(errors, default=0)


def is_float(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def says_something(outputs: Mapping[str, Any]) -> bool:
    """Outputs that are all NaN or empty would match any chain that gives the same."""
    arrays = (array for value in outputs.values() for array in arrays_in(value))
    return any((array == array).any() for array in arrays)


def arrays_in(value: Any) -> Iterator[NDArray[Any]]:
    if isinstance(value, dict):
        yield from (np.array(list(value)), np.array(list(value.values())))
    elif isinstance(value, list):
        yield from (array for item in value for array in arrays_in(item))
    elif value is not None:
        yield np.asarray(value)


def float_error(wanted: NDArray[Any], got: NDArray[Any]) -> float:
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
