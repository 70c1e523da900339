"""Which of the possible positions make the better cuts."""

from collections.abc import Iterator

import numpy as np

from ..balance.load import Positions
from .ordering import Mask, Ordering
from .partition import Partition

# A penalty is one number, so that penalties add up. Each unit outweighs any total of the next.
_PER_PREFERENCE, _PER_BYTE, _PER_TENSOR = 2**128, 2**32, 1


def preferences(ordering: Ordering) -> list[Mask]:
    """What a position should be, the least important first."""
    return [ordering.unfused, ordering.portable, ordering.outside_caches]


def meets_preferences(partition: Partition) -> bool:
    cuts = partition.positions[1:-1]
    return all(preferred[cuts].all() for preferred in preferences(partition.ordering))


def penalties_at(ordering: Ordering, positions: Positions) -> list[int]:
    """Rank positions by broken preferences, then by crossing bytes, then by crossing tensors."""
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
    return np.concatenate([[0], np.flatnonzero(allowed), [len(allowed) - 1]])
