"""The result of verification: each check, and the verdict that follows from them."""

import textwrap
from dataclasses import dataclass
from typing import Literal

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
