"""One attempt at a plan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ..balance.load import Load
from ..cuts.analysis import Analysis
from ..cuts.ordering import Orderings
from ..cuts.partition import Partition
from ..errors import InfeasibleError
from ..progress import phase
from ..rewrite.apply import apply_rewrites
from ..rewrite.duplicates import DuplicateFinder
from ..rewrite.records import Applied, Rewrite
from .choose import choose_partition
from .flops import estimate_flops
from .goal import Goal
from .loads import Costs, heaviest_stage, load_of


@dataclass(frozen=True)
class Candidate:
    """A model after some rewrites, with its best partition or the reason that none fits."""

    orderings: Orderings
    goal: Goal
    costs: Costs
    duplicates: DuplicateFinder
    rewrites: tuple[Applied, ...] = ()
    best_fit: Partition | None = None
    refusal: str = ""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        analysis: Analysis,
        goal: Goal,
        duplicates: DuplicateFinder,
        rewrites: Sequence[Applied] = (),
        rough: bool = False,
    ) -> "Candidate":
        # FLOPs also stand in for times, until the rewrites are settled.
        costs = None if goal.balance == "size" else estimate_flops(analysis)
        orderings = Orderings(analysis, goal.relay)
        return cls(orderings, goal, costs, duplicates, tuple(rewrites))._partitioned(rough)

    def in_parts(self, n_parts: int) -> "Candidate":
        return replace(self, goal=replace(self.goal, n_parts=n_parts))._partitioned()

    def with_costs(self, costs: Costs) -> "Candidate":
        return replace(self, costs=costs)._partitioned()

    def rewritten(self, rewrites: Sequence[Rewrite], rough: bool = False) -> "Candidate":
        if not rewrites:
            return self
        analysis, applied = rewrite_analysis(self.analysis, rewrites, self.duplicates)
        return Candidate.of(analysis, self.goal, self.duplicates, [*self.rewrites, *applied], rough)

    @property
    def analysis(self) -> Analysis:
        return self.orderings.analysis

    @property
    def partition(self) -> Partition:
        if self.best_fit is None:
            raise InfeasibleError(self.refusal)
        return self.best_fit

    @cached_property
    def load(self) -> Load:
        """What is balanced: bytes, FLOPs or seconds."""
        return load_of(self.partition.ordering, self.costs)

    @property
    def speeds(self) -> Sequence[float]:
        return self.goal.speeds_for(len(self.partition.spans))

    @property
    def max_load(self) -> float:
        """The heaviest stage's load, with its speed and links; infinite if no partition fits."""
        if self.best_fit is None:
            return math.inf
        loads = [self.load.between(*span) for span in self.best_fit.spans]
        return heaviest_stage(self.best_fit, self.goal, loads)

    def _partitioned(self, rough: bool = False) -> "Candidate":
        try:
            best_fit = choose_partition(self.orderings, self.goal, self.costs, rough)
        except InfeasibleError as error:
            return replace(self, best_fit=None, refusal=str(error))
        return replace(self, best_fit=best_fit, refusal="")


def rewrite_analysis(
    analysis: Analysis, rewrites: Sequence[Rewrite], duplicates: DuplicateFinder
) -> tuple[Analysis, list[Applied]]:
    if not rewrites:
        return analysis, []
    with phase("rewrite"):
        model, applied = apply_rewrites(analysis, rewrites, duplicates)
    return analysis.of(model), applied
