"""A lower bound on the load of the heaviest part, which shows how good a plan is.

Each argument below gives a load that some part must reach, in every order of the tasks and with
every choice of cuts. The largest of them is the bound.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...model.graph.part_contents import item_name
from ..cuts.analysis import Analysis
from .goal import Costs, Goal

_LEAST_TIED_SHARE = 0.01
"""The fraction of a model's bytes from which a tied weight is worth reasoning about."""


class Bound(NamedTuple):
    """A load that the heaviest part must reach."""

    value: float
    held_by: str | None = None
    """What keeps it above an even share, in words, if anything does."""


def lower_bound(
    analysis: Analysis, goal: Goal, n_parts: int, costs: Costs, pieces: Iterable[str] = ()
) -> Bound:
    """Return the highest bound that is known, in bytes if there are no `costs`.

    `pieces` names the outputs of the nodes that rewrites have divided a node into.
    """
    speeds = goal.speeds_for(n_parts)
    total = analysis.task_constants.total_size if costs is None else sum(costs)
    bounds = [Bound(total / sum(speeds))]  # an even share
    if analysis.flow.tasks:
        bounds.append(_by_the_heaviest_task(analysis, speeds, costs, pieces))
    if costs is None:
        bounds += _by_a_tied_weight(analysis, speeds)
    elif prices := goal.link_prices(n_parts):
        bounds.append(_by_the_links(analysis, speeds, min(prices), costs))
    return max(bounds, key=lambda bound: bound.value)


def _by_the_heaviest_task(
    analysis: Analysis, speeds: Sequence[float], costs: Costs, pieces: Iterable[str]
) -> Bound:
    """Bound the load by the heaviest task, which at best is alone on the fastest device.

    A piece does not count, since another plan could have divided its node more finely. But the
    piece of an If still holds whole weights, and the largest of those does.
    """
    flow, constants = analysis.flow, analysis.task_constants
    loads = list(constants.task_sizes if costs is None else costs)
    for task in (flow.producer[name] for name in pieces if name in flow.producer):
        loads[task] = 0
        if costs is None and flow.ops[task] == "If":
            loads[task] = max((item.size for item in constants.needed_by.get(task, ())), default=0)
    heaviest = max(flow.tasks, key=loads.__getitem__)
    return Bound(loads[heaviest] / max(speeds), culprit(analysis, heaviest))


def _by_a_tied_weight(analysis: Analysis, speeds: Sequence[float]) -> list[Bound]:
    """Bound the load by the largest weight that several tasks read, if there is a large one.

    Either its first and last readers are in one part, which then holds all that lies between them,
    or they are apart and the weight is stored twice. The lighter case is the bound.
    """
    constants = analysis.task_constants
    shared = (item for item, readers in constants.users.items() if len(readers) > 1)
    tied = max(shared, key=lambda item: item.size, default=None)
    if tied is None or tied.size < _LEAST_TIED_SHARE * constants.total_size:
        return []
    readers = constants.users[tied]
    between = analysis.flow.between(readers[0], readers[-1])
    together = sum(item.size for item in constants.items_of(between)) / max(speeds)
    apart = (constants.total_size + tied.size) / sum(speeds)
    return [Bound(min(together, apart), f"{item_name(tied)!r}, which distant nodes share")]


def _by_the_links(
    analysis: Analysis, speeds: Sequence[float], price: float, costs: Sequence[float]
) -> Bound:
    """Bound the load by the trunk's work plus the least that its stages can pay for links.

    A stage that holds some of the trunk receives one of its tensors, unless the trunk starts there,
    and sends one, unless it ends there. Each transfer costs at least the narrowest tensor at the
    lowest `price` of a byte. The bound is for the best number of stages to spread the trunk over.
    """
    flow, core = analysis.flow, analysis.trunk.core
    feeders = {task: core.intersection(analysis.trunk.feeders[task]) for task in core}
    starts = sum(not own_feeders for own_feeders in feeders.values())
    ends = len(core.difference(*feeders.values()))
    passed_on = [
        name
        for task in core
        for name in flow.reads[task]
        if flow.producer.get(name) in feeders[task]
    ]
    narrowest = min((analysis.sizes.get(name, 0) for name in passed_on), default=0)
    work, fastest_first = sum(costs[task] for task in core), sorted(speeds, reverse=True)

    def load_when_spread_over(stages: int) -> float:
        transfers = max(stages - starts, 0) + max(stages - ends, 0)
        # A link takes as long on any device, so it displaces least work on the slowest.
        displaced = transfers * narrowest * price * min(speeds)
        return (work + displaced) / sum(fastest_first[:stages])

    # Every stage needs a task, so those that the other tasks cannot fill must share the trunk.
    fewest_stages = max(len(speeds) - (len(flow.tasks) - len(core)), 1)
    counts = range(fewest_stages, len(speeds) + 1)
    return Bound(min(map(load_when_spread_over, counts)), "the links")


def culprit(analysis: Analysis, task: int) -> str:
    """Name a heavy task for a message, with its largest weight if that is half of it or more."""
    items = analysis.task_constants.needed_by.get(task, [])
    largest = max(items, key=lambda item: item.size, default=None)
    if largest is None or 2 * largest.size < analysis.task_constants.task_sizes[task]:
        return analysis.flow.label(task)
    return f"{analysis.flow.ops[task]} with the weight {item_name(largest)!r}"
