"""What a goal balances in one ordering: each stage's bytes, FLOPs or seconds, and its links."""

from collections.abc import Sequence

from ..balance.links import Links
from ..balance.load import Load
from ..cuts.ordering import Ordering
from ..cuts.partition import Partition
from .goal import Goal

Costs = Sequence[float] | None
"""Each node's cost, or None where the balance is by size."""


def load_of(ordering: Ordering, costs: Costs) -> Load:
    """Return the load to balance: the `costs`, or bytes if there are none."""
    return ordering.size if costs is None else ordering.cost(costs)


def caps_of(ordering: Ordering, goal: Goal, n_parts: int) -> list[tuple[Load, Sequence[float]]]:
    """Return each load that the goal caps, with the cap of each part."""
    caps: list[tuple[Load, Sequence[float]]] = []
    if goal.max_size:
        caps.append((ordering.file_size, [goal.max_size] * n_parts))
    if goal.max_memory:
        caps.append((ordering.memory, goal.memory_for(n_parts)))
    return caps


def links_of(ordering: Ordering, goal: Goal, n_parts: int) -> Links | None:
    return Links(*ordering.transfers, goal.link_prices(n_parts)) if goal.bandwidths else None


def link_loads(partition: Partition, goal: Goal) -> list[float]:
    """Return what each stage pays to receive and to send."""
    links = links_of(partition.ordering, goal, len(partition.spans))
    return links.paid(partition.positions) if links else [0.0] * len(partition.spans)


def heaviest_stage(partition: Partition, goal: Goal, loads: Sequence[float]) -> float:
    """Return the greatest of the parts' `loads`, each over its speed and with its links added."""
    stages = zip(loads, goal.speeds_for(len(loads)), link_loads(partition, goal), strict=True)
    return max(load / speed + paid for load, speed, paid in stages)
