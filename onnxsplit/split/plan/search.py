"""The search for the best partition: it offers positions to the balancer, and picks an answer.

If the strategy is "auto" and the goal is only equal sizes, the articulation points are tried first,
which gives the *narrow* plan. Unless that is good enough, every allowed position is tried in one
ordering after another, which gives the *wide* plans. Last, `branches` looks for a better order.
Within an ordering, the preferred positions are offered first.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...progress import note
from ..balance.balancer import Limit, best_cuts, fewest_parts, fullest_cuts
from ..balance.links import best_cuts_with_links
from ..balance.loads import AS_LIGHT, NOTICEABLE, TOLERABLE, Positions, Span
from ..cuts.ordering import (
    Mask,
    Ordering,
    Orderings,
    Partition,
    meets_preferences,
    penalties_at,
    widening,
    with_both_ends,
)
from .bound import lower_bound
from .branches import lighter_order
from .goal import Costs, Goal, caps_of, heaviest_stage, links_of, load_of

_FEW_TENSORS = 8
_MOST_SEARCHES = 4


class _Scored(NamedTuple):
    """A partition, with the figures by which it is judged."""

    partition: Partition
    max_load: float
    penalty: int
    preferred: bool


@dataclass(frozen=True)
class Search:
    """The search of a model's orderings for the partition that best meets a goal."""

    orderings: Orderings
    goal: Goal
    oversized: Mapping[Ordering, Sequence[Span]] = field(default_factory=dict)
    """Spans whose files are known to be larger than the cap."""
    required: Sequence[int] = ()
    """The positions, in the only ordering, at which there must be a cut."""
    interleaves: bool = True
    """Whether to look beyond the orderings, for an order that interleaves parallel branches."""
    orders: dict[int, list[list[int] | None]] = field(default_factory=dict)
    """The results of each search for such an order so far, by the number of parts."""

    def excluding(self, ordering: Ordering, spans: Sequence[Span]) -> "Search":
        """Return a search in which no part of this ordering may contain one of these spans."""
        known = self.oversized.get(ordering, ())
        return replace(self, oversized={**self.oversized, ordering: [*known, *spans]})

    def best(self, n_parts: int, costs: Costs) -> Partition | None:
        """Return the partition that the goal's strategy asks for, or None if none fits."""
        if self.goal.fill:
            return self._fullest(n_parts)
        bound = lower_bound(self.orderings.analysis, self.goal, n_parts, costs).value
        narrow = None
        if self.goal.strategy == "auto" and self.goal.is_plain and not self.required:
            first = self.orderings.first
            allowed = self.offered(first) & first.at_articulation_point
            narrow = self._balance(first, allowed, n_parts, costs, bound)
        if narrow and narrow.preferred and narrow.max_load <= TOLERABLE * bound:
            return narrow.partition
        if narrow:
            note("the articulation points give no even plan, so wider cuts are tried")
        wide = self._balance_each(n_parts, costs, bound)
        so_far = _pick(None, wide, self._slack) if wide else None
        if better := self._interleaved(so_far, n_parts, costs, bound):
            note("an order that interleaves parallel branches gives a better plan")
            wide = [better]
        return _pick(narrow, wide, self._slack).partition if wide else None

    def fewest_parts(self) -> int | None:
        """Return the least number of parts that respects the goal's caps, or None if none does."""
        counts = []
        for ordering in self.orderings:
            positions = with_both_ends(self.offered(ordering))
            most = self.goal.devices or len(positions) - 1
            counts.append(fewest_parts(self.limits(ordering, positions, most)))
        fewest = min(filter(None, counts), default=None)
        fewer = fewest - 1 if fewest else self.goal.devices or 0
        while fewer > 1 and self._interleaved(None, fewer, None, 0):
            fewest, fewer = fewer, fewer - 1
        return fewest

    def most_parts(self) -> int:
        """Return the greatest number of parts that the allowed positions give in any ordering."""
        if not self.orderings.analysis.flow.tasks:
            return 1
        return 1 + max(int(self.offered(ordering).sum()) for ordering in self.orderings)

    def offered(self, ordering: Ordering) -> Mask:
        """Return the positions at which the goal allows a cut."""
        allowed = ordering.possible.copy()
        if self.goal.strategy == "single":
            allowed &= ordering.crossing_count == 1
        if not self.goal.caches_may_cross:
            allowed &= ~ordering.crossed_by_a_cache
        allowed[list(self.required)] = True
        return allowed

    def limits(self, ordering: Ordering, positions: Positions, n_parts: int) -> list[Limit]:
        """Return the caps and the required cuts, as limits on the segments between `positions`."""
        limits = []
        if self.required:
            across = [_segments_of((cut - 1, cut + 1), positions) for cut in self.required]
            limits.append(Limit(ordering.size.merged(positions), [np.inf] * n_parts, across))
        oversized = [_segments_of(span, positions) for span in self.oversized.get(ordering, ())]
        for load, caps in caps_of(ordering, self.goal, n_parts):
            limits.append(Limit(load.merged(positions), caps, oversized))
        return limits

    @property
    def _slack(self) -> float:
        """The factor by which a plan may be heavier, if its cuts have a lower penalty.

        It is 1 where links are paid for, since the load then already rewards a narrower cut.
        """
        return 1.0 if self.goal.bandwidths else AS_LIGHT

    def _fullest(self, n_parts: int) -> Partition | None:
        """Fill each ordering, at the best positions that allow a plan, and keep the fullest."""
        filled = []
        for ordering in self.orderings:
            for positions in widening(ordering, self.offered(ordering)):
                limits = self.limits(ordering, positions, n_parts)
                penalties = penalties_at(ordering, positions)
                if chosen := fullest_cuts(ordering.size.merged(positions), limits, penalties):
                    filled.append(Partition(ordering, positions[chosen].tolist()))
                    break
        return max(filled, key=_fullness, default=None)

    def _balance_each(self, n_parts: int, costs: Costs, bound: float) -> list[_Scored]:
        """Balance one ordering after another, until one leaves nothing to gain."""
        results = []
        for ordering in self.orderings:
            if found := self._balance(ordering, self.offered(ordering), n_parts, costs, bound):
                results.append(found)
                if (
                    found.preferred
                    and found.max_load <= self._slack * bound
                    and _widest(found.partition) <= _FEW_TENSORS
                ):
                    break
        return results

    def _interleaved(
        self, so_far: _Scored | None, n_parts: int, costs: Costs, bound: float
    ) -> _Scored | None:
        """Return a plan in another order, if it fits where none did, or is clearly lighter."""
        goal, first = self.goal, self.orderings.first
        below = so_far.max_load / max(self._slack, NOTICEABLE) if so_far else np.inf
        if not self.interleaves or goal.strategy == "single" or goal.fill or below < bound:
            return None
        if not (so_far or goal.max_size or goal.max_memory):
            return None
        # A cap on the files makes this search repeat, but its answer seldom changes.
        orders = self.orders.setdefault(n_parts, [])
        if len(orders) < _MOST_SEARCHES:
            start = so_far.partition if so_far else _evenly(first, n_parts)
            orders.append(lighter_order(start, self._with_real_cap(), costs, below))
        if (order := next(filter(None, reversed(orders)), None)) is None:
            return None
        ordering = self.orderings.of(order)
        found = self._balance(ordering, self.offered(ordering), n_parts, costs, bound)
        if not (found and so_far):
            return found
        is_far_wider = _widest(found.partition) > max(2 * _widest(so_far.partition), _FEW_TENSORS)
        price = TOLERABLE if is_far_wider or (so_far.preferred and not found.preferred) else 1
        return found if found.max_load * price < so_far.max_load else None

    def _with_real_cap(self) -> Goal:
        """Return the goal, with `max_size` lowered below the estimate of every oversized span.

        Such a span shows how much of the cap the declarations take.
        """
        sizes = (
            ordering.file_size.between(*span)
            for ordering, spans in self.oversized.items()
            for span in spans
        )
        caps = [self.goal.max_size or 0, *(int(size) - 1 for size in sizes)]
        return replace(self.goal, max_size=min(caps) or None)

    def _balance(
        self, ordering: Ordering, allowed: Mask, n_parts: int, costs: Costs, bound: float
    ) -> _Scored | None:
        """Balance one ordering, giving up preferred positions only for a much lighter plan."""
        load, speeds, results = load_of(ordering, costs), self.goal.speeds_for(n_parts), []
        links = links_of(ordering, self.goal, n_parts)
        for preferred in widening(ordering, allowed):
            positions = np.union1d(preferred, self.required).astype(np.int64)
            if len(positions) <= n_parts:
                continue
            penalties = penalties_at(ordering, positions)
            limits = self.limits(ordering, positions, n_parts)
            problem = load.merged(positions), speeds, limits, penalties
            chosen = (
                best_cuts_with_links(*problem, links.merged(positions))
                if links
                else best_cuts(*problem)
            )
            if chosen:
                partition = Partition(ordering, positions[chosen].tolist())
                loads = [load.between(*span) for span in partition.spans]
                max_load = heaviest_stage(partition, self.goal, loads)
                penalty = sum(penalties[index] for index in chosen)
                results.append(_Scored(partition, max_load, penalty, meets_preferences(partition)))
                if max_load <= TOLERABLE * bound:
                    break
        return _near_the_lightest(results, TOLERABLE)[0] if results else None


def _widest(partition: Partition) -> float:
    """Return the most tensors that cross one cut."""
    return float(partition.ordering.crossing_count[partition.positions].max())


def _evenly(ordering: Ordering, n_parts: int) -> Partition:
    """Divide an ordering into equal bytes, whether or not a cut may fall there."""
    totals = ordering.size.totals
    cuts = np.searchsorted(totals, np.linspace(0, totals[-1], n_parts + 1)[1:-1])
    return Partition(ordering, [0, *cuts.tolist(), len(ordering)])


def _fullness(partition: Partition) -> tuple[bool, list[float]]:
    sizes = [partition.ordering.size.between(*span) for span in partition.spans]
    return meets_preferences(partition), sizes


def _pick(narrow: _Scored | None, wide: Sequence[_Scored], slack: float) -> _Scored:
    """Choose among the narrow plan, if there is one, and the wide plans.

    Of the plans that are light enough, those at preferred positions win, and then the narrow plan.
    Among wide plans within the factor `slack` of each other, the least penalty wins.
    """
    preferred = [found for found in _near_the_lightest(wide, TOLERABLE) if found.preferred]
    finalists = preferred or wide
    light_enough = TOLERABLE * min(found.max_load for found in wide)
    if (
        narrow
        and narrow.max_load <= light_enough
        and (narrow.preferred or not finalists[0].preferred)
    ):
        return narrow
    return min(_near_the_lightest(finalists, slack), key=lambda found: found.penalty)


def _near_the_lightest(results: Sequence[_Scored], factor: float) -> list[_Scored]:
    least = min(found.max_load for found in results)
    return [found for found in results if found.max_load <= factor * least]


def _segments_of(span: Span, positions: Positions) -> Span:
    """Return the shortest span of segments that contains a span of tasks."""
    return bisect_right(positions, span[0]) - 1, bisect_left(positions, span[1])
