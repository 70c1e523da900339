"""Searching over all orders, so that a cut may fall at another depth in each parallel branch.

Tasks are grouped into units, and a cut is a *prefix*: a set of units that can run first. For each
cut, the search lists the prefixes whose load could suit it, and `Stages` chooses the best chain of
them. If there are too many, it tries only some, and tries again around each better answer.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..balance.load import NOTICEABLE, THE_BEST, Floats
from ..balance.prefixes import Members
from ..balance.stages import Stages
from ..cuts.fusion import fused_pairs
from ..cuts.ordering import ONE_ORDER_FROM, Ordering
from ..cuts.partition import Partition
from ..cuts.units import Units
from .goal import Goal
from .loads import Costs, caps_of, load_of

_GRAIN = 0.002
"""The share of an even load that a unit may take in from light tasks."""
_MOST_PREFIXES, _MOST_CELLS, _MOST_STAGES = 8000, 2_000_000, 50_000_000
"""The limits of an exact search: one cut's prefixes, those times the units, and all pairs."""
_NEAREST, _ROUNDS = 200, 6
"""For an inexact search: the prefixes that are tried around each cut, and the most rounds."""
_FILLINGS = 4
_ROUNDING = 1 + 1e-9


class _Places(NamedTuple):
    """The prefixes to try for each cut, and for both ends."""

    prefixes: list[list[int]]
    members: list[Members]
    are_all: bool
    """Whether no prefix that could give a lighter plan was left out."""


def lighter_order(
    start: Partition, goal: Goal, costs: Costs, below: float = np.inf
) -> list[int] | None:
    """Return an order that has a plan within the caps, and lighter than `below`, if one is found.

    If the graph is narrow enough, it is the best order. The search begins at the cuts of `start`,
    which need not fit the caps.
    """
    ordering, n_parts = start.ordering, len(start.spans)
    if len(ordering) >= ONE_ORDER_FROM or n_parts < 2:
        return None
    units = _units_to_plan_with(ordering, goal, costs, n_parts)
    stages = _stages(units, ordering, goal, costs, n_parts)
    cuts, most, parts = [units.prefix_at(p) for p in start.positions[1:-1]], _MOST_PREFIXES, None
    even = stages.load.least.sum() / sum(stages.speeds)
    for _ in range(_ROUNDS):
        places = _places(units, stages, cuts, below, most)
        if (heaviest := stages.least_heaviest(places.members, below)) == np.inf:
            break
        chosen = stages.narrowest_within(places.members, heaviest * _ROUNDING)
        cuts = [prefixes[index] for prefixes, index in zip(places.prefixes, chosen, strict=True)]
        cuts = cuts[1:-1]
        parts = (~units.precedence.members(cuts)).sum(0).tolist()
        if places.are_all or heaviest <= NOTICEABLE * even:
            break
        below, most = heaviest / THE_BEST, _NEAREST
    return None if parts is None else units.order_of(parts)


def is_the_best(partition: Partition, goal: Goal, costs: Costs, heaviest: float) -> bool:
    """Tell whether a search of all orders shows that no plan of these nodes is lighter.

    The search leaves the lightest tasks out, which can only make other plans look better.
    """
    ordering, n_parts = partition.ordering, len(partition.spans)
    allowance = (THE_BEST - 1) / 2 * heaviest * min(goal.speeds_for(n_parts))
    unused = sum(item.size for item in ordering.analysis.task_constants.leftovers)
    # Unused weights are charged to the last task, which another order may not have last.
    if len(ordering) >= ONE_ORDER_FROM or (costs is None and unused > allowance):
        return False
    amounts = load_of(ordering, costs).amounts
    by_amount = np.argsort(amounts)
    lightest = () if goal.bandwidths else by_amount[np.cumsum(amounts[by_amount]) <= allowance]
    ignored = {ordering.order[position] for position in lightest}
    units = Units(ordering, lambda task, unit: task in ignored)
    stages = _stages(units, ordering, goal, costs, n_parts, ignored, peaks=False)
    cuts, below = [units.prefix_at(p) for p in partition.positions[1:-1]], heaviest / THE_BEST
    places = _places(units, stages, cuts, below, _MOST_PREFIXES, settle=False)
    return places.are_all and stages.least_heaviest(places.members, below) == np.inf


def _units_to_plan_with(ordering: Ordering, goal: Goal, costs: Costs, n_parts: int) -> Units:
    """Group an ordering's tasks into units, so that there are fewer prefixes to try.

    Where it can, a task joins the unit before it if it is fused with a task that it reads, or reads
    a value of unknown type. A light task joins too, until the unit has taken in `_GRAIN`.
    """
    flow, types = ordering.analysis.flow, ordering.analysis.types
    pairs = list(fused_pairs(flow))
    leaders, followers = {first for first, _ in pairs}, {second for _, second in pairs}
    for name in flow.producer.keys() - types.keys():  # an untyped value cannot cross a cut
        followers.update(flow.readers.get(name, ()))
    loads = [load_of(ordering, costs), *(load for load, _ in caps_of(ordering, goal, n_parts))]
    shares = np.max([load.amounts * n_parts / (load.totals[-1] or 1) for load in loads], 0)
    share_of = dict(zip(ordering.order, shares.tolist(), strict=True))
    taken_in: dict[int, float] = defaultdict(float)

    def joins(task: int, unit: int) -> bool:
        if task in followers:
            return True
        if task in leaders or taken_in[unit] + share_of[task] > _GRAIN:
            return False
        taken_in[unit] += share_of[task]
        return True

    return Units(ordering, joins)


def _stages(
    units: Units,
    ordering: Ordering,
    goal: Goal,
    costs: Costs,
    n_parts: int,
    ignored: Container[int] = (),
    peaks: bool = True,
) -> Stages:
    """Express the goal as a balancing problem over units.

    The live activations depend on the order, which is not known yet. With `peaks`, each stage keeps
    room for the highest peak of this ordering.
    """
    caps = []
    for load, each in caps_of(ordering, goal, n_parts):
        peak = float(load.peaks.max()) if peaks and load.peaks is not None else 0
        caps.append((units.load(load, ignored), [max(cap - peak, 1) for cap in each]))
    return Stages(
        units.load(load_of(ordering, costs), ignored),
        goal.speeds_for(n_parts),
        caps,
        cache(units.tensors),
        goal.link_prices(n_parts),
        goal.relay,
    )


def _places(
    units: Units, stages: Stages, cuts: Sequence[int], below: float, most: int, settle: bool = True
) -> _Places:
    """Return the prefixes to try for each cut, in a search for a plan that is lighter than `below`.

    A cut must leave no more before it, or after it, than the stages there can take. Where that
    leaves too many prefixes, `settle` for those nearest to the present `cuts`, and for a few that
    come of filling one stage after another. Without `settle`, return none.
    """
    weights, rooms = _room(stages, below)
    listed, total, most = weights.tolist(), weights.sum(), min(most, _MOST_CELLS // len(units))
    if total > sum(rooms) * _ROUNDING or weights.max() > max(rooms) * _ROUNDING:
        return _Places([], [], True)
    prefixes, are_all, pairs = [[0]], True, 0
    for cut, before in zip(cuts, accumulate(rooms), strict=False):
        lightest = total / _ROUNDING - (sum(rooms) - before) * _ROUNDING
        near, is_complete = units.precedence.prefixes_near(
            cut, listed, lightest, before * _ROUNDING, most if are_all else _NEAREST, _NEAREST
        )
        pairs += len(near) * len(prefixes[-1])
        are_all &= is_complete and pairs <= _MOST_STAGES
        if not (are_all or settle):
            return _Places([], [], False)
        prefixes.append(near)
    if not are_all:
        scales = np.linspace(min(total / sum(rooms), 1), 1, _FILLINGS).tolist()
        filled = (units.precedence.filled(listed, [k * r for r in rooms[:-1]]) for k in scales)
        both = zip(prefixes[1:], zip(*filled, strict=True), strict=True)
        prefixes[1:] = [[*near[:_NEAREST], *others] for near, others in both]
    prefixes.append([(1 << len(units)) - 1])
    return _Places(prefixes, [units.precedence.members(each) for each in prefixes], are_all)


def _room(stages: Stages, below: float) -> tuple[Floats, list[float]]:
    """Return the units' weights, and the most of that weight that each stage can hold.

    They are in the balanced load if `below` is finite, and otherwise in the first capped load.
    """
    if below < np.inf:
        return stages.load.least, [below * speed for speed in stages.speeds]
    load, caps = stages.caps[0]
    return load.least, list(caps)
