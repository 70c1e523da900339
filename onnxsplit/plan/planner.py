"""Planning from top to bottom."""

from ..cuts.analysis import Analysis
from ..probe.workload import Workload
from ..rewrite.dedupe import Dedupe
from ..rewrite.duplicates import DuplicateFinder
from ..rewrite.request import Rewrite
from ..rewrite.strip import Strip
from .candidate import Candidate, rewrite_analysis
from .fixed_dims import fixing_of
from .goal import Goal
from .inner_cuts import open_for_cuts
from .rewrite_loop import divide_heavy_nodes
from .timing_loop import balance_by_time


def choose_plan(analysis: Analysis, goal: Goal, workload: Workload) -> Candidate:
    """Return the candidate to carry out, or raise InfeasibleError."""
    asked = [fixing_of(analysis, workload)] if goal.fix_dims else []
    asked += [Rewrite(Strip.kind)] * goal.strip + [Rewrite(Dedupe.kind)] * goal.dedupe
    duplicates = DuplicateFinder(analysis.model.store)
    analysis, applied = rewrite_analysis(analysis, asked, duplicates)
    if goal.fix_dims:
        workload = workload.for_open_axes(analysis.flow)
        analysis = workload.analyse(analysis.model)
    analysis, opened, goal = open_for_cuts(analysis, goal, duplicates)
    candidate = divide_heavy_nodes(Candidate.of(analysis, goal, duplicates, [*applied, *opened]))
    return balance_by_time(candidate, workload) if goal.balance == "time" else candidate
