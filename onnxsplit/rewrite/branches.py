"""Reading the two branches of an If as models, and putting their tasks in one order."""

from dataclasses import dataclass, replace

import networkx as nx
from onnx import GraphProto, NodeProto, ValueInfoProto

from ..graph.flow import Flow
from ..graph.task_constants import TaskConstants, is_small, item_name
from ..graph.topological import cycles_in_order
from ..model.model import Model, Weight, copy_of, weight_name
from ..model.read import make_item
from ..model.scan import LONG_LIST
from ..model.walk import attribute, names_read, rename
from .editor import Editor
from .records import Indivisible

SIDES = ("then_branch", "else_branch")
Member = tuple[int, int]
"""A branch's number, and a task of that branch."""


@dataclass(frozen=True)
class Branch:
    """A branch as a model of its own. Its values are renamed, to be unique in the outer graph."""

    flow: Flow
    results: list[ValueInfoProto]
    own_weights: list[Weight]
    prefix: str
    """The text that the renaming puts before each name."""


def branches_of(editor: Editor, node: NodeProto, target: str) -> list[Branch]:
    """Return the then and else branches of an If, or raise Indivisible if it lacks one."""
    graphs = [attribute(node, side) for side in SIDES]
    if not all(isinstance(graph, GraphProto) for graph in graphs):
        raise Indivisible("it lacks a branch")
    return [
        _as_model(editor, graph, f"{target}/{side[:4]}/")
        for side, graph in zip(SIDES, graphs, strict=True)
    ]


def _as_model(editor: Editor, original: GraphProto, prefix: str) -> Branch:
    """Make a branch a model whose inputs are the values that it captures.

    Captured weights that no feed can override become weights of that model instead.
    """
    holder = NodeProto()
    graph = holder.attribute.add(name="body", g=original).g
    rename(holder, {}, lambda name: editor.fresh(prefix + name))
    own: list[Weight] = [*graph.initializer, *graph.sparse_initializer]
    captured = names_read(holder)
    fixed = [n for n in captured if n in editor.weights and not editor.is_overridable(n)]
    header = copy_of(editor.model.header)
    header.graph.CopyFrom(GraphProto(output=graph.output, value_info=graph.value_info))
    header.graph.input.extend(ValueInfoProto(name=name) for name in captured if name not in fixed)
    model: Model = replace(
        editor.model,
        header=header,
        nodes=[make_item(node, editor.store) for node in graph.node],
        weights=[make_item(w, editor.store) for w in own] + [editor.weights[n] for n in fixed],
    )
    return Branch(Flow(model), list(graph.output), own, prefix)


def joint_order(branches: list[Branch]) -> list[tuple[list[Member], bool]]:
    """Order both branches' tasks so that those which share a weight come together.

    Return the groups of tasks that must stay together, each with whether it is heavy. A heavy group
    has a task that needs a constant which is not small, or that is itself a large node.
    """
    graph: nx.DiGraph[Member] = nx.DiGraph()
    progress: dict[Member, tuple[float, int]] = {}
    users: list[dict[str, list[Member]]] = [{}, {}]
    heavy = set()
    for side, branch in enumerate(branches):
        flow, task_constants = branch.flow, TaskConstants(branch.flow)
        own = set(map(weight_name, branch.own_weights))
        for place, task in enumerate(flow.tasks):
            graph.add_node((side, task))
            progress[side, task] = place / len(flow.tasks), side
            graph.add_edges_from(((side, source), (side, task)) for source in flow.sources[task])
            for item in task_constants.needed_by.get(task, ()):
                if not is_small(item):
                    heavy.add((side, task))
                    if item_name(item) not in own:
                        users[side].setdefault(item_name(item), []).append((side, task))
            if flow.model.nodes[task].size >= LONG_LIST:
                heavy.add((side, task))
    for name, readers in users[0].items():
        for pair in zip(readers, users[1].get(name, ()), strict=False):
            graph.add_edges_from([pair, pair[::-1]])
    groups = cycles_in_order(graph, progress.__getitem__)
    return [(group, not heavy.isdisjoint(group)) for group in groups]
