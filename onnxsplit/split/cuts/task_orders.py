"""Finding good topological orders of a model's tasks, and the tasks that should stay together.

A cut may only fall between neighbours in an order, so several orders are tried. Each starts as a
*base* order: the file's own, a depth-first one, or a greedy one. The base decides only the order of
the trunk's core, and the other tasks are placed around that.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...inputs.roles import Role
from ...model.graph.flow import Flow, topological_order
from ...model.graph.operators import SHAPE_READERS
from .trunk import Trunk

_PRODUCTS = {"Conv", "ConvTranspose", "FusedMatMul", "Gemm", "MatMul", "MatMulNBits"}
_ACTIVATIONS = {
    *("Clip", "Elu", "Erf", "FastGelu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu"),
    *("QuickGelu", "Relu", "Selu", "Sigmoid", "Softplus", "Tanh"),
}
_ARITHMETIC = {"Add", "Div", "Mul", "Pow", "Sub"}
_POST_NORM = {"LayerNormalization", "ReduceMean", "Sub"}
_FOLLOWERS = {
    # spelled-out norms
    "ReduceMean": {"Add", "Sub"},
    "Sub": {"Pow"},
    "Pow": {"ReduceMean"},
    "Add": {"Sqrt"},
    "Sqrt": {"Div", "Reciprocal"},
    "Reciprocal": {"Mul"},
    # GELU and SiLU
    "Sigmoid": {"Mul"},
    # quantised products
    "DynamicQuantizeLinear": {"ConvInteger", "MatMulInteger", "Mul"},
    "ConvInteger": {"Cast"},
    "MatMulInteger": {"Cast"},
    "Cast": {"Mul"},
    "Pad": {"AveragePool", "Conv", "MaxPool"},
}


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


def fused_pairs(flow: Flow) -> Iterator[tuple[int, int]]:
    """Yield each (producer, reader) pair of tasks that onnxruntime may turn into one kernel."""
    sources = flow.sources
    for reader in flow.tasks:
        for producer in sources[reader]:
            if _fuses(flow, producer, reader):
                yield producer, reader


def cache_groups(flow: Flow, caches: Iterable[Role]) -> Iterator[list[int]]:
    """Yield, for each cache, the tasks that read its data and the one that makes its next value."""
    for cache in caches:
        group = [r for r in flow.readers.get(cache.name, ()) if flow.ops[r] not in SHAPE_READERS]
        if cache.output and cache.output in flow.producer and cache.output not in flow.constants:
            yield [*group, flow.producer[cache.output]]


def _fuses(flow: Flow, producer: int, reader: int) -> bool:
    """Tell whether two tasks match a pattern that onnxruntime may fuse."""
    first, second = flow.ops[producer], flow.ops[reader]
    if first == "QuantizeLinear":
        return False
    if first == "DequantizeLinear" or second == "QuantizeLinear":
        return True
    readers = flow.readers.get(flow.writes[producer][0], ())
    if second in _FOLLOWERS.get(first, ()):
        return first != "Cast" or len(readers) == 1
    if (
        first == "Add"
        and second in _POST_NORM
        and all(flow.ops[other] in _POST_NORM for other in readers)
    ):
        return True
    if len(readers) != 1:
        return False
    if second in _ACTIVATIONS or second == "BatchNormalization":
        return first in _PRODUCTS or first in _ARITHMETIC or first == "BatchNormalization"
    if second not in _ARITHMETIC:
        return False
    if not flow.constants.isdisjoint(flow.reads[reader]):  # a bias or a scale
        return first in _PRODUCTS or first in _ARITHMETIC or first in _ACTIVATIONS
    if first == "Add" and second == "Mul":  # the end of a GELU
        return any(flow.ops[source] in ("Erf", "Tanh") for source in flow.sources[producer])
    return first == "Conv" and second == "Add" and producer == max(flow.sources[reader])
