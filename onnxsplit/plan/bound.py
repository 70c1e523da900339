"""A lower bound on the heaviest part, true for every order and every choice of cuts."""

from collections.abc import Sequence
from typing import NamedTuple

from ..graph.analysis import Analysis
from ..graph.luggage import item_name


class Bound(NamedTuple):
    value: float
    step: int | None
    """The node that holds the bound up, if one does; otherwise it is an even share."""


def lower_bound(
    analysis: Analysis, speeds: Sequence[float], costs: Sequence[float] | None
) -> Bound:
    luggage = analysis.luggage
    total = luggage.total if costs is None else sum(costs)
    by_node = luggage.weight if costs is None else costs
    step = max(analysis.flow.steps, key=by_node.__getitem__, default=None)
    even = total / sum(speeds)
    if step is None or by_node[step] / max(speeds) <= even:
        return Bound(even, None)
    return Bound(by_node[step] / max(speeds), step)


def culprit(analysis: Analysis, step: int) -> str:
    """Name a step by its largest weight, or by itself if it holds most of its bytes."""
    items = analysis.luggage.of.get(step, [])
    largest = max(items, key=lambda item: item.size, default=None)
    if largest is None or 2 * largest.size < analysis.luggage.weight[step]:
        return analysis.flow.label(step)
    return f"{item_name(largest)!r} ({analysis.flow.ops[step]})"
