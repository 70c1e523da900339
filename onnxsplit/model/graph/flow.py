"""An index of a model: its ports, its functions, and the nodes that write and read each value."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import networkx as nx
from onnx import FunctionProto, NodeProto, ValueInfoProto

from ...errors import MAX_CALL_DEPTH, MAX_NODES, InputError, too_many_nodes
from ...ort.values import Port
from ..files.model import (
    FunctionId,
    Item,
    Model,
    all_nodes,
    called_id,
    function_id,
    names_read,
    standard,
    subgraphs,
    weight_name,
)
from .operators import MICROSOFT, ML, is_random, is_standard
from .value_type import type_text

Node = TypeVar("Node", bound=Hashable)

_PURE_CONTRIB = frozenset(
    {"DequantizeLinear", "FusedMatMul", "GatherBlockQuantized", "QuantizeLinear"}
)

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_MOST_NODES_A_CONSTANT = 128
"""The most nodes that may compute one constant, since each part that reads it holds them all."""


def topological_order(
    sources: Mapping[int, Collection[int]], priority: Callable[[int], Any]
) -> Iterator[int]:
    """Yield each node after its `sources`, taking the ready node of least `priority` first.

    A node's priority is asked for once the caller has taken its last source, so it may depend on
    what came before. Nodes on a cycle, and those after them, are never yielded.
    """
    readers = defaultdict(list)
    for node, own_sources in sources.items():
        for source in own_sources:
            readers[source].append(node)
    waiting = {node: len(own_sources) for node, own_sources in sources.items()}
    ready = sorted((priority(node), node) for node, count in waiting.items() if not count)
    while ready:
        _, node = heapq.heappop(ready)
        yield node
        for reader in readers[node]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, (priority(reader), reader))


def cycles_in_order(graph: "nx.DiGraph[Node]", priority: Callable[[Node], Any]) -> list[list[Node]]:
    """Group the nodes that share a cycle, and return the groups in topological order.

    A caller ties two nodes together by adding an edge back from the later one. The nodes within a
    group are sorted by `priority`.
    """
    groups = nx.condensation(graph)
    members = {group: sorted(groups.nodes[group]["members"], key=priority) for group in groups}
    order = topological_order(dict(groups.pred), lambda group: priority(members[group][0]))
    return [members[group] for group in order]


class Functions:
    """A model's local functions, with the calls that each makes and whether it is pure."""

    def __init__(self, model: Model) -> None:
        self.items: Mapping[FunctionId, Item[FunctionProto]] = {
            function_id(item.proto): item for item in model.functions
        }
        self._called: dict[FunctionId, dict[FunctionId, None]] = {}
        self._pure: dict[FunctionId, bool] = {}
        self._expanded: dict[FunctionId, int] = {}
        if self.items and self._count((item.proto for item in model.nodes), ()) > MAX_NODES:
            raise too_many_nodes()

    def called_by(self, node: NodeProto) -> list[FunctionId]:
        """Return every function that running a node may call."""
        if not self.items:
            return []
        return list({f: None for call in self._calls([node]) for f in self._called[call]})

    def is_pure(self, node: NodeProto) -> bool:
        """Tell whether two runs of a node on equal inputs are sure to give equal outputs."""
        return all(map(self._is_pure_alone, all_nodes([node])))

    def _is_pure_alone(self, node: NodeProto) -> bool:
        """Tell whether a node is pure, leaving aside the nodes in its subgraphs."""
        if self.items and called_id(node) in self._pure:
            return self._pure[called_id(node)]
        known = is_standard(node.domain, node.op_type) or (
            node.domain == MICROSOFT and node.op_type in _PURE_CONTRIB
        )
        return known and not is_random(node)

    def _calls(self, nodes: Iterable[NodeProto]) -> Iterator[FunctionId]:
        return (call for call in map(called_id, all_nodes(nodes)) if call in self.items)

    def _count(self, nodes: Iterable[NodeProto], callers: tuple[FunctionId, ...]) -> int:
        """Count nodes as onnxruntime would expand them, and record each function on the way."""
        total = 0
        for call in map(called_id, all_nodes(nodes)):
            if call in self.items and call not in self._expanded:
                self._study(call, callers)
            total += self._expanded.get(call, 1)
        return total

    def _study(self, call: FunctionId, callers: tuple[FunctionId, ...]) -> None:
        """Record a function's expanded size, whether it is pure, and all that it calls.

        Raise InputError if it calls itself, or if calls are nested too deeply.
        """
        if call in callers:
            raise InputError(
                f"the function {call[1]!r} calls itself, which ONNX forbids. "
                "Export the model again."
            )
        if len(callers) >= MAX_CALL_DEPTH:
            raise InputError(
                f"the model nests function calls more than {MAX_CALL_DEPTH} deep, which is the "
                "limit. Inline its functions."
            )
        body = self.items[call].proto.node
        self._expanded[call] = 1 + self._count(body, (*callers, call))
        self._pure[call] = all(map(self.is_pure, body))
        inner = {f: None for callee in self._calls(body) for f in self._called[callee]}
        self._called[call] = {call: None, **inner}


def input_ports(model: Model) -> list[Port]:
    """Return the inputs that may be fed.

    From IR 4 on, a weight that is also an input is among them, as an optional port.
    """
    weights = {weight_name(item.proto) for item in model.weights}
    return [
        port_of(value, optional=value.name in weights or value.type.HasField("optional_type"))
        for value in model.header.graph.input
        if value.name not in weights or model.header.ir_version >= 4
    ]


def output_ports(model: Model) -> list[Port]:
    return [port_of(value) for value in model.header.graph.output]


def port_of(value: ValueInfoProto, optional: bool = False) -> Port:
    tensor = value.type.tensor_type
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return Port(
        value.name, type_text(value.type), shape if tensor.HasField("shape") else None, optional
    )


class Flow:
    """The data flow of a model's main graph.

    Nodes are known by their index in `model.nodes`, and values by name.

    A *constant* is a weight, or a value that a few nodes compute from weights alone. It travels
    with its readers and never crosses a cut. Every other node is a *task*, and belongs to one part.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.nodes = [item.proto for item in model.nodes]
        self.functions = Functions(model)
        self.weights = {weight_name(item.proto): item for item in model.weights}
        graph = model.header.graph
        self.declared_inputs = {value.name: value for value in graph.input}
        self.declared_outputs = {value.name: value for value in graph.output}
        self.inputs = [name for name in self.declared_inputs if name not in self.weights]
        self.ops = [node.op_type for node in self.nodes]
        self.reads: list[Sequence[str]] = []
        self.writes: list[Sequence[str]] = []
        self.control_flow: set[int] = set()
        """Nodes that hold subgraphs."""
        self._list_values()
        self.producer = self._index_producers()
        self.readers = self._index_readers()
        self.order = self._sort()
        """All nodes in a valid order: the file's own, if that is one."""
        self.constants = set(self.weights)
        self.tasks = self._separate_constants()

    @cached_property
    def overridable(self) -> set[str]:
        """The weights that a feed may replace.

        Before IR 4, all weights were listed as inputs, and none could be replaced.
        """
        if self.model.header.ir_version < 4:
            return set()
        return self.weights.keys() & self.declared_inputs.keys()

    @cached_property
    def places(self) -> dict[Item[NodeProto], int]:
        """The index of each node, by its item."""
        return {item: node for node, item in enumerate(self.model.nodes)}

    @cached_property
    def live(self) -> set[int]:
        """The nodes that some output depends on."""
        return self.ancestors(self.declared_outputs)

    @cached_property
    def sources(self) -> list[list[int]]:
        """For each node, the tasks whose values it reads."""
        sources: list[list[int]] = [[] for _ in self.nodes]
        for task in self.tasks:
            for name in self.writes[task]:
                for reader in self.readers.get(name, ()):
                    sources[reader].append(task)
        return sources

    def ancestors(self, names: Iterable[str]) -> set[int]:
        """Return the nodes that some values depend on, including the nodes that write them."""
        found: set[int] = set()
        pending, producer, reads = list(names), self.producer, self.reads
        while pending:
            node = producer.get(pending.pop())
            if node is not None and node not in found:
                found.add(node)
                pending += reads[node]
        return found

    def between(self, first: int, last: int) -> set[int]:
        """Return the tasks on the paths from one task to another, both included."""
        upstream, found = self.ancestors(self.writes[last]), {first}
        for task in self.tasks:
            if task in upstream and not found.isdisjoint(self.sources[task]):
                found.add(task)
        return found | {last}

    def label(self, node: int) -> str:
        """Name a node for a message, by its operator and its name or first output."""
        name = self.nodes[node].name or next(iter(self.writes[node]), "")
        return f"{self.ops[node]} {name!r}"

    def _list_values(self) -> None:
        """Fill in `reads`, `writes` and `control_flow`.

        A node's reads include the outer values that its subgraphs read.
        """
        foreign = any(standard(i.domain) not in ("", ML) for i in self.model.header.opset_import)
        for index, node in enumerate(self.nodes):
            reads: Sequence[str] = node.input[:]
            writes = node.output[:]
            may_nest = self.ops[index] in _CONTROL_FLOW or (foreign and node.domain)
            if may_nest and any(True for _ in subgraphs(node)):
                self.control_flow.add(index)
                reads = names_read(node)
            elif "" in reads or (len(reads) > 1 and len(set(reads)) < len(reads)):
                reads = [name for name in dict.fromkeys(reads) if name]
            self.reads.append(reads)
            self.writes.append([name for name in writes if name] if "" in writes else writes)

    def _index_producers(self) -> dict[str, int]:
        """Return the node that writes each value. Raise InputError if one is defined twice."""
        producer: dict[str, int] = {}
        given = self.weights.keys() | self.declared_inputs.keys()
        for node, names in enumerate(self.writes):
            for name in names:
                if name in producer or name in given:
                    raise self._broken(f"{self.label(node)} defines {name!r} a second time")
                producer[name] = node
        return producer

    def _index_readers(self) -> dict[str, list[int]]:
        """Return the nodes that read each value. Raise InputError if a needed one is undefined."""
        readers = defaultdict(list)
        for node, names in enumerate(self.reads):
            for name in names:
                readers[name].append(node)
        wanted = [name for name in (*readers, *self.declared_outputs) if name not in self.producer]
        if undefined := set(wanted).difference(self.weights, self.declared_inputs):
            name = min(undefined, key=str)
            user = self.label(readers[name][0]) if name in readers else "the graph"
            raise self._broken(f"nothing defines {name!r}, which {user} needs")
        return dict(readers)

    def _sort(self) -> list[int]:
        """Return the nodes in topological order. Raise InputError if the graph has a cycle."""
        producer = self.producer
        if all(producer.get(name, -1) < nodes[0] for name, nodes in self.readers.items()):
            return list(range(len(self.nodes)))
        sources = {
            node: [producer[name] for name in names if name in producer]
            for node, names in enumerate(self.reads)
        }
        order = list(topological_order(sources, priority=lambda node: node))
        if stuck := sources.keys() - order:
            raise self._broken(f"its graph has a cycle through {self._on_a_cycle(stuck)!r}")
        return order

    def _on_a_cycle(self, stuck: set[int]) -> str:
        """Name a value on a cycle, by walking back through the nodes that could not be ordered."""
        node, seen = min(stuck), set()
        while True:
            name = next(name for name in self.reads[node] if self.producer.get(name) in stuck)
            if name in seen:
                return name
            seen.add(name)
            node = self.producer[name]

    def _separate_constants(self) -> list[int]:
        """Add the computed constants to `constants`, and return the other nodes: the tasks."""
        tasks, constants = [], self.constants
        makers: dict[str, set[int]] = {}
        for node in self.order:
            reads = self.reads[node]
            if constants.issuperset(reads) and self.functions.is_pure(self.nodes[node]):
                behind = {node}.union(*(makers.get(name, ()) for name in reads))
                if len(behind) <= _MOST_NODES_A_CONSTANT:
                    constants.update(self.writes[node])
                    makers.update(dict.fromkeys(self.writes[node], behind))
                    continue
            tasks.append(node)
        return tasks

    def _broken(self, fault: str) -> InputError:
        return InputError(f"{self.model.name!r} is not valid: {fault}. Export the model again.")
