"""The planner: it rewrites a model as the goal asks, and then chooses where to cut it."""

from dataclasses import replace
from functools import partial

from ..balance.load import EVEN_ENOUGH
from ..cuts.analysis import Analysis
from ..cuts.unsupported import find_unsupported
from ..errors import InfeasibleError
from ..probe.workload import Workload
from ..progress import note
from ..rewrite.dedupe import Dedupe
from ..rewrite.duplicates import DuplicateFinder
from ..rewrite.records import Rewrite
from ..rewrite.strip import Strip
from ..units import first_few, plural
from .accelerator import rewrites_to_prepare
from .candidate import Candidate, rewrite_analysis
from .fixed_dims import fixing_of, without_new_constants
from .goal import Goal
from .inner_cuts import open_for_cuts
from .machine import fit_to_machine
from .rewrite_loop import Notes, divide_heavy_nodes
from .slicing_hint import slicing_hint
from .timing_loop import Timer, balance_by_time


def choose_plan(analysis: Analysis, goal: Goal, workload: Workload, timer: Timer) -> Candidate:
    """Return the candidate to carry out, or raise InfeasibleError."""
    plan = partial(_plan, analysis, workload=workload, timer=timer)
    chosen = plan(goal) if goal.machine is None else fit_to_machine(plan, goal, analysis)
    _log_the_choice(chosen)
    return chosen


def _plan(analysis: Analysis, goal: Goal, workload: Workload, timer: Timer) -> Candidate:
    """Rewrite a model and cut it.

    The rewrites that the goal asks for come first, then those that an accelerator or a named cut
    needs. The rewrite loop follows and, for a balance by time, the timing loop.
    """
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
    candidate = best_plan_of(Candidate.of(analysis, goal, duplicates, [*applied, *opened]))
    return balance_by_time(candidate, timer) if goal.balance == "time" else candidate


def best_plan_of(base: Candidate) -> Candidate:
    """Divide a candidate's heavy nodes where that helps, or raise InfeasibleError.

    A plan that stays uneven gets notes on what was left whole, and on what slicing would gain.
    """
    goal, best = base.goal, base
    notes: Notes = {}
    if goal.named_cuts is None and goal.n_parts != 1:
        best = divide_heavy_nodes(base, notes)
        if not goal.slice and (hint := slicing_hint(base, best)):
            notes[hint] = None
    if not best.best_fit:
        raise InfeasibleError(" ".join([best.refusal, *list(notes)[:2]]))
    return replace(best, notes=tuple(notes)) if notes and not best.is_even(EVEN_ENOUGH) else best


def _log_the_choice(chosen: Candidate) -> None:
    for applied in chosen.rewrites:
        note(f"kept a rewrite: {applied.summary}")
    parts = chosen.partition.contents
    cuts = [repr(contents.boundary[0]) for contents in parts if contents.boundary]
    note(f"chose {plural(len(parts), 'part')}" + (f", cut at {first_few(cuts, 8)}" if cuts else ""))
