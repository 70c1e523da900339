"""Planning from top to bottom."""

from dataclasses import replace

from ..cuts.analysis import Analysis
from ..cuts.unsupported import find_unsupported
from ..probe.workload import Workload
from ..rewrite.dedupe import Dedupe
from ..rewrite.duplicates import DuplicateFinder
from ..rewrite.records import Rewrite
from ..rewrite.strip import Strip
from .accelerator import rewrites_to_prepare
from .candidate import Candidate, rewrite_analysis
from .fixed_dims import fixing_of, without_new_constants
from .goal import Goal
from .inner_cuts import open_for_cuts
from .rewrite_loop import divide_heavy_nodes
from .timing_loop import balance_by_time


def choose_plan(analysis: Analysis, goal: Goal, workload: Workload) -> Candidate:
    """Return the candidate to carry out, or raise InfeasibleError."""
    if goal.is_for_an_accelerator:
        names = goal.unsupported_names or ()
        goal = replace(goal, unsupported=find_unsupported(analysis, names, goal.supported_names))
    asked = [fixing_of(analysis, workload)] if goal.fix_dims else []
    asked += [Rewrite(Strip.kind)] * goal.strip + [Rewrite(Dedupe.kind)] * goal.dedupe
    duplicates = DuplicateFinder(analysis.model.store)
    original = analysis.flow
    analysis, applied = rewrite_analysis(analysis, asked, duplicates)
    if goal.fix_dims:
        workload = workload.for_open_axes(analysis.flow)
        analysis = workload.analyse(analysis.model)
        goal = without_new_constants(goal, original, analysis.flow)
    while goal.unsupported and (needed := rewrites_to_prepare(analysis, goal.unsupported)):
        analysis, prepared = rewrite_analysis(analysis, needed, duplicates)
        applied += prepared
    analysis, opened, goal = open_for_cuts(analysis, goal, duplicates)
    candidate = divide_heavy_nodes(Candidate.of(analysis, goal, duplicates, [*applied, *opened]))
    return balance_by_time(candidate, workload) if goal.balance == "time" else candidate
