"""A model's tasks in one order, the positions at which it may be cut, and its partitions.

A *preference* is a property that a position should have, such as not dividing a fusion. A *penalty*
ranks a position by the preferences that it breaks, then by the bytes and tensors that cross it.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...model.graph.operators import SHAPE_READERS
from ...model.graph.part_contents import PartContents, is_small, part_contents
from ...model.graph.value_type import type_text
from ...ort.values import numpy_lacks
from ..balance.links import Transfers
from ..balance.loads import Floats, Load, Positions, Span, span_totals
from .analysis import Analysis
from .memory import working_memory
from .task_orders import cache_groups, candidate_orders, fused_pairs
from .trunk import Point

Mask = NDArray[np.bool_]
"""A flag for each position of an ordering, both ends included."""

ONE_ORDER_FROM = 20_000  # tasks

# A penalty is one number, so that penalties add up. Each term outweighs any total of the next.
_PER_PREFERENCE, _PER_BYTE, _PER_TENSOR = 2**128, 2**32, 1


class Ordering:
    """One topological order of the tasks, with what crosses each position and each span's loads.

    Position `p` is the cut before `order[p]`, and both ends count as positions too. With `relay`,
    the model's inputs and outputs also cross the cuts.
    """

    def __init__(self, analysis: Analysis, order: Sequence[int], relay: bool = False) -> None:
        self.analysis, self.order, self.relay = analysis, order, relay
        flow = self._flow = analysis.flow
        self._index_of = index_of = dict(zip(order, range(len(order)), strict=True))
        self._made = {name: index_of[task] for task in order for name in flow.writes[task]}
        self._last_read = {name: index_of[task] for task in order for name in flow.reads[task]}
        made, last_read = self._made, self._last_read
        if relay:
            made = dict.fromkeys(flow.inputs, 0) | made
            last_read = last_read | dict.fromkeys(flow.declared_outputs, len(order) - 1)
        self._names = [name for name in made if name in last_read]
        self._from = np.array([made[name] for name in self._names], np.int64) + 1
        self._until = np.array([last_read[name] for name in self._names], np.int64) + 1

    def __len__(self) -> int:
        return len(self.order)

    @cached_property
    def crossing_bytes(self) -> Floats:
        sizes = self.analysis.sizes
        return self._alive([sizes.get(name, 0) for name in self._names])

    @cached_property
    def crossing_count(self) -> Floats:
        return self._alive([1] * len(self._names))

    @cached_property
    def possible(self) -> Mask:
        """The positions where a cut can fall.

        Every value that crosses there has a type, and both sides would have an output.
        """
        live = np.array([task in self._flow.live for task in self.order] + [False])
        after_a_live_task = np.cumsum(live) - live > 0
        types = self.analysis.types
        typed = self._alive([name not in types for name in self._names]) == 0
        # onnxruntime refuses these operands as inputs unless their shape is declared.
        shapeless = {
            name
            for task in self.order
            if self._flow.ops[task] == "Resize"
            for name in self._flow.nodes[task].input[2:]
            if name in types and not types[name].ranked
        }
        if shapeless:
            typed &= self._alive([name in shapeless for name in self._names]) == 0
        return np.asarray(live & after_a_live_task & typed)

    @cached_property
    def portable(self) -> Mask:
        """The positions where all that crosses has a known rank and a type that numpy can carry."""
        types = self.analysis.types
        odd = {
            typed
            for typed in set(types.values())
            if not typed.ranked or numpy_lacks(type_text(typed.declare("").type))
        }
        crossing = [bool(odd) and types.get(name) in odd for name in self._names]
        return np.asarray(self._alive(crossing) == 0)

    @cached_property
    def unfused(self) -> Mask:
        """The positions that separate no two tasks that onnxruntime may fuse."""
        pairs = [self._index_of[task] + 1 for pair in fused_pairs(self._flow) for task in pair]
        return np.asarray(span_totals(len(self), pairs[::2], pairs[1::2]) == 0)

    @cached_property
    def outside_caches(self) -> Mask:
        """The positions that separate none of the tasks that read and renew one cache."""
        groups = cache_groups(self._flow, self.analysis.roles.carried)
        spans = [[self._index_of[task] + 1 for task in group] for group in groups]
        return np.asarray(span_totals(len(self), list(map(min, spans)), list(map(max, spans))) == 0)

    @cached_property
    def crossed_by_a_cache(self) -> Mask:
        """The positions crossed by a value that is also a cache or a state for the next step."""
        presents = self.analysis.roles.presents
        return np.asarray(self._alive([name in presents for name in self._names]) > 0)

    @cached_property
    def articulation_spans(self) -> dict[Point, range]:
        """The positions at which each articulation point is all of the trunk that crosses."""
        readers, trunk, index_of = self._flow.readers, self.analysis.trunk, self._index_of
        spans = {}
        for point in trunk.articulation_points:
            first = min(
                index_of[task] for name in point for task in readers[name] if task in trunk.core
            )
            spans[point] = range(self._made[point[0]] + 1, first + 1)
        return spans

    @cached_property
    def articulation_points(self) -> dict[Point, list[int]]:
        """The articulation points where a cut can fall, in order, with their possible positions."""
        possible = self.possible.tolist()
        return {
            point: positions
            for point, span in self.articulation_spans.items()
            if (positions := [position for position in span if possible[position]])
        }

    @cached_property
    def at_articulation_point(self) -> Mask:
        spans = self.articulation_spans.values()
        return np.asarray(
            span_totals(len(self), [s.start for s in spans], [s.stop for s in spans]) > 0
        )

    def place_of(self, position: int) -> str | None:
        """Say where a position is among the model's scopes, if it has any."""
        tasks = self._core_tasks
        return self.analysis.scopes.place(
            tasks, bisect_left(tasks, position, key=self._index_of.__getitem__)
        )

    @cached_property
    def _core_tasks(self) -> list[int]:
        core = self.analysis.trunk.core
        return [task for task in self.order if task in core]

    @cached_property
    def transfers(self) -> tuple[Transfers, Transfers]:
        """The tensors that spans receive, and those that they send.

        Without `relay`, a tensor goes once to each part that reads its data, and to no other.
        """
        flow, sizes, end = self._flow, self.analysis.sizes, len(self) + 1
        received, sent = [], []
        for name, first, after_last in zip(self._names, self._from, self._until, strict=True):
            size = sizes.get(name, 0)
            if self.relay:
                received.append((size, first, after_last, 0, end))
                sent.append((size, 0, end, first, after_last))
                continue
            readers = (task for task in flow.readers[name] if flow.ops[task] not in SHAPE_READERS)
            after_reads = [first, *sorted(self._index_of[task] + 1 for task in readers)]
            received += [(size, *starts, starts[1], end) for starts in pairwise(after_reads)]
            sent.append((size, 0, first, first, after_reads[-1]))
        return Transfers.of(received), Transfers.of(sent)

    def cost(self, by_node: Sequence[float]) -> Load:
        """Return the load in FLOPs or seconds, given the cost of each node by its index."""
        return Load.of(np.array(by_node)[list(self.order)])

    @cached_property
    def size(self) -> Load:
        """The bytes of nodes and weights. Small constants that several tasks share are left out."""
        return self._bytes_held(with_small=False)

    @cached_property
    def file_size(self) -> Load:
        """The bytes of a part's files, less header and declarations: never an overestimate."""
        return self._bytes_held(with_small=True, framing=2)

    @cached_property
    def memory(self) -> Load:
        """The estimated memory of a running part: its nodes, its weights and its working memory."""
        held, peaks = working_memory(self.analysis, self._index_of, self._made, self._last_read)
        return self._bytes_held(with_small=False, extra=held, peaks=peaks)

    def _bytes_held(
        self,
        with_small: bool,
        framing: int = 0,
        extra: Iterable[tuple[float, Sequence[int]]] = (),
        peaks: Floats | None = None,
    ) -> Load:
        """Return the load of the nodes, weights and functions that each span would hold.

        `with_small` counts the small constants that tasks share, and `framing` is the bytes added
        to each item. `extra` has more shared amounts. Leftover constants go to the last task.
        """
        constants, nodes = self.analysis.task_constants, self._flow.model.nodes
        index_of = self._index_of
        users = dict(constants.users)
        for item in constants.leftovers if self.order else ():
            users[item] = list({*users.get(item, ()), self.order[-1]})
        own = [nodes[task].size + framing for task in self.order]
        shared = list(extra)
        for item, tasks in users.items():
            if len(tasks) == 1:
                own[index_of[tasks[0]]] += item.size + framing
            elif with_small or not is_small(item):
                shared.append((item.size + framing, [index_of[task] for task in tasks]))
        return Load.of(own, shared, peaks)

    def _alive(self, amounts: Sequence[float]) -> Floats:
        """Sum the `amounts`, one for each of `_names`, of the values that cross each position."""
        return span_totals(len(self), self._from, self._until, amounts)


class Orderings:
    """The orderings worth trying for one model, each made when it is first reached."""

    def __init__(
        self, analysis: Analysis, relay: bool = False, only_order: Sequence[int] | None = None
    ) -> None:
        self.analysis, self.relay, self._only_order = analysis, relay, only_order
        self._made: list[Ordering] = []
        self._others: dict[tuple[int, ...], Ordering] = {}

    def of(self, order: Sequence[int]) -> Ordering:
        """Return the ordering for an order that was found for one goal only.

        It is made once, and is not among the orderings that iteration yields.
        """
        if (key := tuple(order)) not in self._others:
            self._others[key] = Ordering(self.analysis, order, self.relay)
        return self._others[key]

    @cached_property
    def _orders(self) -> Iterator[Sequence[int]]:
        if self._only_order is not None:
            return iter([self._only_order])
        flow = self.analysis.flow
        orders = candidate_orders(flow, self.analysis.trunk, self.analysis.sizes)
        return islice(orders, 1 if len(flow.tasks) >= ONE_ORDER_FROM else None)

    @property
    def first(self) -> Ordering:
        """The ordering that is nearest to the file's order."""
        return next(iter(self))

    def __iter__(self) -> Iterator[Ordering]:
        yield from self._made[:]
        for order in self._orders:
            self._made.append(Ordering(self.analysis, order, self.relay))
            yield self._made[-1]


class Placement(NamedTuple):
    """Which parts an accelerator can run."""

    forced_by: Sequence[Sequence[str]]
    """For each part, the types of the nodes that keep it on the CPU."""
    share: float
    """The fraction of the model's FLOPs that is in the accelerator's parts."""


@dataclass(frozen=True)
class Partition:
    """Where the cuts fall in an ordering, and so what each part holds."""

    ordering: Ordering
    positions: list[int]
    """The positions of the cuts, with both ends of the ordering."""
    named: Sequence[Sequence[str]] = ()
    """For each cut, the tensors that the caller asked for, which come first in its boundary."""
    placement: Placement | None = None

    def forced_by(self, part: int) -> Sequence[str]:
        """Return the types of the nodes that keep a part on the CPU, if there are any."""
        return self.placement.forced_by[part] if self.placement else ()

    @property
    def spans(self) -> list[Span]:
        return list(pairwise(self.positions))

    @cached_property
    def contents(self) -> list[PartContents]:
        ordering, analysis = self.ordering, self.ordering.analysis
        groups = [ordering.order[start:stop] for start, stop in self.spans]
        flow, constants, depth = analysis.flow, analysis.task_constants, analysis.trunk.depth
        return part_contents(flow, constants, groups, depth, ordering.relay, self.named)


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
