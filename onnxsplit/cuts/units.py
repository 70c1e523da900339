"""Units: steps that the search through parallel branches moves together."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence

import numpy as np

from ..balance.load import Load
from ..balance.prefixes import Precedence
from ..balance.stages import Shared, Tensors, UnitLoad
from ..graph.operators import SHAPE_READERS
from .schedule import Schedule

START = 0
"""The unit that runs before all others. It holds what joins no step, such as an input's Cast."""


class Units:
    """A schedule's steps in fewer units, which depend on each other as their first steps do."""

    def __init__(self, schedule: Schedule, joins: Callable[[int, int], bool]) -> None:
        """`joins(step, unit)` is asked where that unit needs all else that the step reads."""
        self._schedule, sources = schedule, schedule.analysis.flow.sources
        self.of_step: dict[int, int] = {}
        self._first_positions = [-1]
        needs, ancestors = [0], [1 << START]
        for position, step in enumerate(schedule.order):
            read = {self.of_step[source] for source in sources[step]} or {START}
            unit, needed = max(read), sum(1 << each for each in read)
            if needed & ~ancestors[unit] or not joins(step, unit):
                unit = len(needs)
                needs.append(needed)
                ancestors.append(1 << unit)
                for each in read:
                    ancestors[unit] |= ancestors[each]
                self._first_positions.append(position)
            self.of_step[step] = unit
        self.precedence = Precedence(needs)

    def __len__(self) -> int:
        return len(self._first_positions)

    def prefix_at(self, position: int) -> int:
        """Return the units that begin before a position of the schedule."""
        return (1 << int(np.searchsorted(self._first_positions, position))) - 1

    def load(self, load: Load, ignored: Container[int] = ()) -> UnitLoad:
        """Return a load of the schedule's, without its peaks and the `ignored` steps."""
        order, amounts = self._schedule.order, load.amounts.copy()
        own, shared = np.zeros(len(self)), []
        for amount, positions in load.shared:
            amounts[list(positions)] -= amount
            units = {self.of_step[order[p]] for p in positions if order[p] not in ignored}
            if len(units) > 1:
                shared.append((amount, units))
            else:
                own[list(units)] += amount
        amounts[[step in ignored for step in order]] = 0
        own += np.bincount([self.of_step[step] for step in order], amounts, len(self))
        return UnitLoad(own, _shared(shared))

    def tensors(self) -> Tensors:
        """As for links, a stage that only measures a tensor is not sent it, unless parts relay."""
        analysis, relay = self._schedule.analysis, self._schedule.relay
        flow, readers = analysis.flow, defaultdict(set)
        for step, unit in self.of_step.items():
            for name in flow.reads[step] if relay or flow.ops[step] not in SHAPE_READERS else ():
                if self.of_step.get(flow.producer.get(name, -1), unit) != unit:
                    readers[name].add(unit)
        producers = np.array([self.of_step[flow.producer[name]] for name in readers], np.int64)
        sized = ((analysis.sizes.get(name, 0), units) for name, units in readers.items())
        return Tensors(producers, _shared(sized))

    def order_of(self, parts: Sequence[int]) -> list[int]:
        """Given each unit's part, return the steps part by part. Those of the start come late."""
        flow, order = self._schedule.analysis.flow, self._schedule.order
        part_of = {step: parts[unit] for step, unit in self.of_step.items()}
        for step in (step for step in reversed(order) if self.of_step[step] == START):
            readers = (r for name in flow.writes[step] for r in flow.readers.get(name, ()))
            part_of[step] = min((part_of[reader] for reader in readers), default=0)
        return sorted(order, key=part_of.__getitem__)


def _shared(groups: Iterable[tuple[float, set[int]]]) -> Shared:
    listed = list(groups)
    amounts = np.array([amount for amount, _ in listed], np.float64)
    return Shared(amounts, [sorted(units) for _, units in listed])
