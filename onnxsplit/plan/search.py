"""Choosing cuts: which positions to offer the balancer, in which orders, and which plan to keep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise

import numpy as np

from ..graph.analysis import Analysis
from ..graph.order import candidate_orders
from .balance import SLACK, Limit, balance, fewest_parts, heaviest
from .bound import lower_bound
from .goal import Goal
from .line import Line, Mask
from .load import Load, Positions

TOLERANCE = 1.15
"""How much heavier a plan may be, to keep to articulation points or to preferred positions."""

_ONE_ORDER_FROM = 20_000  # steps
_FEW_TENSORS = 8


@dataclass(frozen=True)
class Choice:
    line: Line
    cuts: list[int]
    """Positions, both ends included."""
    weight: float
    """That of the heaviest part, over its speed."""
    toll: int = 0

    @property
    def groups(self) -> list[Sequence[int]]:
        return [self.line.order[start:stop] for start, stop in pairwise(self.cuts)]


@dataclass
class Search:
    """The lines of one model, kept so that several goals and costs can be tried on them."""

    analysis: Analysis
    relay: bool = False
    oversized: dict[Line, list[tuple[int, int]]] = field(default_factory=dict)
    """Runs whose files turned out larger than the cap."""

    @cached_property
    def _pending(self) -> Iterator[Sequence[int]]:
        analysis = self.analysis
        orders = candidate_orders(analysis.flow, analysis.trunk, analysis.sizes)
        return islice(orders, 1 if len(analysis.flow.steps) >= _ONE_ORDER_FROM else None)

    @cached_property
    def _lines(self) -> list[Line]:
        return [Line(self.analysis, next(self._pending), self.relay)]

    @property
    def first_line(self) -> Line:
        return self._lines[0]

    def lines(self) -> Iterator[Line]:
        yield from self._lines[:]
        for order in self._pending:
            self._lines.append(Line(self.analysis, order, self.relay))
            yield self._lines[-1]

    def choose(self, goal: Goal, n_parts: int, costs: Sequence[float] | None) -> Choice | None:
        """Return the plan that the goal's strategy asks for. With no `costs`, balance by size."""
        bound = lower_bound(self.analysis, goal.speeds_for(n_parts), costs).value
        narrow = None
        if goal.strategy == "auto" and goal.is_plain:
            line = self.first_line
            narrow = self._on(line, line.possible & line.articulate, goal, n_parts, costs, bound)
            if narrow and narrow.weight <= TOLERANCE * bound and _is_clean(narrow):
                return narrow
        found = []
        for line in self.lines():
            if choice := self._on(line, offered(line, goal), goal, n_parts, costs, bound):
                found.append(choice)
                narrow_enough = line.crossing_count[choice.cuts].max() <= _FEW_TENSORS
                if choice.weight <= SLACK * bound and narrow_enough and _is_clean(choice):
                    break
        if not found:
            return None
        least = min(choice.weight for choice in found)
        found = [c for c in found if c.weight <= TOLERANCE * least and _is_clean(c)] or found
        if (
            narrow
            and narrow.weight <= TOLERANCE * least
            and _is_clean(narrow) >= _is_clean(found[0])
        ):
            return narrow
        least = min(choice.weight for choice in found)
        return min((c for c in found if c.weight <= SLACK * least), key=lambda c: c.toll)

    def fewest_parts(self, goal: Goal) -> int | None:
        """Return the least number of parts that respects the goal's caps."""
        counts = []
        for line in self.lines():
            points = points_of(offered(line, goal))
            counts.append(fewest_parts(self.limits(line, points, goal, len(points) - 1)))
        return min(filter(None, counts), default=None)

    def limits(self, line: Line, points: Positions, goal: Goal, n_parts: int) -> list[Limit]:
        limits = []
        if goal.max_size:
            limits.append(Limit(line.file_size.merged(points), [goal.max_size] * n_parts))
        if goal.max_memory:
            limits.append(Limit(line.memory.merged(points), goal.memory_for(n_parts)))
        if runs := self.oversized.get(line):
            limits.append(Limit(Load.forbidding(len(line), runs).merged(points), [0] * n_parts))
        return limits

    def _on(
        self,
        line: Line,
        allowed: Mask,
        goal: Goal,
        n_parts: int,
        costs: Sequence[float] | None,
        bound: float,
    ) -> Choice | None:
        """Balance one line, giving up its preferred positions only for a much lighter plan."""
        load = line.size if costs is None else line.cost(costs)
        speeds, found = goal.speeds_for(n_parts), []
        for points in _tiers(line, allowed):
            if len(points) <= n_parts:
                continue
            tolls = tolls_at(line, points)
            limits = self.limits(line, points, goal, n_parts)
            if chosen := balance(load.merged(points), speeds, limits, tolls):
                cuts = points[chosen].tolist()
                toll = sum(tolls[index] for index in chosen)
                found.append(Choice(line, cuts, heaviest(load, speeds, cuts), toll))
                if found[-1].weight <= TOLERANCE * bound:
                    break
        least = min((choice.weight for choice in found), default=0)
        return next((choice for choice in found if choice.weight <= TOLERANCE * least), None)


def offered(line: Line, goal: Goal) -> Mask:
    return line.possible & (line.crossing_count == 1 if goal.strategy == "single" else True)


def points_of(allowed: Mask) -> Positions:
    return np.concatenate([[0], np.flatnonzero(allowed), [len(allowed) - 1]])


def _preferences(line: Line) -> list[Mask]:
    """What a position should be, the least important first."""
    return [line.unfused, line.portable, line.outside_caches]


def _is_clean(choice: Choice) -> bool:
    return all(mask[choice.cuts[1:-1]].all() for mask in _preferences(choice.line))


def _tiers(line: Line, allowed: Mask) -> Iterator[Positions]:
    """Yield ever larger sets of positions, as one preference after another is given up."""
    preferences, count = _preferences(line), -1
    for dropped in range(len(preferences) + 1):
        points = points_of(np.logical_and.reduce([allowed, *preferences[dropped:]]))
        if len(points) > count:
            count = len(points)
            yield points


def tolls_at(line: Line, points: Positions) -> list[int]:
    """Rank positions by broken preferences, then by crossing bytes, then by crossing tensors."""
    broken = sum((~mask[points]) << rank for rank, mask in enumerate(_preferences(line)))
    columns = (np.asarray(broken), line.crossing_bytes[points], line.crossing_count[points])
    return [
        (faults << 128) + (int(size) << 32) + int(count)
        for faults, size, count in zip(*(column.tolist() for column in columns), strict=True)
    ]
