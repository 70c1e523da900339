"""The planner: it rewrites a model as the goal asks, and then chooses where to cut it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ...arguments import option
from ...errors import InfeasibleError, InputError
from ...inputs.roles import CACHE, MASK
from ...model.graph.flow import Flow
from ...progress import note
from ...units import first_few, plural
from ..balance.loads import EVEN_ENOUGH
from ..cuts.analysis import Analysis
from ..cuts.named import in_scope, named_exactly, separated
from ..cuts.unsupported import find_unsupported
from ..probe.dims import given_shapes
from ..probe.workload import Workload
from ..rewrite.dedupe import Dedupe
from ..rewrite.editor import Editor
from ..rewrite.fix_dims import FixDims
from ..rewrite.open_if import Branch, Opening
from ..rewrite.rewriter import Applied, DuplicateFinder, Rewrite
from ..rewrite.strip import Strip
from .accelerator import rewrites_to_prepare
from .candidate import Candidate, rewrite_analysis
from .goal import Goal
from .machine import fit_to_machine
from .rewrite_loop import Notes, divide_heavy_nodes, slicing_hint
from .timing_loop import Timer, balance_by_time


def choose_plan(analysis: Analysis, goal: Goal, workload: Workload, timer: Timer) -> Candidate:
    """Return the candidate to carry out, or raise InfeasibleError."""
    plan = partial(_plan, analysis, workload=workload, timer=timer)
    chosen = plan(goal) if goal.machine is None else fit_to_machine(plan, goal)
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


def fixing_of(analysis: Analysis, workload: Workload) -> Rewrite:
    """Return the rewrite that fixes the inputs' shapes, at the workload's `inputs` or `dims`."""
    flow, types = analysis.flow, analysis.types
    shapes: Mapping[str, tuple[int | None, ...]] = analysis.input_shapes
    if workload.inputs is None:
        shapes = given_shapes(flow, analysis.roles, workload.dims)
        if not workload.dims and (open_ones := [n for n, s in shapes.items() if None in s]):
            raise InputError(
                f"{option('fix_dims', True)} needs sizes for {open_ones[0]!r}. Give them with "
                f"{option('dims')} or {option('inputs')}."
            )
        shapes = {
            name: shape for name, shape in shapes.items() if name in types and types[name].ranked
        }
        _check_lengths_agree(analysis, shapes)
    fixed = {
        name: (types[name].element, shapes[name])
        for name in flow.inputs
        if name in shapes and name in types and types[name].element
    }
    return Rewrite(FixDims.kind, types=fixed)


def _check_lengths_agree(analysis: Analysis, shapes: Mapping[str, tuple[int | None, ...]]) -> None:
    """Raise InputError if the mask's length is not that of the past plus the new tokens.

    Caches that are extended in place do not count, since they may have room to spare.
    """
    roles = analysis.roles
    caches = [role for role in roles.of_kind(CACHE) if not role.in_place]
    past, new, total = (
        next(
            (shapes[role.name][k] for role, k in places if k is not None and role.name in shapes),
            None,
        )
        for places in (
            [(role, role.past) for role in caches],
            [(role, role.tokens) for role in roles.fed],
            [(role, role.past) for role in roles.of_kind(MASK)],
        )
    )
    if past is not None and new is not None and total not in (None, past + new):
        raise InputError(
            f"{option('dims')} gives the mask {total} places, but it must cover {past} cached "
            f"tokens and {new} new ones. Give it {past + new}, or leave its size out."
        )


def without_new_constants(goal: Goal, dynamic: Flow, static: Flow) -> Goal:
    """Return the goal without the names in its cuts that fixing the shapes has made constants.

    A cut's other names still say where it is. Raise InputError if it has none left.
    """

    def has_become_constant(name: str) -> bool:
        made = [value for node in named_exactly(dynamic, name) for value in dynamic.writes[node]]
        was_computed = bool(made) and not dynamic.constants.issuperset(made)
        return was_computed and all(n in static.constants or n not in static.producer for n in made)

    cuts = []
    for names in (separated(dynamic, names) for names in goal.named_cuts or ()):
        cuts.append(tuple(name for name in names if not has_become_constant(name)))
        if not cuts[-1]:
            raise InputError(
                f"cannot cut at {names[0]!r}: {option('fix_dims', True)} has made it a constant, "
                "which never crosses a cut. Name a tensor that is computed from the inputs' values."
            )
    return goal if goal.named_cuts is None else replace(goal, named_cuts=tuple(cuts))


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
