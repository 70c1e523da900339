"""An ordering divided into parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from ..balance.load import Span
from ..graph.contents import PartContents, part_contents
from .ordering import Ordering


class Placement(NamedTuple):
    """Which parts an accelerator can run."""

    forced_by: Sequence[Sequence[str]]
    """For each part, the types of the nodes that keep it on the CPU."""
    share: float
    """The fraction of the model's FLOPs that is in the accelerator's parts."""


@dataclass(frozen=True)
class Partition:
    """Where the cuts fall in an ordering, and so what each part holds."""

    ordering: Ordering
    positions: list[int]
    """The positions of the cuts, with both ends of the ordering."""
    named: Sequence[Sequence[str]] = ()
    """For each cut, the tensors that the caller asked for, which come first in its boundary."""
    placement: Placement | None = None

    def forced_by(self, part: int) -> Sequence[str]:
        """Return the types of the nodes that keep a part on the CPU, if there are any."""
        return self.placement.forced_by[part] if self.placement else ()

    @property
    def spans(self) -> list[Span]:
        return list(pairwise(self.positions))

    @cached_property
    def contents(self) -> list[PartContents]:
        ordering, analysis = self.ordering, self.ordering.analysis
        groups = [ordering.order[start:stop] for start, stop in self.spans]
        flow, constants, depth = analysis.flow, analysis.task_constants, analysis.trunk.depth
        return part_contents(flow, constants, groups, depth, ordering.relay, self.named)
