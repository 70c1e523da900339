"""A schedule divided into parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ..balance.load import Run
from ..graph.contents import PartContents, part_contents
from .schedule import Schedule


class Placement(NamedTuple):
    """Which parts an accelerator can run."""

    forced_by: Sequence[Sequence[str]]
    """For each part, the types of the nodes that keep it on the CPU."""
    share: float
    """Of the FLOPs, that in the other parts."""


@dataclass(frozen=True)
class Partition:
    """Where the cuts fall in a schedule, and so what each part holds."""

    schedule: Schedule
    positions: list[int]
    """Of the cuts, with both ends of the schedule."""
    named: Sequence[Sequence[str]] = ()
    """For each cut, the tensors that were asked for, which lead its boundary."""
    placement: Placement | None = None

    def forced_by(self, part: int) -> Sequence[str]:
        return self.placement.forced_by[part] if self.placement else ()

    @property
    def runs(self) -> list[Run]:
        return list(pairwise(self.positions))

    @cached_property
    def contents(self) -> list[PartContents]:
        schedule, analysis = self.schedule, self.schedule.analysis
        groups = [schedule.order[start:stop] for start, stop in self.runs]
        flow, constants, depth = analysis.flow, analysis.step_constants, analysis.trunk.depth
        return part_contents(flow, constants, groups, depth, schedule.relay, self.named)
