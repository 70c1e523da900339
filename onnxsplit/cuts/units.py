"""Units: tasks that the search through parallel branches moves together."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

import numpy as np

from ..balance.load import Load
from ..balance.prefixes import Precedence
from ..balance.stages import Shared, Tensors, UnitLoad
from ..graph.operators import SHAPE_READERS
from .ordering import Ordering

START = 0
"""The unit that runs before all others.

It holds only tasks that read no other unit, such as the Cast of an input.
"""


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
