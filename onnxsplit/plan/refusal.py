"""Explaining a request that no plan meets: what blocks it, and the nearest that can be met."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..errors import InfeasibleError
from ..units import format_size, plural, round_up_size
from .balance import Limit, any_plan, lightest
from .bound import culprit
from .goal import Goal
from .line import Line
from .load import Load
from .search import Search, offered, points_of


def most_parts(search: Search, goal: Goal) -> int:
    if not search.analysis.flow.steps:
        return 1
    return 1 + max(int(offered(line, goal).sum()) for line in search.lines())


def refusal(search: Search, goal: Goal, overhead: int = 0) -> InfeasibleError:
    """`overhead` is what a part's files need beyond its nodes and weights."""
    name, most = search.analysis.model.name, most_parts(search, goal)
    if goal.n_parts and goal.n_parts > most:
        return InfeasibleError(
            f"cannot split {name!r} into {goal.n_parts:,} parts: it allows at most {most:,}"
            + _why_so_few(search, goal, most)
        )
    by_size = replace(goal, max_memory=())
    if goal.max_size and not (goal.max_memory and _fits(search, by_size)):
        return _over_cap(search, by_size, "--max-size", overhead)
    return _over_cap(search, goal, "--max-memory", 0)


def _why_so_few(search: Search, goal: Goal, most: int) -> str:
    if goal.strategy == "single" and most_parts(search, replace(goal, strategy="best")) > most:
        return " with one tensor per boundary. Ask for fewer, or pass --strategy best."
    analysis = search.analysis
    flow = analysis.flow
    for step in flow.steps:
        if any(name in flow.readers and name not in analysis.types for name in flow.writes[step]):
            return (
                f", since the type of what {flow.label(step)} gives is unknown. Ask for fewer, "
                "pass its library with --custom-ops, or declare the types in value_info."
            )
    return ". Ask for fewer."


def _fits(search: Search, goal: Goal) -> bool:
    return (search.fewest_parts(goal) or np.inf) <= (goal.n_parts or 1 << 62)


def _over_cap(search: Search, goal: Goal, option: str, overhead: int) -> InfeasibleError:
    by_size = option == "--max-size"
    caps = [goal.max_size or 0] if by_size else list(goal.max_memory)
    others = replace(goal, max_size=None) if by_size else replace(goal, max_memory=())

    def load_of(line: Line) -> Load:
        return line.file_size if by_size else line.memory

    def least_caps(line: Line) -> list[float]:
        """Return the caps of the plan that overshoots the given ones by the least share."""
        points = points_of(offered(line, goal))
        load = load_of(line).merged(points)
        if goal.n_parts is None:
            return [float(load.alone.max())]
        shares = caps * goal.n_parts if len(caps) == 1 else caps
        limits = search.limits(line, points, others, goal.n_parts)
        scale = lightest(load, shares, limits)
        cuts = scale and any_plan([*limits, Limit(load, [cap * scale + 1 for cap in shares])])
        needs = [load.between(*run) for run in pairwise(cuts or ())] or [np.inf]
        return [max(needs)] if len(caps) == 1 else needs

    search.oversized.clear()
    options = {line: least_caps(line) for line in search.lines()}
    line = min(options, key=lambda line: sum(options[line]))
    raised = [max(need + overhead, cap) for need, cap in zip(options[line], caps, strict=False)]
    nearest = ",".join(map(round_up_size, raised)) if np.inf not in raised else "more"
    wanted = "parts" if goal.n_parts is None else plural(goal.n_parts, "part")
    text = (
        f"cannot fit {search.analysis.model.name!r} in {wanted} of "
        f"{', '.join(map(format_size, caps))}{'' if by_size else ' of memory'}: "
    )
    alone = load_of(line).alone
    if alone.max() > max(caps):
        blocker = culprit(search.analysis, line.order[int(alone.argmax())])
        return InfeasibleError(
            f"{text}the {blocker} alone needs {format_size(alone.max())}. "
            f"Raise {option} to {nearest}."
        )
    total = format_size(load_of(line).between(0, len(line)))
    enough = search.fewest_parts(goal) if len(caps) == 1 else None
    more = f", or ask for {enough} parts" if enough and enough > (goal.n_parts or enough) else ""
    return InfeasibleError(
        f"{text}it needs {total} in all, and no cuts divide that finely enough. "
        f"Raise {option} to {nearest}{more}."
    )
