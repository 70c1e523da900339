"""Telling a caller who has not allowed slicing what it would gain."""

from dataclasses import replace

from ..arguments import option
from ..balance.load import TOLERABLE, WORTH_A_REWRITE
from ..rewrite.apply import divider_of
from ..rewrite.editor import Editor
from .bound import culprit
from .candidate import Candidate
from .rewrite_loop import HEAVY, divide_heavy_nodes, heavy_tasks

_MOST_TRIED = 8
_LARGEST_NODE_TRIED = 16 << 20
"""The bytes of the largest node that is sliced for a hint. Dividing a forest loads all of it."""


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
