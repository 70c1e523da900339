"""Plan, rewrite, plan: dividing the nodes that hold a plan back.

A node is first divided finely, and the result planned like any model. Then the pieces that fell in
one part are joined again, so that no node ends in more pieces than the plan needs.
"""

from collections.abc import Sequence
from dataclasses import replace

from ..arguments import option
from ..balance.balancer import SLACK
from ..errors import InfeasibleError
from ..limits import MAX_CALL_DEPTH
from ..rewrite.apply import divider_of
from ..rewrite.dedupe import Dedupe
from ..rewrite.editor import Editor
from ..rewrite.records import Indivisible, Rewrite
from .bound import culprit
from .candidate import Candidate
from .search import TOLERANCE

_HEAVY_WRAPPERS = (0.5, 0)
"""Fractions of an even load. The light wrappers are opened only if nothing else fits."""
_HEAVY_OPERATORS = (0.5, 0.2, 0.08)
"""Fractions of an even load, tried in turn until the plan is even."""
_EVEN_ENOUGH = 1.05
_GRAIN, _MOST_PIECES = 0.02, 128
_WORTH_OPENING = 1.1
_MOST_TRIED = 8
_LARGEST_NODE_TRIED = 16 << 20
"""Dividing a forest loads it, which is too much to do for a hint."""

Notes = dict[str, None]
"""Sentences for the user, in order and each once."""


def divide_heavy_nodes(candidate: Candidate) -> Candidate:
    """Return the best candidate, with notes on what was left whole, or raise InfeasibleError."""
    goal, best = candidate.goal, candidate
    notes: Notes = {}
    if goal.named_cuts is None and goal.n_parts != 1:
        best = _divided_until_it_fits(candidate, notes)
        if not goal.slice:
            notes |= dict.fromkeys(_what_slicing_offers(candidate, best))
    if not best.best_fit:
        raise InfeasibleError(" ".join([best.refusal, *list(notes)[:2]]))
    return replace(best, notes=tuple(notes)) if notes and not _is_even(best, _EVEN_ENOUGH) else best


def _divided_until_it_fits(base: Candidate, notes: Notes) -> Candidate:
    for fraction in _HEAVY_WRAPPERS:
        if (best := _divided(base, fraction, notes)).best_fit:
            break
    return best


def _divided(base: Candidate, fraction: float, notes: Notes) -> Candidate:
    opened = _open_wrappers(base, fraction, notes)
    if not base.goal.slice:
        return opened
    sliced = _slice_operators(opened, notes)
    # Wrappers that were opened with no plan in sight stay open only if this plan needs them.
    return sliced if opened.best_fit or opened is base else _coarsened(base, sliced)


def _open_wrappers(base: Candidate, fraction: float, notes: Notes) -> Candidate:
    fine = _finely_opened(base, fraction, notes)
    if fine is base:
        return base
    opened = _coarsened(base, fine)
    if base.goal.dedupe and len(opened.rewrites) > len(base.rewrites):
        deduped = opened.rewritten([Rewrite(Dedupe.kind)])
        opened = deduped if deduped.best_fit else opened
    return opened if not base.best_fit or _improves(opened, base, _WORTH_OPENING) else base


def _finely_opened(candidate: Candidate, fraction: float, notes: Notes) -> Candidate:
    """Open heavy wrappers level by level, for as long as the plan is held back."""
    for _ in range(MAX_CALL_DEPTH):
        if _is_even(candidate, TOLERANCE):
            break
        final = {piece for each in candidate.rewrites if each.final for piece in each.pieces}
        writes = candidate.analysis.flow.writes
        heavy = _heavy(
            candidate, max(fraction, _HEAVY_WRAPPERS[0] if candidate.best_fit else 0), wrappers=True
        )
        tasks = [task for task in heavy if final.isdisjoint(writes[task])]
        if not (rewrites := _finest_rewrites(candidate, tasks, notes)):
            break
        candidate = candidate.rewritten(rewrites, rough=True)
    return candidate


def _slice_operators(base: Candidate, notes: Notes) -> Candidate:
    """Divide ever lighter operators, for as long as the plan is uneven."""
    best = base
    for fraction in _HEAVY_OPERATORS:
        if _is_even(best, _EVEN_ENOUGH):
            break
        told = notes if fraction == _HEAVY_OPERATORS[0] else {}
        if rewrites := _finest_rewrites(base, _heavy(base, fraction, wrappers=False), told):
            sliced = _coarsened(base, base.rewritten(rewrites, rough=True))
            if not best.best_fit or _improves(sliced, best, SLACK):
                best = sliced
    return best


def _finest_rewrites(candidate: Candidate, tasks: Sequence[int], notes: Notes) -> list[Rewrite]:
    if not tasks:
        return []
    analysis, editor, rewrites = candidate.analysis, Editor(candidate.analysis.model), []
    loads, grain = _task_loads(candidate), _GRAIN * _even_load(candidate) or 1
    for task in tasks:
        pieces = min(max(round(loads[task] / grain), 2), _MOST_PIECES)
        try:
            rewrites.append(divider_of(analysis.flow, task).finest(analysis, editor, task, pieces))
        except Indivisible as reason:
            notes[f"{analysis.flow.label(task)} is left whole: {reason}."] = None
    return rewrites


def _coarsened(base: Candidate, fine: Candidate) -> Candidate:
    """Redo the rewrites from `base` to `fine`, dividing only where the plan cuts."""
    if not fine.best_fit:
        return fine
    part_of = {
        name: part
        for part, contents in enumerate(fine.partition.contents)
        for task in contents.tasks
        for name in fine.analysis.flow.writes[task]
    }
    rewrites: list[Rewrite] = []
    targets: set[str] = set()
    for applied in reversed(fine.rewrites[len(base.rewrites) :]):
        holds_a_later_one = not targets.isdisjoint(applied.pieces)
        parts = [part_of.get(piece) for piece in applied.pieces]
        if holds_a_later_one or len(set(parts) - {None}) > 1:
            rewrites.append(applied.joined_within(parts))
            targets.add(applied.rewrite.target)
    coarse = base.rewritten(rewrites[::-1])
    return fine if _improves(fine, coarse, _WORTH_OPENING) else coarse


def _what_slicing_offers(base: Candidate, candidate: Candidate) -> list[str]:
    """Where slicing looks worth it, plan with it, so as to promise only what it gives."""
    if _is_even(candidate, TOLERANCE):
        return []
    analysis, loads, flag = candidate.analysis, _task_loads(candidate), option("slice", True)
    tasks = sorted(_heavy(candidate, _HEAVY_OPERATORS[0], wrappers=False), key=loads.__getitem__)
    if not tasks:
        return []
    flow, editor = analysis.flow, Editor(analysis.model)
    divisible: list[int] = []
    while tasks and len(divisible) < _MOST_TRIED:
        if not divider_of(flow, tasks[-1]).looks_divisible(editor, flow.nodes[tasks[-1]]):
            break
        divisible.append(tasks.pop())
    reachable = max([_even_load(candidate), *(loads[task] for task in tasks[-1:])])
    if not divisible or reachable * _WORTH_OPENING > candidate.max_load:
        return []
    heaviest = culprit(analysis, divisible[0])
    if any(analysis.model.nodes[task].size > _LARGEST_NODE_TRIED for task in divisible):
        return [f"{flag} can divide the {heaviest}."]
    sliced = _divided_until_it_fits(replace(base, goal=replace(base.goal, slice=True)), {})
    if not _improves(sliced, candidate, _WORTH_OPENING):
        return []
    if not candidate.best_fit:
        return [f"Or pass {flag} to divide the heaviest {flow.ops[divisible[0]]}."]
    if candidate.goal.balance == "time":  # which has not been measured yet
        return [f"{flag} can divide the {heaviest}."]
    return [
        f"{flag} would divide the {heaviest}, and bring the heaviest "
        f"part down to about {sliced.max_load / candidate.max_load:.0%} of what it is now."
    ]


def _task_loads(candidate: Candidate) -> Sequence[float]:
    """Where nothing fits, bytes are what blocks the plan, whatever the balance."""
    if candidate.best_fit and candidate.costs is not None:
        return candidate.costs
    return candidate.analysis.task_constants.task_sizes


def _even_load(candidate: Candidate) -> float:
    """Return each part's load over its speed, if the plan were even."""
    goal, total = candidate.goal, candidate.analysis.task_constants.total_size
    if not candidate.best_fit:
        return min(total / (goal.n_parts or 1), goal.max_size or total, *goal.max_memory)
    loads = (candidate.load.between(*span) for span in candidate.partition.spans)
    return sum(loads) / sum(candidate.speeds)


def _heavy(candidate: Candidate, fraction: float, wrappers: bool) -> list[int]:
    """Return the wrappers, or the other tasks, that outweigh a fraction of an even load."""
    flow, loads = candidate.analysis.flow, _task_loads(candidate)
    least, unsupported = fraction * _even_load(candidate), candidate.goal.unsupported
    return [
        task
        for task in flow.tasks
        if loads[task] > least
        and divider_of(flow, task).opens_wrappers == wrappers
        and task in flow.live
        and not (unsupported and unsupported.names(flow.nodes[task]))  # and not its pieces
    ]


def _is_even(candidate: Candidate, within: float) -> bool:
    """Where caps alone decide the number of parts, any plan that fits will do."""
    if not candidate.best_fit:
        return False
    goal = candidate.goal
    return goal.n_parts is None or goal.fill or candidate.max_load <= within * _even_load(candidate)


def _improves(new: Candidate, old: Candidate, factor: float) -> bool:
    """A plan that fits is better than none, then fewer parts are, then a lighter heaviest part."""
    if new.best_fit and old.best_fit and len(new.best_fit.spans) != len(old.best_fit.spans):
        return len(new.best_fit.spans) < len(old.best_fit.spans)
    return new.max_load * factor < old.max_load
