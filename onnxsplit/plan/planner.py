"""From a goal to each part's share of the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise

from ..errors import InfeasibleError
from ..graph.analysis import Analysis
from ..graph.partition import Share, partition
from ..units import format_size, round_up_size
from .balance import heaviest
from .goal import Goal
from .line import Line
from .named import cut_at
from .refusal import refusal
from .search import Choice, Search

MeasureFiles = Callable[[Sequence[Share]], Sequence[int]]
"""Gives the exact bytes of each part's files."""

_EXACT_ROUNDS = 48


@dataclass(frozen=True)
class Layout:
    analysis: Analysis
    choice: Choice
    shares: list[Share]
    costs: Sequence[float] | None
    """Each node's cost, unless the balance is by size."""


def lay_out(
    search: Search, goal: Goal, costs: Sequence[float] | None, measure: MeasureFiles
) -> Layout:
    if goal.cuts is not None or not search.analysis.flow.steps:
        return _at_named_cuts(search, goal, costs, measure)
    search.oversized.clear()
    trial, overhead = goal, 0
    for attempt in range(2 * _EXACT_ROUNDS):
        n_parts = goal.n_parts or search.fewest_parts(trial)
        choice = search.choose(trial, n_parts, costs) if n_parts else None
        if choice is None:
            break
        layout = _layout(search.analysis, goal, choice, costs)
        if not (goal.max_size and trial.max_size):
            return layout
        # The balancer's sizes leave out each part's declarations, which depend on both its cuts.
        sizes = dict(zip(pairwise(choice.cuts), measure(layout.shares), strict=True))
        over = [run for run, size in sizes.items() if size > goal.max_size]
        if not over:
            return layout
        search.oversized.setdefault(choice.line, []).extend(over)
        overhead = max(overhead, *(sizes[r] - int(choice.line.file_size.between(*r)) for r in over))
        if attempt >= _EXACT_ROUNDS:
            trial = replace(goal, max_size=max(goal.max_size - overhead, 1))
    if goal.max_size and not overhead:
        overhead = _overhead(search, goal, measure)
    raise refusal(search, goal, overhead)


def _layout(
    analysis: Analysis,
    goal: Goal,
    choice: Choice,
    costs: Sequence[float] | None,
    named: Sequence[Sequence[str]] = (),
) -> Layout:
    flow, depth = analysis.flow, analysis.trunk.depth
    shares = partition(flow, analysis.luggage, choice.groups, depth, goal.relay, named)
    return Layout(analysis, choice, shares, costs)


def _overhead(search: Search, goal: Goal, measure: MeasureFiles) -> int:
    """Return an allowance for a part's declarations and padding: twice the whole model's."""
    line = search.first_line
    whole = _layout(search.analysis, goal, Choice(line, [0, len(line)], 0), None)
    return 2 * (measure(whole.shares)[0] - int(line.file_size.between(0, len(line))))


def _at_named_cuts(
    search: Search, goal: Goal, costs: Sequence[float] | None, measure: MeasureFiles
) -> Layout:
    analysis = search.analysis
    if goal.cuts is None and (goal.n_parts or 1) > 1:
        raise refusal(search, goal)
    groups, named = cut_at(analysis.flow, analysis.trunk, search.first_line.order, goal.cuts or ())
    line = Line(analysis, list(chain(*groups)), goal.relay)
    cuts = [0, *accumulate(map(len, groups))]
    load = line.size if costs is None else line.cost(costs)
    choice = Choice(line, cuts, heaviest(load, goal.speeds_for(len(groups)), cuts))
    layout = _layout(analysis, goal, choice, costs, named)
    for names, share in zip(named, layout.shares, strict=False):
        _check_boundary(analysis, goal, names[0], share.boundary)
    if goal.max_size:
        _check_caps("--max-size", measure(layout.shares), [goal.max_size] * len(groups))
    if goal.max_memory:
        needs = [line.memory.between(*run) for run in pairwise(cuts)]
        _check_caps("--max-memory", needs, goal.memory_for(len(groups)))
    return layout


def _check_boundary(analysis: Analysis, goal: Goal, cut: str, boundary: Sequence[str]) -> None:
    if untyped := [name for name in boundary if name not in analysis.types]:
        raise InfeasibleError(
            f"cannot cut at {cut!r}: the type of {untyped[0]!r}, which crosses there, is unknown. "
            "Pass its operator's library with --custom-ops, or declare it in value_info."
        )
    if goal.strategy == "single" and len(boundary) > 1:
        raise InfeasibleError(
            f"cannot cut at {cut!r} with one tensor: {boundary[1]!r} crosses there too. "
            "Leave out --strategy single."
        )


def _check_caps(option: str, needs: Sequence[float], caps: Sequence[int]) -> None:
    for part, (need, cap) in enumerate(zip(needs, caps, strict=True)):
        if need > cap:
            raise InfeasibleError(
                f"with these cuts, part {part} needs {format_size(need)}. "
                f"Raise {option} to {round_up_size(need)}, or move the cuts."
            )
