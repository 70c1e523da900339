"""The records of a rewrite: what is asked of it, and what it did."""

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
    """The points where the pieces meet, counted in groups of tasks, in channels or in trees."""
    types: Mapping[str, Shaped] = field(default_factory=dict)
    """The inferred types that the rewrite depends on, or those that it is to declare."""


@dataclass(frozen=True)
class Applied:
    """A rewrite that was carried out."""

    rewrite: Rewrite
    summary: str
    pieces: tuple[str, ...] = ()
    """The names of values that the new pieces define, by which the pieces are found in a plan."""
    interchangeable: bool = False
    """Whether the pieces are alike, and may run in any order."""
    final: bool = False
    """Whether opening the pieces again would gain nothing."""

    def joined_within(self, parts: Sequence[int | None]) -> Rewrite:
        """Return the rewrite that divides only between parts, given the part of each piece."""
        points = self.rewrite.divide_at
        if self.interchangeable:  # only their number in each part matters
            counts = [count for _, count in sorted(Counter(part or 0 for part in parts).items())]
            needed = [points[total - 1] for total in accumulate(counts[:-1])]
        else:
            needed = [at for at, (a, b) in zip(points, pairwise(parts), strict=False) if a != b]
        return replace(self.rewrite, divide_at=tuple(needed))


class Indivisible(Exception):
    """The refusal to divide a node. The message says why it must stay whole."""
