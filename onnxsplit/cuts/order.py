"""Orders of a model's steps that keep few values alive. Each position in one is a cut."""

import heapq
from collections.abc import Iterator, Mapping, Sequence

from ..graph.flow import Flow
from ..graph.operators import SHAPE_READERS
from .trunk import Trunk


def candidate_orders(flow: Flow, trunk: Trunk, sizes: Mapping[str, int]) -> Iterator[list[int]]:
    """Yield distinct orders, the one nearest to the file's first."""
    seen: list[list[int]] = []
    for base in _base_orders(flow, trunk, sizes):
        order = _around_the_core(flow, trunk, base)
        if order not in seen:
            seen.append(order)
            yield order


def _base_orders(flow: Flow, trunk: Trunk, sizes: Mapping[str, int]) -> Iterator[list[int]]:
    yield flow.steps
    yield _depth_first(flow, trunk, heaviest_first=True)
    yield _depth_first(flow, trunk, heaviest_first=False)
    yield _fewest_bytes_alive(flow, sizes)


def _around_the_core(flow: Flow, trunk: Trunk, base: Sequence[int]) -> list[int]:
    """Keep the base order for the trunk's core, and place every other step by need.

    Twigs, dead nodes and readers of the trunk's shapes come as early as they can, which releases
    what they read. Side values come just before their first reader.
    """
    core, sources = trunk.core, flow.sources
    slot = {step: 2 * place for place, step in enumerate(base) if step in core}
    earliest = dict(slot)
    lazy = []
    for step in flow.steps:
        if step not in core:
            earliest[step] = max((earliest[source] for source in sources[step]), default=-2)
            measures_trunk = flow.ops[step] in SHAPE_READERS and trunk.steps & set(sources[step])
            if measures_trunk or step in trunk.steps or step not in flow.live:
                slot[step] = earliest[step] + 1
            else:
                lazy.append(step)
    for step in reversed(lazy):
        readers = [reader for name in flow.writes[step] for reader in flow.readers.get(name, ())]
        slot[step] = min((slot[reader] for reader in readers), default=earliest[step] + 1)
    return sorted(flow.steps, key=slot.__getitem__)


def _depth_first(flow: Flow, trunk: Trunk, heaviest_first: bool) -> list[int]:
    """Finish each branch before starting the next."""

    def in_turn(steps: Sequence[int]) -> list[int]:
        return sorted(steps, key=trunk.depth.__getitem__, reverse=not heaviest_first)

    last = [flow.producer.get(name, -1) for name in flow.declared_outputs]
    pending = in_turn([step for step in last if step in trunk.depth])
    opened = set()
    order: dict[int, None] = {}
    while pending:
        step = pending[-1]
        if step in opened:
            order[pending.pop()] = None
        else:
            opened.add(step)
            pending += in_turn([source for source in flow.sources[step] if source not in opened])
    return list(order)


def _fewest_bytes_alive(flow: Flow, sizes: Mapping[str, int]) -> list[int]:
    """Take, of the steps that are ready, the one that frees most and adds least."""
    unread = {name: len(readers) for name, readers in flow.readers.items()}
    waiting = {step: len(flow.sources[step]) for step in flow.steps}

    def growth(step: int) -> int:
        freed = [name for name in flow.reads[step] if unread[name] == 1]
        made = sum(sizes.get(name, 0) for name in flow.writes[step])
        return made - sum(sizes.get(name, 0) for name in freed if name not in flow.constants)

    ready = sorted((growth(step), step) for step, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(heapq.heappop(ready)[1])
        for name in flow.reads[order[-1]]:
            unread[name] -= 1
        for name in flow.writes[order[-1]]:
            for reader in flow.readers.get(name, ()):
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, (growth(reader), reader))
    return order
