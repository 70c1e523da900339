"""Measuring how far two outputs are apart, for verification and for trials.

A float's error is a fraction of its *scale*: the expected element's magnitude, or the output's
*typical range* if that is larger. The typical range comes from a histogram of the magnitudes,
without outliers such as masked logits. Elements that are not floats, such as indices, are *labels*,
and each is either equal or *flipped*.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FINE_ROUNDING = 1e-4
"""The relative error that float32 may show when it is summed in another order."""
OTHER_KERNELS = 1e-3
"""The same where it runs fused, or on another device."""
HALF_ROUNDING = 1e-2
"""The same for float16."""
COARSE_ROUNDING = 5e-2
"""The same for bfloat16, quantised activations and TF32, which is CUDA's default."""
BEYOND_ROUNDING = 0.25
"""An error that not even another kernel in half precision explains."""

_TYPICAL_RANGE = 4  # times the typical magnitude
_BLOCK = 1 << 18
"""The elements that are compared at a time, so that a large output needs little extra memory."""

# A float64's bin is its first 15 bits: the sign, the 11 of the exponent and 3 of the fraction. That
# makes eight bins to an octave.
_SHIFT = 64 - 15
_BINS = 1 << 14  # for each sign
_FINITE_BINS = 2047 * 8 - 1  # those with a finite top: the last exponent is for infinity and NaN
_BIN_TOPS = (np.arange(1, _FINITE_BINS + 1, dtype=np.uint64) << np.uint64(_SHIFT)).view(np.float64)

# Masks are negative, and stand apart. Other outliers must be larger, further off, and few or alike.
_MASKS_FROM, _GAP_BELOW_MASKS = 200, 3
_OUTLIERS_FROM, _GAP_BELOW_OUTLIERS, _SPREAD_OF_OUTLIERS = 1e3, 100, 4


class Difference(NamedTuple):
    """How an output differs from the expected one."""

    error: float = 0.0
    """The largest error among the floats, as a fraction of the element's scale."""
    flipped: int = 0
    """The number of labels that differ."""
    labels: int = 0
    """The number of labels in all."""
    fits: bool = True
    """Whether the two have the same shape and type."""

    def exceeds(self, tolerance: float) -> bool:
        """Tell whether the two cannot be taken for equal."""
        return not self.fits or self.error > tolerance or self.flipped > 0

    def is_beyond_rounding(self, tolerance: float) -> bool:
        """Tell whether the two differ by more than rounding can explain.

        Coarse rounding, as TF32's, may flip some labels. That proves nothing either way.
        """
        if self.flipped and (tolerance <= FINE_ROUNDING or self.flips_most_labels):
            return True
        return not self.fits or self.error > tolerance

    @property
    def flips_most_labels(self) -> bool:
        return 2 * self.flipped > self.labels

    @property
    def amount(self) -> str:
        """The error as a phrase to append to a message; empty if it is zero or infinite."""
        return f" by {self.error:.2g} of its range" if 0 < self.error < np.inf else ""


def difference(expected: Any, actual: Any) -> Difference:
    """Measure how an output, which may be a tensor, sequence or map, differs from the expected."""
    wanted, got = list(arrays_in(expected)), list(arrays_in(actual))
    if [(a.dtype, a.shape) for a in wanted] != [(a.dtype, a.shape) for a in got]:
        return Difference(np.inf, fits=False)
    floats = [pair for pair in zip(wanted, got, strict=True) if is_float(pair[0])]
    labels = [pair for pair in zip(wanted, got, strict=True) if not is_float(pair[0])]
    return Difference(
        max((_float_error(*pair) for pair in floats), default=0.0),
        sum(int(np.count_nonzero(theirs != ours)) for theirs, ours in labels),
        sum(theirs.size for theirs, _ in labels),
    )


def is_float(array: NDArray[Any]) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def says_something(outputs: Mapping[str, Any]) -> bool:
    """Tell whether some outputs have any element that is not NaN.

    Outputs that are all NaN or empty prove nothing, since a faulty chain could give the same.
    """
    arrays = (array for value in outputs.values() for array in arrays_in(value))
    return any((block == block).any() for array in arrays for block in _blocks(array))


def arrays_in(value: Any) -> Iterator[NDArray[Any]]:
    """Yield the arrays in a tensor, sequence, map or optional. A map gives its keys and values."""
    if isinstance(value, dict):
        yield from (np.array(list(value)), np.array(list(value.values())))
    elif isinstance(value, list):
        yield from (array for item in value for array in arrays_in(item))
    elif value is not None:
        yield np.asarray(value)


def bytes_in(values: Mapping[str, Any]) -> int:
    return sum(array.nbytes for value in values.values() for array in arrays_in(value))


def _blocks(array: NDArray[Any]) -> list[NDArray[Any]]:
    flat = array.reshape(-1)
    return [flat[start : start + _BLOCK] for start in range(0, flat.size, _BLOCK)]


def _float_error(wanted: NDArray[Any], got: NDArray[Any]) -> float:
    """Return the largest error of any element, as a fraction of that element's scale.

    It is infinite if the arrays disagree on a NaN or an infinity.
    """
    pairs = zip(_blocks(wanted), _blocks(got), strict=True)
    unequal = [(theirs, ours) for theirs, ours in pairs if theirs.tobytes() != ours.tobytes()]
    if not unequal:
        return 0.0
    wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
    largest, typical = 0.0, _typical_range(wanted)
    for theirs, ours in ((theirs.astype(wide), ours.astype(wide)) for theirs, ours in unequal):
        finite = np.isfinite(theirs)
        if not np.array_equal(theirs[~finite], ours[~finite], equal_nan=True):
            return np.inf
        with np.errstate(all="ignore"):
            errors = np.abs(theirs - ours) / np.maximum(np.abs(theirs), typical)
            largest = errors.max(initial=largest, where=finite)
    return float(largest) if np.isfinite(largest) else np.inf


def _typical_range(array: NDArray[Any]) -> float:
    """Return the range of an array's ordinary magnitudes, which is each element's least scale.

    A sum that cancels to nearly zero is rounded as coarsely as its neighbours, so it is judged by
    their size. Outliers, such as masked logits or a few coordinates among scores, are left out.
    """
    counted = np.zeros(2 * _BINS, np.int64)
    for block in _blocks(array):
        numbers = (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
        bins = (numbers.view(np.uint64) >> np.uint64(_SHIFT)).astype(np.intp)
        counted += np.bincount(bins, minlength=2 * _BINS)
    positive, negative = counted.reshape(2, _BINS)[:, :_FINITE_BINS]
    counts = positive + negative
    used = np.flatnonzero(counts[1:]) + 1  # the first bin has the zeros
    sizes = _BIN_TOPS[used]
    stop = _first_outlier(sizes, counts[used], positive[used] == 0, has_zeros=counts[0] > 0)
    if not stop:
        return 1.0
    sizes, counts = sizes[:stop], counts[used[:stop]]
    with np.errstate(over="ignore"):
        root_mean_square = np.sqrt(np.average(sizes**2, weights=counts))
        # Among probabilities the median is tiny, and this says more. It counts only up to 1, so
        # that a few large values cannot hide an error in the many small ones.
        typical = max(_median(sizes, counts), min(root_mean_square, 1))
        return float(min(_TYPICAL_RANGE * typical, sizes[-1]))


def _first_outlier(
    sizes: NDArray[Any], counts: NDArray[Any], is_negative: NDArray[Any], has_zeros: bool
) -> int:
    """Return the index of the first outlier among rising magnitudes, or their number if none is."""
    below = np.concatenate([[1 if has_zeros else np.inf], sizes])[:-1]
    for first in np.flatnonzero((sizes >= _MASKS_FROM) & (sizes / _GAP_BELOW_MASKS > below)):
        size, above = sizes[first], counts[first:]
        is_far = size >= _OUTLIERS_FROM and size / _GAP_BELOW_OUTLIERS > below[first]
        are_few = above.sum() <= counts[:first].sum()
        are_alike = _median(sizes[first:], above) / _SPREAD_OF_OUTLIERS <= size
        if is_negative[first] or (is_far and (are_few or are_alike)):
            return int(first)
    return len(sizes)


def _median(sizes: NDArray[Any], counts: NDArray[Any]) -> Any:
    return sizes[np.searchsorted(np.cumsum(counts), counts.sum() / 2)]
