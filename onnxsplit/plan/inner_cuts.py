"""Planning named cuts that fall inside an If, by opening the If and cutting between its pieces."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..cuts.analysis import Analysis
from ..cuts.named import in_scope, named_exactly, separated
from ..errors import InfeasibleError
from ..rewrite.branches import Branch
from ..rewrite.duplicates import DuplicateFinder
from ..rewrite.editor import Editor
from ..rewrite.open_if import Opening
from ..rewrite.records import Applied
from .candidate import rewrite_analysis
from .goal import Goal


class _Inside(NamedTuple):
    """A place in an If: its task, and how many of its `Opening`'s groups come before the place."""

    task: int
    place: int


def open_for_cuts(
    analysis: Analysis, goal: Goal, duplicates: DuplicateFinder
) -> tuple[Analysis, list[Applied], Goal]:
    """Open each If that a named cut falls in.

    Return the new analysis, the rewrites that were made, and a goal whose cuts name the pieces
    instead of what is in them.
    """
    flow = analysis.flow
    ifs = [task for task in flow.tasks if flow.ops[task] == "If" and task in flow.live]
    if not (goal.named_cuts and ifs):
        return analysis, [], goal
    editor = Editor(analysis.model)
    openings = {task: Opening(analysis, editor, task) for task in ifs}
    cuts = [separated(flow, names) for names in goal.named_cuts]
    inside = {n: at for names in cuts for n in names if (at := _find(analysis, openings, n))}
    places = defaultdict(list)
    for task, place in sorted(set(inside.values())):
        if place < len(openings[task].groups):
            places[task].append(place)
    rewrites = [openings[task].at(places[task]) for task in places]
    opened, applied = rewrite_analysis(analysis, rewrites, duplicates)
    pieces = {
        _Inside(task, place): piece
        for task, each in zip(places, applied, strict=True)
        for place, piece in zip(
            [*places[task], len(openings[task].groups)], each.pieces, strict=True
        )
    }
    ends = {name: pieces.get(at) or flow.writes[at.task][0] for name, at in inside.items()}
    outside = {name for name in inside if name not in flow.producer and in_scope(analysis, name)}
    named_cuts = tuple(
        (*(ends.get(name, name) for name in names), *sorted(outside.intersection(names)))
        for names in cuts
    )
    return opened, applied, replace(goal, named_cuts=named_cuts)


def _find(analysis: Analysis, openings: dict[int, Opening], name: str) -> _Inside | None:
    """Return the place in an If that a name stands for, or None if it stands for none.

    A tensor or a node wins over a scope. A scope may extend from the outer graph into an If.
    """
    flow = analysis.flow

    def exactly(branch: Branch) -> list[int]:
        return named_exactly(branch.flow, branch.prefix + name) or named_exactly(branch.flow, name)

    def by_scope(branch: Branch) -> list[int]:
        return in_scope(analysis.of(branch.flow.model), name)

    if name in flow.readers or named_exactly(flow, name):
        return None
    if found := _place_after(analysis, openings, name, exactly):
        return found
    before = flow.ancestors(
        value for task in in_scope(analysis, name) for value in flow.writes[task]
    )
    later = {task: opening for task, opening in openings.items() if task not in before}
    return _place_after(analysis, later, name, by_scope)


def _place_after(
    analysis: Analysis,
    openings: dict[int, Opening],
    name: str,
    tasks_of: Callable[[Branch], Sequence[int]],
) -> _Inside | None:
    """Return the place after the tasks that `tasks_of` finds, in the last If that has any.

    Where both branches have such tasks, the place comes after them in both. Raise InfeasibleError
    if the If cannot be divided there.
    """
    for task, opening in reversed(openings.items()):
        members = [
            (side, task)
            for side, branch in enumerate(opening.branches)
            for task in tasks_of(branch)
        ]
        if groups := [opening.group_of[member] for member in members if member in opening.group_of]:
            if opening.widths[max(groups) + 1] == np.inf:
                raise InfeasibleError(
                    f"cannot cut at {name!r}: a value that {analysis.flow.label(task)} would hand "
                    "on there is no tensor of a known type. Name another cut."
                )
            last_tasks = [(side, *b.flow.tasks[-1:]) for side, b in enumerate(opening.branches)]
            if max(groups) + 1 == len(opening.groups) and set(members).isdisjoint(last_tasks):
                raise InfeasibleError(
                    f"cannot cut at {name!r}: the branches of {analysis.flow.label(task)} use "
                    "their shared weights in different orders from there on. Name an earlier cut."
                )
            return _Inside(task, max(groups) + 1)
    return None
