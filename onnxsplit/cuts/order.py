"""Finding topological orders of a model's tasks that keep few values alive.

A cut may only fall between neighbours in an order, so several orders are tried. Each starts as a
*base* order: the file's own, a depth-first one, or a greedy one. The base decides only the order of
the trunk's core, and the other tasks are placed around that.
"""

from collections.abc import Iterator, Mapping, Sequence

from ..graph.flow import Flow
from ..graph.operators import SHAPE_READERS
from ..graph.topological import topological_order
from .trunk import Trunk


def candidate_orders(flow: Flow, trunk: Trunk, sizes: Mapping[str, int]) -> Iterator[list[int]]:
    """Yield distinct orders of the tasks, starting with the one nearest to the file's order."""
    seen: list[list[int]] = []
    for base in _base_orders(flow, trunk, sizes):
        order = _around_the_core(flow, trunk, base)
        if order not in seen:
            seen.append(order)
            yield order


def _base_orders(flow: Flow, trunk: Trunk, sizes: Mapping[str, int]) -> Iterator[list[int]]:
    yield flow.tasks
    yield _depth_first(flow, trunk, heaviest_first=True)
    yield _depth_first(flow, trunk, heaviest_first=False)
    yield _fewest_bytes_alive(flow, sizes)


def _around_the_core(flow: Flow, trunk: Trunk, base: Sequence[int]) -> list[int]:
    """Keep the base order for the trunk's core, and place every other task by need.

    Twigs, dead nodes and readers of the trunk's shapes come as early as they can, which releases
    what they read. Side values come just before their first reader.
    """
    core, sources = trunk.core, flow.sources
    slot = {task: 2 * place for place, task in enumerate(base) if task in core}
    earliest = dict(slot)
    lazy = []
    for task in flow.tasks:
        if task not in core:
            earliest[task] = max((earliest[source] for source in sources[task]), default=-2)
            measures_trunk = flow.ops[task] in SHAPE_READERS and trunk.tasks & set(sources[task])
            if measures_trunk or task in trunk.tasks or task not in flow.live:
                slot[task] = earliest[task] + 1
            else:
                lazy.append(task)
    for task in reversed(lazy):
        readers = [reader for name in flow.writes[task] for reader in flow.readers.get(name, ())]
        slot[task] = min((slot[reader] for reader in readers), default=earliest[task] + 1)
    return sorted(flow.tasks, key=slot.__getitem__)


def _depth_first(flow: Flow, trunk: Trunk, heaviest_first: bool) -> list[int]:
    """Return an order of the live tasks that finishes each branch before it starts the next."""

    def in_turn(tasks: Sequence[int]) -> list[int]:
        return sorted(tasks, key=trunk.depth.__getitem__, reverse=not heaviest_first)

    last = [flow.producer.get(name, -1) for name in flow.declared_outputs]
    pending = in_turn([task for task in last if task in trunk.depth])
    opened = set()
    order: dict[int, None] = {}
    while pending:
        task = pending[-1]
        if task in opened:
            order[pending.pop()] = None
        else:
            opened.add(task)
            pending += in_turn([source for source in flow.sources[task] if source not in opened])
    return list(order)


def _fewest_bytes_alive(flow: Flow, sizes: Mapping[str, int]) -> list[int]:
    """Return a greedy order, which always takes the ready task that adds the fewest live bytes."""
    unread = {name: len(readers) for name, readers in flow.readers.items()}

    def growth(task: int) -> int:
        freed = [name for name in flow.reads[task] if unread[name] == 1]
        made = sum(sizes.get(name, 0) for name in flow.writes[task])
        return made - sum(sizes.get(name, 0) for name in freed if name not in flow.constants)

    order = []
    for task in topological_order({task: flow.sources[task] for task in flow.tasks}, growth):
        order.append(task)
        for name in flow.reads[task]:
            unread[name] -= 1
    return order
