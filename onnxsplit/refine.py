"""Plan, rewrite, plan: dividing the nodes that hold a plan back.

A node is first divided finely, and the result planned like any model. Then the pieces that fell in
one part are joined again, so that no node ends in more pieces than the plan needs.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from .draft import Draft
from .errors import InfeasibleError
from .limits import MAX_CALL_DEPTH
from .plan.balance import SLACK
from .plan.bound import culprit
from .plan.search import TOLERANCE
from .rewrite.apply import Applied, finest, is_wrapper, looks_divisible
from .rewrite.request import Indivisible, Rewrite

_HEAVY_WRAPPER = 0.5
_HEAVY_OPERATORS = (0.5, 0.2, 0.08)
"""Shares of a fair part, tried in turn until the plan is even."""
_EVEN_ENOUGH = 1.05
_GRAIN, _MOST_PIECES = 0.02, 128
_WORTH_OPENING = 1.1
_MOST_TRIED = 8


def refine(draft: Draft, may_slice: bool, may_dedupe: bool) -> tuple[Draft, list[str]]:
    """Return the best draft, and notes on what was left whole."""
    if draft.goal.cuts is not None or draft.goal.n_parts == 1:
        return draft, []
    notes: dict[str, None] = {}
    best = draft
    fine = _open_wrappers(draft, notes)
    if fine is not draft:
        opened = _coarsened(draft, fine)
        if may_dedupe and len(opened.rewrites) > len(draft.rewrites):
            opened = opened.rewritten([Rewrite("dedupe")])
        if _weight(draft) == math.inf or _improves(opened, draft, _WORTH_OPENING):
            best = opened
    if may_slice:
        best = _slice_operators(best, notes)
    else:
        notes |= dict.fromkeys(_what_slicing_offers(best))
    if isinstance(best.outcome, InfeasibleError):
        raise InfeasibleError(" ".join([str(best.outcome), *list(notes)[:2]]))
    return best, [] if _is_even(best, _EVEN_ENOUGH) else list(notes)


def _slice_operators(base: Draft, notes: dict[str, None]) -> Draft:
    """Divide ever lighter operators, for as long as the plan is uneven."""
    best = base
    for share in _HEAVY_OPERATORS:
        if _is_even(best, _EVEN_ENOUGH):
            break
        told = notes if share == _HEAVY_OPERATORS[0] else {}
        if requests := _requests(base, _heavy(base, share, wrappers=False), told):
            sliced = _coarsened(base, base.rewritten(requests))
            if _weight(best) == math.inf or _improves(sliced, best, SLACK):
                best = sliced
    return best


def _open_wrappers(draft: Draft, notes: dict[str, None]) -> Draft:
    """Open heavy wrappers level by level, for as long as the plan is held back."""
    opened: set[str] = set()
    for _ in range(MAX_CALL_DEPTH):
        if _is_even(draft, TOLERANCE):
            break
        flow = draft.analysis.flow
        steps = _heavy(draft, 0 if _weight(draft) == math.inf else _HEAVY_WRAPPER, wrappers=True)
        steps = [step for step in steps if opened.isdisjoint(flow.writes[step])]
        if not (requests := _requests(draft, steps, notes)):
            break
        draft = draft.rewritten(requests)
        opened.update(p for a in draft.rewrites if a.request.kind == "open" for p in a.pieces)
    return draft


def _requests(draft: Draft, steps: Sequence[int], notes: dict[str, None]) -> list[Rewrite]:
    requests, weights, fair = [], _weights(draft), _fair_share(draft)
    for step in steps:
        pieces = min(max(round(weights[step] / (_GRAIN * fair or 1)), 2), _MOST_PIECES)
        try:
            requests.append(finest(draft.analysis, step, pieces))
        except Indivisible as reason:
            notes[f"{draft.analysis.flow.label(step)} is left whole: {reason}."] = None
    return requests


def _coarsened(base: Draft, fine: Draft) -> Draft:
    """Redo the rewrites from `base` to `fine`, dividing only where the plan cuts."""
    if isinstance(fine.outcome, InfeasibleError):
        return fine
    flow = fine.analysis.flow
    part_of = {
        name: part
        for part, share in enumerate(fine.outcome.shares)
        for step in share.steps
        for name in flow.writes[step]
    }
    requests: list[Rewrite] = []
    for applied in reversed(fine.rewrites[len(base.rewrites) :]):
        holds_a_later_one = any(request.target in applied.pieces for request in requests)
        parts = [part_of[piece] for piece in applied.pieces if piece in part_of]
        if holds_a_later_one or len(set(parts)) > 1:
            requests.insert(0, replace(applied.request, cuts=_needed_cuts(applied, part_of)))
    coarse = base.rewritten(requests)
    return fine if _improves(fine, coarse, _WORTH_OPENING) else coarse


def _needed_cuts(applied: Applied, part_of: dict[str, int]) -> tuple[int, ...]:
    cuts, parts = applied.request.cuts, [part_of.get(piece) for piece in applied.pieces]
    if applied.request.kind in ("inline", "open"):
        return tuple(cut for cut, (a, b) in zip(cuts, pairwise(parts), strict=False) if a != b)
    # Slices are alike and may be planned in any order, so only their number in each part matters.
    counts = [count for _, count in sorted(Counter(p or 0 for p in parts).items())]
    return tuple(cuts[total - 1] for total in accumulate(counts[:-1]))


def _what_slicing_offers(draft: Draft) -> list[str]:
    if _is_even(draft, TOLERANCE):
        return []
    weights, fair = _weights(draft), _fair_share(draft)
    steps = sorted(_heavy(draft, _HEAVY_OPERATORS[0], wrappers=False), key=weights.__getitem__)
    divisible: list[int] = []
    while steps and len(divisible) < _MOST_TRIED and looks_divisible(draft.analysis, steps[-1]):
        divisible.append(steps.pop())
    if divisible and _weight(draft) == math.inf:
        return [f"Or pass --slice to divide the heaviest {draft.analysis.flow.ops[divisible[0]]}."]
    reachable = max([fair, *(weights[step] for step in steps[-1:])])
    if not divisible or reachable * _WORTH_OPENING > draft.layout.choice.weight:
        return []
    return [
        f"--slice would divide the {culprit(draft.analysis, divisible[0])}, and bring the heaviest "
        f"part down to about {reachable / draft.layout.choice.weight:.0%} of what it is now."
    ]


def _weights(draft: Draft) -> Sequence[float]:
    blocked = isinstance(draft.outcome, InfeasibleError)  # by bytes, whatever the balance
    return draft.analysis.luggage.weight if draft.costs is None or blocked else draft.costs


def _fair_share(draft: Draft) -> float:
    """Return what a part would weigh if the plan were even."""
    goal, total = draft.goal, draft.analysis.luggage.total
    if isinstance(draft.outcome, InfeasibleError):
        return min(total / (goal.n_parts or 1), goal.max_size or total, *goal.max_memory)
    choice = draft.outcome.choice
    load = choice.line.size if draft.costs is None else choice.line.cost(draft.costs)
    speeds = goal.speeds_for(len(choice.cuts) - 1)
    return sum(load.between(*run) for run in pairwise(choice.cuts)) / sum(speeds)


def _heavy(draft: Draft, share: float, wrappers: bool) -> list[int]:
    analysis, weights, least = draft.analysis, _weights(draft), share * _fair_share(draft)
    return [
        step
        for step in analysis.flow.steps
        if weights[step] > least
        and is_wrapper(analysis, step) == wrappers
        and step in analysis.flow.live
    ]


def _weight(draft: Draft) -> float:
    return math.inf if isinstance(draft.outcome, InfeasibleError) else draft.outcome.choice.weight


def _is_even(draft: Draft, within: float) -> bool:
    """Where caps alone decide the number of parts, any plan that fits will do."""
    if isinstance(draft.outcome, InfeasibleError):
        return False
    if draft.goal.n_parts is None:
        return True
    return _weight(draft) <= within * _fair_share(draft)


def _improves(new: Draft, old: Draft, factor: float) -> bool:
    if math.inf in (_weight(new), _weight(old)):
        return _weight(new) < _weight(old)
    fewer = len(new.layout.shares) - len(old.layout.shares)
    return fewer < 0 if fewer else _weight(new) * factor < _weight(old)
