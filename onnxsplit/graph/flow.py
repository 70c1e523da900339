"""An index of a model's data flow: which node writes each value, and which nodes read it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from onnx import NodeProto

from ..errors import InputError
from ..model.model import Item, Model, standard, weight_name
from ..model.walk import names_read, subgraphs
from .functions import Functions
from .operators import ML
from .topological import topological_order

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_MOST_NODES_A_CONSTANT = 128
"""The most nodes that may compute one constant, since each part that reads it holds them all."""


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
