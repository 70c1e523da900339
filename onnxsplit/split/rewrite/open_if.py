"""Dividing an If into consecutive Ifs on the same condition.

The tasks of both branches are put in one order, as *groups* that must stay together. A *place* is
an index in that order: the point before that group. The If is divided at some of those places.

Each piece hands on the live values of both branches. The branch that does not run supplies
placeholders for the other's, which nothing reads.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ...model.files.model import (
    Item,
    Model,
    Weight,
    attribute,
    copy_of,
    names_read,
    rename,
    weight_name,
)
from ...model.files.read import LONG_LIST, make_item
from ...model.graph.flow import Flow, cycles_in_order
from ...model.graph.part_contents import TaskConstants, is_small, item_name
from ...model.graph.value_type import ValueType, forget_sizes
from ...units import plural
from ..cuts.analysis import Analysis
from .editor import Editor
from .rewriter import Applied, Divider, Indivisible, Rewrite, Shaped, Workspace, target_of

SIDES = ("then_branch", "else_branch")
Member = tuple[int, int]
"""A branch's number, and a task of that branch."""

_SMALL_PLACEHOLDER = 64  # elements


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


class OpenIf(Divider):
    """The rewrite that opens an If."""

    kind = "open"
    opens_wrappers = True

    def handles(self, flow: Flow, task: int) -> bool:
        return flow.ops[task] == "If"

    def finest(self, analysis: Analysis, editor: Editor, task: int, pieces: int) -> Rewrite:
        return Opening(analysis, editor, task).finest()

    def apply(self, workspace: Workspace, rewrite: Rewrite) -> Applied:
        editor = workspace.editor()
        pieces, typed = _open_if(editor, editor.producers[rewrite.target], rewrite)
        # The manifest records only the types that were used.
        rewrite = replace(rewrite, types={name: rewrite.types[name] for name in typed})
        summary = f"opened If {rewrite.target!r} into {plural(len(pieces), 'piece')}"
        return Applied(rewrite, summary, tuple(pieces), final=True)


class Opening:
    """The places at which an If can be divided. Each lies between two groups of its tasks."""

    def __init__(self, outer: Analysis, editor: Editor, task: int) -> None:
        self._outer, self._target = outer, target_of(outer.flow, task)
        self.branches = branches_of(editor, outer.flow.nodes[task], self._target)

    @cached_property
    def groups(self) -> list[tuple[list[Member], bool]]:
        """The groups of both branches' tasks in order, each with whether it is heavy."""
        return joint_order(self.branches)

    @cached_property
    def group_of(self) -> dict[Member, int]:
        return {member: k for k, (members, _) in enumerate(self.groups) for member in members}

    @cached_property
    def widths(self) -> NDArray[np.float64]:
        """A score at each place for the values that would be handed on there.

        A value counts 1, or 100 if its rank is unknown, or infinity if its element type is.
        """
        widths = np.zeros(len(self.groups) + 1)
        for name, (first, last) in _lifetimes(self.branches, self.group_of).items():
            typed = self._types.get(name)
            width = (1 if typed.ranked else 100) if typed and typed.element else np.inf
            widths[first + 1 : last + 1] += width
        return widths

    def at(self, places: Iterable[int]) -> Rewrite:
        """Return the rewrite that divides the If at `places`."""
        shaped = {
            name: (typed.element, _plain_dims(typed))
            for name in _lifetimes(self.branches, self.group_of)
            if (typed := self._types.get(name)) and typed.element
        }
        return Rewrite(OpenIf.kind, self._target, tuple(places), shaped)

    def finest(self) -> Rewrite:
        """Return the rewrite that divides at the narrowest place between each two heavy groups.

        Raise Indivisible if there is no such place at which all types are known.
        """
        weighty = [index for index, (_, heavy) in enumerate(self.groups) if heavy]
        narrowest = [a + 1 + int(self.widths[a + 1 : b + 1].argmin()) for a, b in pairwise(weighty)]
        if not narrowest:
            raise Indivisible("its branches have one weight, or use theirs in different orders")
        if not (places := [place for place in narrowest if self.widths[place] < np.inf]):
            raise Indivisible(
                "its branches have no place between weights where all types are known"
            )
        return self.at(places)

    @cached_property
    def _types(self) -> dict[str, ValueType]:
        return {n: typed for b in self.branches for n, typed in _types_of(b, self._outer).items()}


def _open_if(
    editor: Editor, item: Item[NodeProto], rewrite: Rewrite
) -> tuple[list[str], list[str]]:
    """Replace an If with its pieces.

    Return an output of each piece, and the values that are handed on, whose types were needed.
    """
    branches = branches_of(editor, item.proto, rewrite.target)
    piece_of = {
        member: bisect_right(rewrite.divide_at, index)
        for index, (members, _) in enumerate(joint_order(branches))
        for member in members
    }
    spans, last = _lifetimes(branches, piece_of), len(rewrite.divide_at)
    result_pieces = _result_places(branches, piece_of, last)
    for weight in (weight for branch in branches for weight in branch.own_weights):
        editor.add_weight(weight)
    handed = {name: editor.fresh(f"{name}/handed") for name in spans}
    nodes, marks = [], []
    for piece in range(last + 1):
        crossing = [name for name, (made, _) in spans.items() if made == piece]
        received = {name: handed[name] for name, (made, _) in spans.items() if made < piece}
        results = [index for index, place in enumerate(result_pieces) if place == piece]
        bodies: dict[str, Any] = {}
        for side, branch in enumerate(branches):
            tasks = [task for task in branch.flow.tasks if piece_of[side, task] == piece]
            outputs = [_declare(name, rewrite.types[name]) for name in crossing]
            outputs += [copy_of(branch.results[index]) for index in results]
            bodies[SIDES[side]] = _body(
                editor, branch.flow, tasks, outputs, received, rewrite.types
            )
        names = [handed[name] for name in crossing] + [item.proto.output[i] for i in results]
        marks.append(next(filter(None, names), ""))
        if names:
            label = editor.fresh(f"{item.proto.name or rewrite.target}/piece_{piece}")
            nodes.append(helper.make_node("If", item.proto.input, names, label, **bodies))
    editor.replace(item, nodes)
    return marks, list(spans)


def _types_of(branch: Branch, outer: Analysis) -> Mapping[str, ValueType]:
    """Infer the types within a branch, from those of the outer values that it captures."""
    header = copy_of(branch.flow.model.header)
    for value in header.graph.input:
        if value.name in outer.types:
            value.CopyFrom(outer.types[value.name].declare(value.name))
    return outer.of(replace(branch.flow.model, header=header)).types


def _plain_dims(typed: ValueType) -> tuple[int | None, ...] | None:
    if typed.dims is None:
        return None
    return tuple(dim if isinstance(dim, int) else None for dim in typed.dims)


def _result_places(branches: list[Branch], place: Mapping[Member, int], last: int) -> list[int]:
    """Return where each output of the If is given: at the first place where both branches have it.

    An output that no task of either branch makes is given at `last`.
    """
    return [
        max(
            (
                place[member]
                for side, (branch, result) in enumerate(zip(branches, results, strict=True))
                if (member := (side, branch.flow.producer.get(result.name, -1))) in place
            ),
            default=last,
        )
        for results in zip(*(branch.results for branch in branches), strict=True)
    ]


def _lifetimes(branches: list[Branch], place: Mapping[Member, int]) -> dict[str, tuple[int, int]]:
    """Return where each value is made and last needed, if those are different places."""
    results = _result_places(branches, place, max(place.values(), default=0))
    spans: dict[str, tuple[int, int]] = {}
    for side, branch in enumerate(branches):
        flow = branch.flow
        needed = {name: place[side, task] for task in flow.tasks for name in flow.writes[task]}
        made = dict(needed)
        uses = [(name, place[side, task]) for task in flow.tasks for name in flow.reads[task]]
        for name, at in (*uses, *zip((r.name for r in branch.results), results, strict=True)):
            if name in needed:
                needed[name] = max(needed[name], at)
        spans |= {name: (made[name], last) for name, last in needed.items() if last > made[name]}
    return spans


def _body(
    editor: Editor,
    flow: Flow,
    tasks: Sequence[int],
    outputs: list[ValueInfoProto],
    received: Mapping[str, str],
    types: Mapping[str, Shaped],
) -> GraphProto:
    """Build one branch of a piece, from its `tasks` and the constants that they need.

    `received` has the outer names of the values that earlier pieces hand on. An output that belongs
    to the other branch gets a placeholder.
    """
    wanted = [*(name for task in tasks for name in flow.reads[task]), *(v.name for v in outputs)]
    chosen = {*tasks, *flow.ancestors(name for name in wanted if name in flow.constants)}
    nodes = [copy_of(flow.nodes[index]) for index in flow.order if index in chosen]
    for node in nodes:
        rename(node, received)
    made = {name for node in nodes for name in node.output}
    inner = [copy_of(v) for v in flow.model.header.graph.value_info if v.name in made]
    for value in outputs:
        name = value.name
        if name in made:
            made.remove(name)  # a branch cannot return one name twice
            continue
        value.name = editor.fresh(f"{name}/result")
        if name in types and name not in flow.producer:
            nodes.append(editor.node("Constant", [], value.name, value=_placeholder(types[name])))
            forget_sizes(value.type)
        else:
            nodes.append(editor.node("Identity", [received.get(name, name)], value.name))
    inner = [value for value in inner if value.name in made]
    return helper.make_graph(nodes, "piece", [], outputs, value_info=inner)


def _declare(name: str, shaped: Shaped) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, *shaped)


def _placeholder(shaped: Shaped) -> TensorProto:
    """Make a blank tensor that agrees with the real one on type, rank and, if small, shape."""
    element, dims = shaped
    shape = [0] if dims is None else [dim or 0 for dim in dims]
    if math.prod(shape) > _SMALL_PLACEHOLDER:
        shape[0] = 0
    if element == TensorProto.STRING:
        return numpy_helper.from_array(np.full(shape, "", object))
    return numpy_helper.from_array(np.zeros(shape, helper.tensor_dtype_to_np_dtype(element)))
