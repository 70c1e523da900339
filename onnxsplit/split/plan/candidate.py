"""Candidates: the attempts at a plan that the rewrite loop and the timing loop compare."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...errors import InfeasibleError
from ...progress import phase
from ..balance.loads import Load
from ..cuts.analysis import Analysis
from ..cuts.ordering import Orderings, Partition
from ..rewrite.apply import apply_rewrites
from ..rewrite.rewriter import Applied, DuplicateFinder, Rewrite
from .choose import choose_partition
from .goal import Costs, Goal, heaviest_stage, load_of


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
    maps_weights: bool = False
    """Whether the machine has too little memory for sessions that copy the weights."""

    @classmethod
    def of(
        cls,
        analysis: Analysis,
        goal: Goal,
        duplicates: DuplicateFinder,
        rewrites: Sequence[Applied] = (),
        rough: bool = False,
    ) -> "Candidate":
        """Plan a model as it stands. `rewrites` records those that were already made to it."""
        # FLOPs also stand in for times, until the rewrites are settled.
        costs = None if goal.balance == "size" else analysis.flops
        orderings = Orderings(analysis, goal.relay)
        return cls(orderings, goal, costs, duplicates, tuple(rewrites))._partitioned(rough)

    def in_parts(self, n_parts: int) -> "Candidate":
        """Plan the same model again, for another number of parts."""
        return replace(self, goal=replace(self.goal, n_parts=n_parts))._partitioned()

    def with_costs(self, costs: Costs) -> "Candidate":
        """Plan the same model again, with other costs for its nodes."""
        return replace(self, costs=costs)._partitioned()

    def rewritten(self, rewrites: Sequence[Rewrite], rough: bool = False) -> "Candidate":
        """Make more rewrites, and plan the model that results."""
        if not rewrites:
            return self
        analysis, applied = rewrite_analysis(self.analysis, rewrites, self.duplicates)
        return Candidate.of(analysis, self.goal, self.duplicates, [*self.rewrites, *applied], rough)

    @property
    def is_lean(self) -> bool:
        """Whether the parts' sessions must keep to the estimated memory."""
        return bool(self.goal.max_memory or self.maps_weights)

    @property
    def analysis(self) -> Analysis:
        return self.orderings.analysis

    @property
    def partition(self) -> Partition:
        """The best partition. Reading it raises InfeasibleError if none fits."""
        if self.best_fit is None:
            raise InfeasibleError(self.refusal)
        return self.best_fit

    @cached_property
    def load(self) -> Load:
        """The load that is balanced, in bytes, FLOPs or seconds."""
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

    @property
    def task_loads(self) -> Sequence[float]:
        """Each node's load. Where no partition fits, that is its bytes, whatever the balance."""
        if self.best_fit and self.costs is not None:
            return self.costs
        return self.analysis.task_constants.task_sizes

    @property
    def even_load(self) -> float:
        """The load over speed that each part would have in an even plan.

        Where no partition fits, it is an even share of the bytes, or the lowest cap if less.
        """
        goal, total = self.goal, self.analysis.task_constants.total_size
        if not self.best_fit:
            return min(total / (goal.n_parts or 1), goal.max_size or total, *goal.max_memory)
        return sum(self.load.between(*span) for span in self.partition.spans) / sum(self.speeds)

    def is_even(self, within: float) -> bool:
        """Tell whether the heaviest part is within a factor of an even load.

        Where caps alone decide the number of parts, or with `fill`, any plan that fits will do.
        """
        if not self.best_fit:
            return False
        if self.goal.n_parts is None or self.goal.fill:
            return True
        return self.max_load <= within * self.even_load

    def improves_on(self, other: "Candidate", factor: float) -> bool:
        """Tell whether this has fewer parts or, with as many, is lighter by more than a factor.

        Any plan improves on a candidate that has none.
        """
        ours, theirs = self.best_fit, other.best_fit
        if ours and theirs and len(ours.spans) != len(theirs.spans):
            return len(ours.spans) < len(theirs.spans)
        return self.max_load * factor < other.max_load

    def _partitioned(self, rough: bool = False) -> "Candidate":
        try:
            best_fit = choose_partition(self.orderings, self.goal, self.costs, rough)
        except InfeasibleError as error:
            return replace(self, best_fit=None, refusal=str(error))
        return replace(self, best_fit=best_fit, refusal="")


def rewrite_analysis(
    analysis: Analysis, rewrites: Sequence[Rewrite], duplicates: DuplicateFinder
) -> tuple[Analysis, list[Applied]]:
    """Make some rewrites, and return the new model's analysis and the records of the rewrites."""
    if not rewrites:
        return analysis, []
    with phase("rewrite"):
        model, applied = apply_rewrites(analysis, rewrites, duplicates)
    return analysis.of(model), applied
