"""What a trial showed of one way to divide a run."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

ROWS, CHUNKS, CHUNKS_OF_ROWS = "rows", "chunks", "chunks_of_rows"
REWIND, REWIND_WITHIN_A_STEP = "rewind", "rewind_within_a_step"
JOINED_STEPS = "joined_steps"
LEFT, RIGHT = "left", "right"


@dataclass(frozen=True)
class Proof:
    """The outputs that came out as they do undivided, and why the others did not.

    An output that is in neither list proved nothing: it was all NaN or empty, or rounding flipped
    some of its labels.
    """

    held: bool
    """For some outputs at least."""
    fault: str = ""
    """Why it held for none."""
    joins: dict[str, int | None] = field(default_factory=dict)
    """The axis along which each output's portions join. With None, the last is the whole."""
    faults: dict[str, str] = field(default_factory=dict)
    need_two_rows: list[str] = field(default_factory=list)
    """The outputs that have another shape in a micro-batch of one row."""
    side: str = ""
    """Where the shorter rows of joined steps are padded."""

    def refuting(self, outputs: Iterable[str], fault: str) -> "Proof":
        """Return a proof that no longer holds for some outputs."""
        faults = dict.fromkeys(outputs, fault) | self.faults
        joins = {name: axis for name, axis in self.joins.items() if name not in faults}
        return replace(self, held=bool(joins), joins=joins, faults=faults)

    def fault_for(self, outputs: Iterable[str]) -> str | None:
        faults = (f"{name!r} {self.faults[name]}" for name in outputs if name in self.faults)
        return self.fault or next(faults, None)

    def unproven(self, outputs: Iterable[str]) -> str | None:
        """Say why the outputs cannot be had in portions, be it that nothing is known."""
        unknown = (name for name in outputs if name not in self.joins)
        idle = (
            f"{name!r} was all NaN or empty in the trial, or rounding flipped some of its labels, "
            "which proves nothing"
            for name in unknown
        )
        return self.fault_for(outputs) or next(idle, None)
