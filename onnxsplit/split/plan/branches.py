"""Searching over all orders, so that a cut may fall at another depth in each parallel branch.

Tasks are grouped into units, and a cut is a *prefix*: a set of units that can run first. For each
cut, the search lists the prefixes whose load could suit it, and `Stages` chooses the best chain of
them. If there are too many, it tries only some, and tries again around each better answer.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...model.graph.operators import SHAPE_READERS
from ..balance.loads import NOTICEABLE, THE_BEST, Floats, Load
from ..balance.prefixes import Members, Precedence, Shared, Stages, Tensors, UnitLoad
from ..cuts.ordering import ONE_ORDER_FROM, Ordering, Partition
from ..cuts.task_orders import fused_pairs
from .goal import Costs, Goal, caps_of, load_of

START = 0
"""The unit that runs before all others.

It holds only tasks that read no other unit, such as the Cast of an input.
"""

_GRAIN = 0.002
"""The share of an even load that a unit may take in from light tasks."""
_MOST_PREFIXES, _MOST_CELLS, _MOST_STAGES = 8000, 2_000_000, 50_000_000
"""The limits of an exact search: one cut's prefixes, those times the units, and all pairs."""
_NEAREST, _ROUNDS = 200, 6
"""For an inexact search: the prefixes that are tried around each cut, and the most rounds."""
_FILLINGS = 4
_ROUNDING = 1 + 1e-9


class Units:
    """An ordering's tasks, grouped into units that depend on each other as their first tasks do."""

    def __init__(self, ordering: Ordering, joins: Callable[[int, int], bool]) -> None:
        """`joins(task, unit)` tells whether a task is to join the latest unit that it reads.

        It is asked only if that unit already depends on every other unit that the task reads.
        """
        self._ordering, sources = ordering, ordering.analysis.flow.sources
        self.of_task: dict[int, int] = {}
        self._first_positions = [-1]
        needs, ancestors = [0], [1 << START]
        for position, task in enumerate(ordering.order):
            read = {self.of_task[source] for source in sources[task]} or {START}
            unit, needed = max(read), sum(1 << each for each in read)
            if needed & ~ancestors[unit] or not joins(task, unit):
                unit = len(needs)
                needs.append(needed)
                ancestors.append(1 << unit)
                for each in read:
                    ancestors[unit] |= ancestors[each]
                self._first_positions.append(position)
            self.of_task[task] = unit
        self.precedence = Precedence(needs)

    def __len__(self) -> int:
        return len(self._first_positions)

    def prefix_at(self, position: int) -> int:
        """Return the prefix of the units that begin before a position of the ordering."""
        return (1 << int(np.searchsorted(self._first_positions, position))) - 1

    def load(self, load: Load, ignored: Container[int] = ()) -> UnitLoad:
        """Convert a load of the ordering to one of units, without peaks and the `ignored` tasks."""
        order, amounts = self._ordering.order, load.amounts.copy()
        own, shared = np.zeros(len(self)), []
        for amount, positions in load.shared:
            amounts[list(positions)] -= amount
            units = {self.of_task[order[p]] for p in positions if order[p] not in ignored}
            if len(units) > 1:
                shared.append((amount, units))
            else:
                own[list(units)] += amount
        amounts[[task in ignored for task in order]] = 0
        own += np.bincount([self.of_task[task] for task in order], amounts, len(self))
        return UnitLoad(own, _shared(shared))

    def tensors(self) -> Tensors:
        """Return the tensors that pass between units.

        As in `Ordering.transfers`, reading only a shape does not count, unless parts relay.
        """
        analysis, relay = self._ordering.analysis, self._ordering.relay
        flow, readers = analysis.flow, defaultdict(set)
        for task, unit in self.of_task.items():
            for name in flow.reads[task] if relay or flow.ops[task] not in SHAPE_READERS else ():
                if self.of_task.get(flow.producer.get(name, -1), unit) != unit:
                    readers[name].add(unit)
        producers = np.array([self.of_task[flow.producer[name]] for name in readers], np.int64)
        sized = ((analysis.sizes.get(name, 0), units) for name, units in readers.items())
        return Tensors(producers, _shared(sized))

    def order_of(self, parts: Sequence[int]) -> list[int]:
        """Return the tasks part by part, given the part of each unit.

        Each task of the `START` unit goes in the first part that reads it.
        """
        flow, order = self._ordering.analysis.flow, self._ordering.order
        part_of = {task: parts[unit] for task, unit in self.of_task.items()}
        for task in (task for task in reversed(order) if self.of_task[task] == START):
            readers = (r for name in flow.writes[task] for r in flow.readers.get(name, ()))
            part_of[task] = min((part_of[reader] for reader in readers), default=0)
        return sorted(order, key=part_of.__getitem__)


def _shared(groups: Iterable[tuple[float, set[int]]]) -> Shared:
    listed = list(groups)
    amounts = np.array([amount for amount, _ in listed], np.float64)
    return Shared(amounts, [sorted(units) for _, units in listed])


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
