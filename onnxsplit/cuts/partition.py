"""A schedule divided into parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ..balance.load import Run
from ..graph.contents import PartContents, part_contents
from .schedule import Schedule


@dataclass(frozen=True)
class Partition:
    """Where the cuts fall in a schedule, and so what each part holds."""

    schedule: Schedule
    positions: list[int]
    """Of the cuts, with both ends of the schedule."""
    named: Sequence[Sequence[str]] = ()
    """For each cut, the tensors that were asked for, which lead its boundary."""

    @property
    def runs(self) -> list[Run]:
        return list(pairwise(self.positions))

    @cached_property
    def contents(self) -> list[PartContents]:
        schedule, analysis = self.schedule, self.schedule.analysis
        groups = [schedule.order[start:stop] for start, stop in self.runs]
        flow, constants, depth = analysis.flow, analysis.step_constants, analysis.trunk.depth
        return part_contents(flow, constants, groups, depth, schedule.relay, self.named)
