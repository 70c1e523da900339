"""A lower bound on the heaviest part, true for every order and every choice of cuts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..cuts.analysis import Analysis
from ..graph.task_constants import item_name
from .goal import Goal
from .loads import Costs

_NOTICEABLE = 0.01
"""The fraction of a model from which a tied weight is worth reasoning about."""


class Bound(NamedTuple):
    """A load that the heaviest part must reach."""

    value: float
    held_by: str | None = None
    """What keeps it above an even load, if anything does."""


def lower_bound(
    analysis: Analysis,
    goal: Goal,
    n_parts: int,
    costs: Costs,
    pieces: Iterable[str] = (),
) -> Bound:
    """The nodes that make `pieces` were sized to suit a plan, so their size bounds nothing."""
    constants, speeds = analysis.task_constants, goal.speeds_for(n_parts)
    bounds = [Bound((constants.total_size if costs is None else sum(costs)) / sum(speeds))]
    by_node = list(constants.task_sizes if costs is None else costs)
    for task in (analysis.flow.producer[name] for name in pieces if name in analysis.flow.producer):
        whole_weights = constants.needed_by.get(task, ()) if analysis.flow.ops[task] == "If" else ()
        by_node[task] = max((item.size for item in whole_weights if costs is None), default=0)
    if analysis.flow.tasks:
        task = max(analysis.flow.tasks, key=by_node.__getitem__)
        bounds.append(Bound(by_node[task] / max(speeds), culprit(analysis, task)))
    if costs is None:
        bounds += _tied_weight(analysis, speeds)
    elif prices := goal.link_prices(n_parts):
        bounds.append(_with_links(analysis, speeds, min(prices), costs))
    return max(bounds, key=lambda bound: bound.value)


def _with_links(
    analysis: Analysis, speeds: Sequence[float], price: float, costs: Sequence[float]
) -> Bound:
    """However many stages share the trunk, each receives and sends some of it, but at its ends."""
    flow, core = analysis.flow, analysis.trunk.core
    feeders = {task: core.intersection(analysis.trunk.feeders[task]) for task in core}
    starts = sum(not each for each in feeders.values())
    ends = len(core.difference(*feeders.values()))
    passed = (n for task in core for n in flow.reads[task] if flow.producer.get(n) in feeders[task])
    narrowest = min((analysis.sizes.get(name, 0) for name in passed), default=0)
    work, fastest = sum(costs[task] for task in core), sorted(speeds, reverse=True)

    def spread_over(stages: int) -> float:
        transfers = max(stages - starts, 0) + max(stages - ends, 0)
        return (work + transfers * narrowest * price * min(speeds)) / sum(fastest[:stages])

    fewest = max(len(speeds) - (len(flow.tasks) - len(core)), 1)
    return Bound(min(map(spread_over, range(fewest, len(speeds) + 1))), "the links")


def _tied_weight(analysis: Analysis, speeds: Sequence[float]) -> list[Bound]:
    """Either two parts hold a weight with two readers, or one holds all between the readers."""
    constants = analysis.task_constants
    shared = (item for item, tasks in constants.users.items() if len(tasks) > 1)
    tied = max(shared, key=lambda item: item.size, default=None)
    if tied is None or tied.size < _NOTICEABLE * constants.total_size:
        return []
    tasks = analysis.flow.between(constants.users[tied][0], constants.users[tied][-1])
    together = sum(item.size for item in constants.items_of(tasks)) / max(speeds)
    apart = (constants.total_size + tied.size) / sum(speeds)
    return [Bound(min(together, apart), f"{item_name(tied)!r}, which distant nodes share")]


def culprit(analysis: Analysis, task: int) -> str:
    """Name a task by its largest weight, or by itself if it holds most of its bytes."""
    items = analysis.task_constants.needed_by.get(task, [])
    largest = max(items, key=lambda item: item.size, default=None)
    if largest is None or 2 * largest.size < analysis.task_constants.task_sizes[task]:
        return analysis.flow.label(task)
    return f"{analysis.flow.ops[task]} with the weight {item_name(largest)!r}"
