"""Which of the possible positions make the better cuts."""

from collections.abc import Iterator

import numpy as np

from ..balance.load import Positions
from .partition import Partition
from .schedule import Mask, Schedule

# A penalty is one number, so that penalties add up. Each unit outweighs any total of the next.
_PER_PREFERENCE, _PER_BYTE, _PER_TENSOR = 2**128, 2**32, 1


def preferences(schedule: Schedule) -> list[Mask]:
    """What a position should be, the least important first."""
    return [schedule.unfused, schedule.portable, schedule.outside_caches]


def meets_preferences(partition: Partition) -> bool:
    cuts = partition.positions[1:-1]
    return all(preferred[cuts].all() for preferred in preferences(partition.schedule))


def penalties_at(schedule: Schedule, positions: Positions) -> list[int]:
    """Rank positions by broken preferences, then by crossing bytes, then by crossing tensors."""
    broken = np.zeros(len(positions), np.int64)
    for importance, preferred in enumerate(preferences(schedule)):
        broken[~preferred[positions]] += 2**importance
    sizes, counts = schedule.crossing_bytes[positions], schedule.crossing_count[positions]
    return [
        breaks * _PER_PREFERENCE + int(size) * _PER_BYTE + int(count) * _PER_TENSOR
        for breaks, size, count in zip(
            broken.tolist(), sizes.tolist(), counts.tolist(), strict=True
        )
    ]


def widening(schedule: Schedule, allowed: Mask) -> Iterator[Positions]:
    """Yield ever more of the allowed positions, as one preference after another is given up."""
    masks, count = preferences(schedule), -1
    for dropped in range(len(masks) + 1):
        positions = with_both_ends(np.logical_and.reduce([allowed, *masks[dropped:]]))
        if len(positions) > count:
            count = len(positions)
            yield positions


def with_both_ends(allowed: Mask) -> Positions:
    return np.concatenate([[0], np.flatnonzero(allowed), [len(allowed) - 1]])
