"""Finding the outputs that a model repeats at every run, which alone can show a faulty part."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ort.difference import FINE_ROUNDING, difference
from ..ort.values import Values
from ..units import first_few


class Unsteady:
    """The outputs that differ between runs of a model on the same samples; false if none do."""

    def __init__(self, runs: Sequence[Sequence[Values]], parts: Sequence[Values]) -> None:
        """`runs` has the model's outputs by run and sample, and `parts` the parts' by sample.

        The parts' outputs are needed because unwritten memory may be alike in all runs, by chance.
        """
        self.rounding = 0.0
        """The largest difference between runs, among the outputs that differ only by rounding."""
        self._steady: dict[str, list[Any] | None] = {}
        """For each unsteady output, each sample's mask of what repeats, or None to omit it."""
        first, *again = runs
        for name in first[0]:
            pairs = ((a[name], b[name]) for run in again for a, b in zip(first, run, strict=True))
            differences = [difference(*pair) for pair in pairs]
            # Threads may add in another order at each run.
            if not any(each.exceeds(FINE_ROUNDING) for each in differences):
                self.rounding = max([self.rounding, *(each.error for each in differences)])
                continue
            by_sample = zip(*([each[name] for each in run] for run in (parts, *runs)), strict=True)
            masks = [_repeated(*values) for values in by_sample]
            self._steady[name] = masks if all(mask is not None for mask in masks) else None

    def __bool__(self) -> bool:
        return bool(self._steady or self.rounding)

    def __str__(self) -> str:
        notes = [f"the model's own runs differ by {self.rounding:.1e}"] if self.rounding else []
        for is_whole, what in (True, "was not compared"), (False, "was compared where it repeats"):
            found = [repr(name) for name, masks in self._steady.items() if (not masks) == is_whole]
            if found:
                notes.append(
                    f"what the model itself does not repeat, {first_few(found, 3)}, {what}"
                )
        return "; ".join(notes)

    def steady_part(self, sample: int, outputs: Values) -> Values:
        """Return one sample's outputs, less whatever the model does not repeat."""
        kept = {name: value for name, value in outputs.items() if name not in self._steady}
        for name, masks in self._steady.items():
            if masks:
                fits = np.shape(outputs[name]) == masks[sample].shape
                kept[name] = outputs[name][masks[sample]] if fits else outputs[name]
        return kept


def _repeated(from_the_parts: Any, first: Any, *again: Any) -> Any:
    """Return a mask of the elements that are equal in all the model's runs.

    Return None if there are none, if a shape differs, or if the parts give other values there.
    """
    values = (from_the_parts, *again)
    if not all(isinstance(v, np.ndarray) and v.shape == np.shape(first) for v in values):
        return None
    mask = np.logical_and.reduce([value == first for value in again])
    return mask if mask.any() and np.array_equal(from_the_parts[mask], first[mask]) else None
