"""A lower bound on the heaviest part, true for every order and every choice of cuts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..graph.analysis import Analysis
from ..graph.luggage import item_name

_NOTICEABLE = 0.01
"""The share of a model from which a tied weight is worth reasoning about."""


class Bound(NamedTuple):
    value: float
    held_by: str | None = None
    """What keeps it above an even share, if anything does."""


def lower_bound(
    analysis: Analysis,
    speeds: Sequence[float],
    costs: Sequence[float] | None,
    pieces: Iterable[str] = (),
) -> Bound:
    """The nodes that make `pieces` were sized to suit a plan, so their size bounds nothing."""
    luggage = analysis.luggage
    bounds = [Bound((luggage.total if costs is None else sum(costs)) / sum(speeds))]
    by_node = list(luggage.weight if costs is None else costs)
    for step in (analysis.flow.producer[name] for name in pieces if name in analysis.flow.producer):
        whole_weights = luggage.of.get(step, ()) if analysis.flow.ops[step] == "If" else ()
        by_node[step] = max((item.size for item in whole_weights if costs is None), default=0)
    if analysis.flow.steps:
        step = max(analysis.flow.steps, key=by_node.__getitem__)
        bounds.append(Bound(by_node[step] / max(speeds), culprit(analysis, step)))
    if costs is None:
        bounds += _tied_weight(analysis, speeds)
    return max(bounds, key=lambda bound: bound.value)


def _tied_weight(analysis: Analysis, speeds: Sequence[float]) -> list[Bound]:
    """Either two parts hold a weight with two readers, or one holds all between the readers."""
    luggage, nodes = analysis.luggage, analysis.model.nodes
    shared = (item for item, steps in luggage.carriers.items() if len(steps) > 1)
    tied = max(shared, key=lambda item: item.size, default=None)
    if tied is None or tied.size < _NOTICEABLE * luggage.total:
        return []
    steps = analysis.flow.between(luggage.carriers[tied][0], luggage.carriers[tied][-1])
    items = {item for step in steps for item in (nodes[step], *luggage.of.get(step, ()))}
    together = sum(item.size for item in items) / max(speeds)
    apart = (luggage.total + tied.size) / sum(speeds)
    return [Bound(min(together, apart), f"{item_name(tied)!r}, which distant nodes share")]


def culprit(analysis: Analysis, step: int) -> str:
    """Name a step by its largest weight, or by itself if it holds most of its bytes."""
    items = analysis.luggage.of.get(step, [])
    largest = max(items, key=lambda item: item.size, default=None)
    if largest is None or 2 * largest.size < analysis.luggage.weight[step]:
        return analysis.flow.label(step)
    return f"{analysis.flow.ops[step]} with the weight {item_name(largest)!r}"
