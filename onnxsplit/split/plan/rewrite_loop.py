"""Dividing the nodes that are too heavy for an even plan, by planning again after each rewrite.

There are two kinds of such nodes. A *wrapper*, which is an If or a call of a local function, is
opened whenever that helps. An operator is sliced only if the goal allows it.

Either kind goes through the same two moves. First the heavy nodes are divided into many small
pieces, and that *fine* model is planned like any other. Then the rewrites are made again, dividing
only where that plan cuts, which gives the *coarse* model that is kept.
"""

from collections.abc import Sequence
from dataclasses import replace

from ...arguments import option
from ...errors import MAX_CALL_DEPTH
from ...progress import note
from ..balance.loads import AS_LIGHT, EVEN_ENOUGH, TOLERABLE, WORTH_A_REWRITE
from ..rewrite.apply import divider_of
from ..rewrite.dedupe import Dedupe
from ..rewrite.editor import Editor
from ..rewrite.rewriter import Indivisible, Rewrite
from .bound import culprit
from .candidate import Candidate

HEAVY = 0.5
"""A node is heavy from this fraction of an even load."""

_LIGHTER_OPERATORS = (0.2, 0.08)
"""The fractions from which operators are sliced, if slicing the heavy ones leaves a plan uneven."""
_PIECE, _MOST_PIECES = 0.02, 128
"""A fine piece has this fraction of an even load, unless that makes too many."""

Notes = dict[str, None]
"""Sentences for the user, in order and each once."""

_MOST_TRIED = 8
_LARGEST_NODE_TRIED = 16 << 20
"""The bytes of the largest node that is sliced for a hint. Dividing a forest loads all of it."""


def divide_heavy_nodes(base: Candidate, notes: Notes) -> Candidate:
    """Return the best candidate that dividing nodes gives, and add `notes` on those left whole.

    Only if no plan fits once the heavy wrappers are open are the light ones opened too.
    """
    divided = _opened_and_sliced(base, HEAVY, notes)
    return divided if divided.best_fit else _opened_and_sliced(base, 0, notes)


def _opened_and_sliced(base: Candidate, fraction: float, notes: Notes) -> Candidate:
    """Open the wrappers above a `fraction` of an even load, and then slice if allowed."""
    opened = _with_wrappers_opened(base, fraction, notes)
    if not base.goal.slice:
        return opened
    sliced = _with_operators_sliced(opened, notes)
    if opened.best_fit or opened is base:
        return sliced
    # Opening alone gave no plan to be coarsened by, so the wrappers are still in fine pieces.
    return _coarsened(base, sliced)


def _with_wrappers_opened(base: Candidate, fraction: float, notes: Notes) -> Candidate:
    """Return the model with wrappers opened, if that makes a plan possible or clearly lighter."""
    fine = _finely_opened(base, fraction, notes)
    if fine is base:
        return base
    opened = _coarsened(base, fine)
    if base.goal.dedupe and len(opened.rewrites) > len(base.rewrites):
        deduped = opened.rewritten([Rewrite(Dedupe.kind)])  # opening may have laid bare duplicates
        opened = deduped if deduped.best_fit else opened
    if base.best_fit and not opened.improves_on(base, WORTH_A_REWRITE):
        note("opening the heavy If nodes and function calls gains too little, so they stay whole")
        return base
    return opened


def _finely_opened(candidate: Candidate, fraction: float, notes: Notes) -> Candidate:
    """Open wrappers, and then the wrappers within them, for as long as the plan is uneven."""
    for _ in range(MAX_CALL_DEPTH):
        if candidate.is_even(TOLERABLE):
            break
        heavy = heavy_tasks(candidate, HEAVY if candidate.best_fit else fraction, wrappers=True)
        # The pieces of an If are Ifs again, which must not be opened a second time.
        final = {piece for each in candidate.rewrites if each.final for piece in each.pieces}
        tasks = [task for task in heavy if final.isdisjoint(candidate.analysis.flow.writes[task])]
        if not (rewrites := _finest_rewrites(candidate, tasks, notes)):
            break
        candidate = candidate.rewritten(rewrites, rough=True)
    return candidate


def _with_operators_sliced(base: Candidate, notes: Notes) -> Candidate:
    """Slice the heavy operators, and then ever lighter ones, for as long as the plan is uneven."""
    best = base
    for fraction in (HEAVY, *_LIGHTER_OPERATORS):
        if best.is_even(EVEN_ENOUGH):
            break
        tasks = heavy_tasks(base, fraction, wrappers=False)
        # That a light operator cannot be sliced is not worth a note.
        if rewrites := _finest_rewrites(base, tasks, notes if fraction == HEAVY else {}):
            sliced = _coarsened(base, base.rewritten(rewrites, rough=True))
            if not best.best_fit or sliced.improves_on(best, AS_LIGHT):
                best = sliced
    return best


def _finest_rewrites(candidate: Candidate, tasks: Sequence[int], notes: Notes) -> list[Rewrite]:
    """Return a rewrite into fine pieces for each task, or add a note if it cannot be divided."""
    if not tasks:
        return []
    analysis, editor, rewrites = candidate.analysis, Editor(candidate.analysis.model), []
    piece_load = _PIECE * candidate.even_load or 1
    for task in tasks:
        pieces = min(max(round(candidate.task_loads[task] / piece_load), 2), _MOST_PIECES)
        try:
            rewrites.append(divider_of(analysis.flow, task).finest(analysis, editor, task, pieces))
        except Indivisible as reason:
            notes[f"{analysis.flow.label(task)} is left whole: {reason}."] = None
    return rewrites


def _coarsened(base: Candidate, fine: Candidate) -> Candidate:
    """Make the rewrites from `base` to `fine` again, dividing only where the fine plan cuts.

    A rewrite whose pieces all fell in one part is dropped, unless one of those pieces is the target
    of a rewrite that stays. The fine model is kept after all if its plan is clearly lighter.
    """
    if not fine.best_fit:
        return fine
    part_of = {
        name: part
        for part, contents in enumerate(fine.partition.contents)
        for task in contents.tasks
        for name in fine.analysis.flow.writes[task]
    }
    kept: list[Rewrite] = []
    targets: set[str] = set()
    for applied in reversed(fine.rewrites[len(base.rewrites) :]):
        parts = [part_of.get(piece) for piece in applied.pieces]
        is_cut = len(set(parts) - {None}) > 1
        if is_cut or not targets.isdisjoint(applied.pieces):
            kept.append(applied.joined_within(parts))
            targets.add(applied.rewrite.target)
    coarse = base.rewritten(kept[::-1])
    return fine if fine.improves_on(coarse, WORTH_A_REWRITE) else coarse


def heavy_tasks(candidate: Candidate, fraction: float, wrappers: bool) -> list[int]:
    """Return the wrappers, or else the other tasks, above a `fraction` of an even load.

    A node that the caller has sent to the CPU by name is left out, since its pieces would have
    other names.
    """
    flow, unsupported = candidate.analysis.flow, candidate.goal.unsupported
    loads, least_load = candidate.task_loads, fraction * candidate.even_load
    return [
        task
        for task in flow.tasks
        if loads[task] > least_load
        and divider_of(flow, task).opens_wrappers == wrappers
        and task in flow.live
        and not (unsupported and unsupported.is_named(flow.nodes[task]))
    ]


def slicing_hint(base: Candidate, best: Candidate) -> str | None:
    """Return a sentence on what slicing would gain over the `best` plan of `base`, if it is much.

    Unless a node is too large to try, the model is planned with slicing first, so that the hint
    promises only what the flag gives.
    """
    if best.is_even(TOLERABLE) or not (divisible := _worth_slicing(best)):
        return None
    analysis, flag = best.analysis, option("slice", True)
    heaviest = culprit(analysis, divisible[0])
    if any(analysis.model.nodes[task].size > _LARGEST_NODE_TRIED for task in divisible):
        return f"{flag} can divide the {heaviest}."
    sliced = divide_heavy_nodes(replace(base, goal=replace(base.goal, slice=True)), {})
    if not sliced.improves_on(best, WORTH_A_REWRITE):
        return None
    if not best.best_fit:
        return f"Or pass {flag} to divide the heaviest {analysis.flow.ops[divisible[0]]}."
    if best.goal.balance == "time":  # no times have been measured yet
        return f"{flag} can divide the {heaviest}."
    return (
        f"{flag} would divide the {heaviest}, and bring the heaviest "
        f"part down to about {sliced.max_load / best.max_load:.0%} of what it is now."
    )


def _worth_slicing(candidate: Candidate) -> list[int]:
    """Return the heaviest tasks that look divisible, if the plan would be lighter without them."""
    loads, flow = candidate.task_loads, candidate.analysis.flow
    remaining = sorted(heavy_tasks(candidate, HEAVY, wrappers=False), key=loads.__getitem__)
    if not remaining:
        return []
    editor = Editor(flow.model)
    divisible: list[int] = []
    while remaining and len(divisible) < _MOST_TRIED:
        if not divider_of(flow, remaining[-1]).looks_divisible(editor, flow.nodes[remaining[-1]]):
            break
        divisible.append(remaining.pop())
    reachable = max(candidate.even_load, loads[remaining[-1]] if remaining else 0)
    return divisible if reachable * WORTH_A_REWRITE <= candidate.max_load else []
