"""One attempt at a plan: a rewritten model, and where it would be cut."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .errors import InfeasibleError
from .graph.analysis import Analysis
from .graph.partition import Share
from .model.write import ExternalData
from .parts.build import build_parts
from .parts.describe import encode_parts
from .plan.flops import estimate_flops
from .plan.goal import Goal
from .plan.planner import Layout, lay_out
from .plan.search import Search
from .progress import phase
from .rewrite.apply import Applied, apply_rewrites
from .rewrite.request import Rewrite
from .rewrite.twins import Twins


@dataclass(frozen=True)
class Draft:
    analysis: Analysis
    goal: Goal
    external_data: ExternalData
    twins: Twins
    rewrites: tuple[Applied, ...] = ()

    def rewritten(self, requests: Sequence[Rewrite]) -> "Draft":
        if not requests:
            return self
        with phase("rewrite"):
            model, applied = apply_rewrites(self.analysis.model, requests, self.twins)
        return replace(self, analysis=self.analysis.of(model), rewrites=(*self.rewrites, *applied))

    @cached_property
    def search(self) -> Search:
        return Search(self.analysis, self.goal.relay)

    @cached_property
    def costs(self) -> Sequence[float] | None:
        """Static costs. They also stand in for times, until the rewrites are settled."""
        return None if self.goal.balance == "size" else estimate_flops(self.analysis)

    @cached_property
    def outcome(self) -> Layout | InfeasibleError:
        try:
            return self.lay_out(self.costs)
        except InfeasibleError as error:
            return error

    @property
    def layout(self) -> Layout:
        if isinstance(self.outcome, InfeasibleError):
            raise self.outcome
        return self.outcome

    def lay_out(self, costs: Sequence[float] | None) -> Layout:
        with phase("choose cuts"):
            return lay_out(self.search, self.goal, costs, self._file_sizes)

    def _file_sizes(self, shares: Sequence[Share]) -> list[int]:
        parts = build_parts(self.analysis, shares)
        return [files.size for files in encode_parts(parts, self.external_data)]
