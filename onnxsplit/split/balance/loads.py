"""The load of a span of neighbouring tasks, in any unit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Positions = NDArray[np.int64]
Span = tuple[int, int]
"""Neighbouring tasks, by the positions at which they start and stop."""

# The factors by which one plan may be heavier than another, or than an even share.
THE_BEST = 1.001
"""A plan is proven the best if none is lighter by this."""
NOTICEABLE = 1.005
"""A gain from which another order of the tasks is worth looking for."""
AS_LIGHT = 1.02
"""Plans within this are equally light, and are judged by their cuts."""
EVEN_ENOUGH = 1.05
"""Slicing stops once the heaviest part is within this of an even share."""
WORTH_A_REWRITE = 1.1
"""The gain for which an If or a function is opened."""
TOLERABLE = 1.15
"""The price of cutting at articulation points or where preferred, or of leaving an If whole."""


@dataclass(frozen=True)
class Load:
    """The load of every span of a row of tasks.

    A span's load is the sum of its tasks' amounts, less the refunds for shared amounts that were
    counted twice, plus the highest of its tasks' peaks. A span is never heavier than a span that
    contains it. The balancer relies on that.
    """

    amounts: Floats
    earlier: Positions
    later: Positions
    refunds: Floats
    """Amounts taken off a span that holds both `earlier` and `later`, sorted by `later`."""
    peaks: Floats | None = None
    shared: Sequence[tuple[float, Sequence[int]]] = ()
    """The shared amounts and their tasks, which the refunds came from. A merged load has none."""

    @classmethod
    def of(
        cls,
        amounts: ArrayLike,
        shared: Iterable[tuple[float, Sequence[int]]] = (),
        peaks: ArrayLike | None = None,
    ) -> "Load":
        """Build a load from each task's own amount, and from amounts that tasks share.

        Each `shared` amount is charged once to any span that holds one of its tasks.
        """
        own, shared = np.array(amounts, np.float64), list(shared)
        pairs = []
        for amount, tasks in shared:
            for task in tasks:
                own[task] += amount
            pairs += [(*pair, amount) for pair in pairwise(sorted(tasks))]
        highest = None if peaks is None else np.array(peaks, np.float64)
        return cls(own, *_columns(pairs), highest, shared)

    def __len__(self) -> int:
        return len(self.amounts)

    @cached_property
    def totals(self) -> list[float]:
        """The sum of the amounts before each position, without refunds or peaks."""
        return [0.0, *np.cumsum(self.amounts).tolist()]

    @cached_property
    def ceiling(self) -> float:
        """A load that no span exceeds, even before its refunds."""
        return self.totals[-1] + (0.0 if self.peaks is None else float(self.peaks.max()))

    def between(self, start: int, stop: int) -> float:
        load = self.totals[stop] - self.totals[start]
        if len(self.refunds):
            first, last = self.later.searchsorted((start, stop))
            load -= float(self.refunds[first:last] @ (self.earlier[first:last] >= start))
        if self.peaks is not None:
            load += float(self.peaks[start:stop].max())
        return load

    @cached_property
    def alone(self) -> Floats:
        """Each task's load as a span of its own."""
        within = self.earlier == self.later
        load = np.diff(self.totals) - np.bincount(
            self.later[within], self.refunds[within], len(self)
        )
        return load if self.peaks is None else load + self.peaks

    def merged(self, positions: Positions) -> "Load":
        """Return the load of the segments between `positions`, which include both ends.

        Each segment counts as one task of the result.
        """
        earlier, later = (
            positions.searchsorted(s, "right") - 1 for s in (self.earlier, self.later)
        )
        within = earlier == later
        amounts = np.add.reduceat(self.amounts, positions[:-1])
        amounts -= np.bincount(later[within], self.refunds[within], len(amounts))
        peaks = None if self.peaks is None else np.maximum.reduceat(self.peaks, positions[:-1])
        return replace(
            self,
            amounts=amounts,
            earlier=earlier[~within],
            later=later[~within],
            refunds=self.refunds[~within],
            peaks=peaks,
            shared=(),
        )


def span_totals(
    tasks: int, starts: ArrayLike, stops: ArrayLike, amounts: Sequence[float] | None = None
) -> Floats:
    """Return, for each position from 0 to `tasks`, the total amount of the spans that hold it.

    The spans are half-open. With no `amounts`, count the spans.
    """
    opened, closed = (
        np.bincount(np.asarray(edges, np.int64), amounts, tasks + 1) for edges in (starts, stops)
    )
    return np.maximum(np.cumsum(opened - closed), 0).astype(np.float64)


def _columns(pairs: Sequence[tuple[int, int, float]]) -> tuple[Positions, Positions, Floats]:
    table = np.array(sorted(pairs, key=lambda pair: pair[1]), np.float64).reshape(-1, 3)
    return table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2].copy()
