"""Cutting around what an accelerator lacks: which tasks run there, and in which order.

A *turn* is the tasks of one level of `balance.islands`. Turns alternate between the CPU and the
accelerator.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import networkx as nx

from ...arguments import option
from ...errors import InfeasibleError
from ...model.graph.flow import cycles_in_order
from ..balance.islands import Islands, Tensor, with_fewer_crossings
from ..cuts.analysis import Analysis
from ..cuts.ordering import Partition, Placement
from ..cuts.unsupported import Unsupported
from ..rewrite.copy_dequantize import CopyDequantize, shared_dequantizers
from ..rewrite.editor import Editor
from ..rewrite.inline import Inline
from ..rewrite.rewriter import Indivisible, Rewrite


def rewrites_to_prepare(analysis: Analysis, unsupported: Unsupported) -> list[Rewrite]:
    """Return the next rewrites that let more run on the accelerator, or none if there are no more.

    Function calls that hold an unsupported node are opened first. Once none is left to open, shared
    dequantisers are copied.
    """
    flow, inline, rewrites = analysis.flow, Inline(), []
    calls = [task for task in flow.tasks if flow.functions.items and inline.handles(flow, task)]
    editor = Editor(analysis.model) if calls else None
    for task in calls:
        holds_one = unsupported.found_in(analysis.task_constants.items_of([task]))
        if (
            editor
            and holds_one
            and task in flow.live
            and not unsupported.is_named(flow.nodes[task])
        ):
            with suppress(Indivisible):
                rewrites.append(inline.finest(analysis, editor, task, 0))
    if rewrites or not shared_dequantizers(flow) or not unsupported.found_in(flow.model.nodes):
        return rewrites
    return [Rewrite(CopyDequantize.kind)]


def alternating_turns(
    analysis: Analysis, unsupported: Unsupported, order: Sequence[int], most: int | None
) -> list[list[int]]:
    """Return the tasks of each turn of the CPU and the accelerator, in `most` turns at most.

    Raise InfeasibleError if a turn would hold only dead nodes.
    """
    flow, constants, flops = analysis.flow, analysis.task_constants, analysis.flops
    groups = _inseparable(analysis, order)
    group_of = {task: index for index, group in enumerate(groups) for task in group}
    needs = [
        sorted({group_of[source] for task in group for source in flow.sources[task]} - {index})
        for index, group in enumerate(groups)
    ]
    lacking = [bool(unsupported.found_in(constants.items_of(group))) for group in groups]
    if unsupported.found_in(constants.leftovers):  # the last part holds the leftovers
        last = max((group_of[task] for task in flow.tasks if task in flow.live), default=0)
        needs[last], lacking[last] = list(range(last)), True
    costs = [sum(flops[task] for task in group if task in flow.live) for group in groups]
    levels = Islands(needs, costs, lacking).levels(most)
    level_of = with_fewer_crossings(levels, list(_tensors(analysis, group_of)))
    turns: dict[int, list[int]] = {level: [] for level in sorted(set(level_of))}
    for task in order:
        turns[level_of[group_of[task]]].append(task)
    if dead := next((turn for turn in turns.values() if flow.live.isdisjoint(turn)), None):
        raise InfeasibleError(
            f"no output needs {flow.label(dead[0])}, which would have a part to itself. Drop it "
            f"with {option('strip', True)}."
        )
    return list(turns.values())


def with_placement(partition: Partition, unsupported: Unsupported) -> Partition:
    """Return the partition with a record of which parts the accelerator can run.

    A part goes to the CPU if and only if it holds something that the accelerator lacks.
    """
    flops = partition.ordering.analysis.flops
    forced_by = [unsupported.found_in(contents.items) for contents in partition.contents]
    placed = (
        c.tasks for c, forced in zip(partition.contents, forced_by, strict=True) if not forced
    )
    total, there = sum(flops), sum(flops[task] for tasks in placed for task in tasks)
    share = min(there / total, 1.0) if total else float(not all(forced_by))
    return replace(partition, placement=Placement(forced_by, share))


def _inseparable(analysis: Analysis, order: Sequence[int]) -> list[list[int]]:
    """Return the groups of tasks that no cut may separate, in a topological order."""
    flow = analysis.flow
    if not (pairs := list(_tied_pairs(analysis))):
        return [[task] for task in order]
    graph = nx.DiGraph((source, task) for task in order for source in flow.sources[task])
    graph.add_nodes_from(order)
    graph.add_edges_from((reader, producer) for producer, reader in pairs)
    place = {task: index for index, task in enumerate(order)}
    return cycles_in_order(graph, place.__getitem__)


def _tied_pairs(analysis: Analysis) -> Iterator[tuple[int, int]]:
    """Yield each (producer, reader) pair of tasks that must be in one part.

    A quantised operator stays with its quantisers and dequantisers, and a value of unknown type
    cannot cross a cut.
    """
    flow = analysis.flow
    for reader in flow.tasks:
        for name in (name for name in flow.reads[reader] if name not in flow.constants):
            if (producer := flow.producer.get(name)) is not None and (
                flow.ops[producer] == "DequantizeLinear"
                or flow.ops[reader] == "QuantizeLinear"
                or name not in analysis.types
            ):
                yield producer, reader


def _tensors(analysis: Analysis, group_of: dict[int, int]) -> Iterator[Tensor]:
    """Yield the tensors that pass between groups. Each gets one more byte, so that none is free."""
    flow = analysis.flow
    for task, group in group_of.items():
        for name in flow.writes[task]:
            if readers := {group_of[reader] for reader in flow.readers.get(name, ())} - {group}:
                yield Tensor(analysis.sizes.get(name, 0) + 1, group, sorted(readers))
