"""What is asked of a rewrite, and what it did."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

Shaped = tuple[int, tuple[int | None, ...] | None]
"""An element type, and the dimensions if the rank is known."""


@dataclass(frozen=True)
class Rewrite:
    """A rewrite to be made: its kind, and for a single node, where to divide it."""

    kind: str
    target: str = ""
    """The first output of the node to rewrite."""
    divide_at: tuple[int, ...] = ()
    """Where the node's pieces meet, in the kind's own unit: groups of tasks, channels or trees."""
    types: Mapping[str, Shaped] = field(default_factory=dict)
    """The inferred types that the rewrite depends on, or those that it is to declare."""


@dataclass(frozen=True)
class Applied:
    """A rewrite that was carried out."""

    rewrite: Rewrite
    summary: str
    pieces: tuple[str, ...] = ()
    """A value that each new piece defines."""
    interchangeable: bool = False
    """Whether the pieces are alike, and may run in any order."""
    final: bool = False
    """Whether opening the pieces again would gain nothing."""

    def joined_within(self, parts: Sequence[int | None]) -> Rewrite:
        """Given each piece's part, return the rewrite that divides only between parts."""
        points = self.rewrite.divide_at
        if self.interchangeable:  # only their number in each part matters
            counts = [count for _, count in sorted(Counter(part or 0 for part in parts).items())]
            needed = [points[total - 1] for total in accumulate(counts[:-1])]
        else:
            needed = [at for at, (a, b) in zip(points, pairwise(parts), strict=False) if a != b]
        return replace(self.rewrite, divide_at=tuple(needed))


class Indivisible(Exception):
    """A node must stay whole. The message says why."""
