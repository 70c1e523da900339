"""The record of what a trial showed of a division, such as micro-batches, chunks or a rewind."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

ROWS, CHUNKS, CHUNKS_OF_ROWS = "rows", "chunks", "chunks_of_rows"
REWIND, REWIND_WITHIN_A_STEP = "rewind", "rewind_within_a_step"
JOINED_STEPS = "joined_steps"
LEFT, RIGHT = "left", "right"


@dataclass(frozen=True)
class Proof:
    """The outputs that a division left unchanged in a trial, and why the others differed.

    An output in neither `joins` nor `faults` proved nothing: it was all NaN or empty, or rounding
    flipped some of its labels.
    """

    held: bool
    """Whether the division held, for some outputs at least."""
    fault: str = ""
    """Why it held for no output, if so."""
    joins: dict[str, int | None] = field(default_factory=dict)
    """The axis along which each proven output's portions join; None if the last is the whole."""
    faults: dict[str, str] = field(default_factory=dict)
    """The cause for each output that the trial refuted."""
    need_two_rows: list[str] = field(default_factory=list)
    """The outputs that have another shape in a micro-batch of one row."""
    side: str = ""
    """The side, `LEFT` or `RIGHT`, on which the shorter rows of joined steps are padded."""

    def refuting(self, outputs: Iterable[str], fault: str) -> "Proof":
        """Return a proof that no longer holds for some outputs."""
        faults = dict.fromkeys(outputs, fault) | self.faults
        joins = {name: axis for name, axis in self.joins.items() if name not in faults}
        return replace(self, held=bool(joins), joins=joins, faults=faults)

    def fault_for(self, outputs: Iterable[str]) -> str | None:
        """Say why the division fails as a whole or for one of the outputs, or return None."""
        faults = (f"{name!r} {self.faults[name]}" for name in outputs if name in self.faults)
        return self.fault or next(faults, None)

    def unproven(self, outputs: Iterable[str]) -> str | None:
        """Say why the outputs cannot be had in portions, or return None if all are proven.

        Unlike `fault_for`, this also objects to an output of which the trial proved nothing.
        """
        unknown = (name for name in outputs if name not in self.joins)
        idle = (
            f"{name!r} was all NaN or empty in the trial, or rounding flipped some of its labels, "
            "which proves nothing"
            for name in unknown
        )
        return self.fault_for(outputs) or next(idle, None)
