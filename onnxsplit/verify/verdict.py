"""How a check ends, when outputs match or differ, and the verdict that follows from all checks."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..arguments import option
from ..ort.difference import difference

Status = Literal["passed", "failed", "not run"]
CONTENTS, STEPS = "contents", "steps"


@dataclass(frozen=True)
class Check:
    """One line of a verdict.

    Attributes:
        name: ``"contents"`` for the comparison of bytes, ``"steps"`` for that of a sequence, or a
            provider such as ``"cpu"``.
        status: ``"passed"``, ``"failed"`` or ``"not run"``.
        detail: What was compared and found, or why nothing was.
    """

    name: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Verification:
    """The verdict on a parts folder. It is true only if the parts are proven to equal the model.

    Attributes:
        checks: Each `Check` that was made, or that could not be.
    """

    checks: tuple[Check, ...]

    @property
    def failed(self) -> bool:
        """Whether a check found a difference. A check that could not run has not failed."""
        return any(check.status == "failed" for check in self.checks)

    @property
    def passed(self) -> bool:
        """Whether nothing failed, and the chain matched the model on some provider."""
        providers = (check for check in self.checks if check.name not in (CONTENTS, STEPS))
        ran = any(check.status == "passed" for check in providers)
        return ran and not self.failed

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        verdict = "FAILED" if self.failed else "VERIFIED" if self.passed else "NOT VERIFIED"
        width = max(len(check.name) for check in self.checks)
        rows = [
            textwrap.fill(
                f"  {check.name:<{width}}  {check.status}: {check.detail}",
                width=100,
                subsequent_indent=" " * (width + 4),
                break_long_words=False,
                break_on_hyphens=False,
            )
            for check in self.checks
        ]
        return "\n".join([verdict, *rows])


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
