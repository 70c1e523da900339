"""Ranking the positions where a cut can fall.

A *preference* is a property that a position should have, such as not dividing a fusion. A *penalty*
ranks a position by the preferences that it breaks, then by the bytes and tensors that cross it.
"""

from collections.abc import Iterator

import numpy as np

from ..balance.load import Positions
from .ordering import Mask, Ordering
from .partition import Partition

# A penalty is one number, so that penalties add up. Each term outweighs any total of the next.
_PER_PREFERENCE, _PER_BYTE, _PER_TENSOR = 2**128, 2**32, 1


def preferences(ordering: Ordering) -> list[Mask]:
    """Return the positions that meet each preference, with the least important preference first."""
    return [ordering.unfused, ordering.portable, ordering.outside_caches]


def meets_preferences(partition: Partition) -> bool:
    """Tell whether every cut of a partition meets every preference."""
    cuts = partition.positions[1:-1]
    return all(preferred[cuts].all() for preferred in preferences(partition.ordering))


def penalties_at(ordering: Ordering, positions: Positions) -> list[int]:
    """Return each position's penalty: broken preferences, then crossing bytes, then tensors."""
    broken = np.zeros(len(positions), np.int64)
    for importance, preferred in enumerate(preferences(ordering)):
        broken[~preferred[positions]] += 2**importance
    sizes, counts = ordering.crossing_bytes[positions], ordering.crossing_count[positions]
    return [
        breaks * _PER_PREFERENCE + int(size) * _PER_BYTE + int(count) * _PER_TENSOR
        for breaks, size, count in zip(
            broken.tolist(), sizes.tolist(), counts.tolist(), strict=True
        )
    ]


def widening(ordering: Ordering, allowed: Mask) -> Iterator[Positions]:
    """Yield ever more of the allowed positions, as one preference after another is given up."""
    masks, count = preferences(ordering), -1
    for dropped in range(len(masks) + 1):
        positions = with_both_ends(np.logical_and.reduce([allowed, *masks[dropped:]]))
        if len(positions) > count:
            count = len(positions)
            yield positions


def with_both_ends(allowed: Mask) -> Positions:
    """Return the positions that a mask allows, with the start and the end of the ordering added."""
    return np.concatenate([[0], np.flatnonzero(allowed), [len(allowed) - 1]])
