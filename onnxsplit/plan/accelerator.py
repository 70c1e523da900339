"""Cutting around what an accelerator lacks: which steps run there, and in which order."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import networkx as nx

from ..arguments import option
from ..balance.crossings import Tensor, with_fewer_crossings
from ..balance.islands import Islands
from ..cuts.analysis import Analysis
from ..cuts.partition import Partition, Placement
from ..cuts.unsupported import Unsupported
from ..errors import InfeasibleError
from ..graph.flow import Flow
from ..rewrite.copy_dequantize import CopyDequantize, shared_dequantizers
from ..rewrite.editor import Editor
from ..rewrite.inline import Inline
from ..rewrite.request import Indivisible, Rewrite
from .flops import estimate_flops


def rewrites_to_prepare(analysis: Analysis, unsupported: Unsupported) -> list[Rewrite]:
    """Return the next that let more run on the accelerator: open calls, then copy dequantisers."""
    flow, inline, requests = analysis.flow, Inline(), []
    calls = [step for step in flow.steps if flow.functions.items and inline.handles(flow, step)]
    editor = Editor(analysis.model) if calls else None
    for step in calls:
        holds_one = unsupported.found_in(analysis.step_constants.items_of([step]))
        if editor and holds_one and step in flow.live and not unsupported.names(flow.nodes[step]):
            with suppress(Indivisible):
                requests.append(inline.finest(analysis, editor, step, 0))
    if requests or not shared_dequantizers(flow) or not unsupported.found_in(flow.model.nodes):
        return requests
    return [Rewrite(CopyDequantize.kind)]


def alternating_runs(
    analysis: Analysis, unsupported: Unsupported, order: Sequence[int], most: int | None
) -> list[list[int]]:
    """Return the steps of the CPU and of the accelerator by turns, in `most` runs at most."""
    flow, constants, flops = analysis.flow, analysis.step_constants, estimate_flops(analysis)
    groups = _inseparable(analysis, order)
    group_of = {step: index for index, group in enumerate(groups) for step in group}
    needs = [
        sorted({group_of[source] for step in group for source in flow.sources[step]} - {index})
        for index, group in enumerate(groups)
    ]
    lacking = [bool(unsupported.found_in(constants.items_of(group))) for group in groups]
    if unsupported.found_in(constants.leftovers):  # which the last part holds
        last = max((group_of[step] for step in flow.steps if step in flow.live), default=0)
        needs[last], lacking[last] = list(range(last)), True
    costs = [sum(flops[step] for step in group if step in flow.live) for group in groups]
    levels = Islands(needs, costs, lacking).levels(most)
    level_of = with_fewer_crossings(levels, list(_tensors(analysis, group_of)))
    runs: dict[int, list[int]] = {level: [] for level in sorted(set(level_of))}
    for step in order:
        runs[level_of[group_of[step]]].append(step)
    if dead := next((run for run in runs.values() if flow.live.isdisjoint(run)), None):
        raise InfeasibleError(
            f"no output needs {flow.label(dead[0])}, which would have a part to itself. Drop it "
            f"with {option('strip', True)}."
        )
    return list(runs.values())


def with_placement(partition: Partition, unsupported: Unsupported) -> Partition:
    """A part is the CPU's just if it holds something that the accelerator lacks."""
    flops = estimate_flops(partition.schedule.analysis)
    forced_by = [unsupported.found_in(contents.items) for contents in partition.contents]
    placed = (
        c.steps for c, forced in zip(partition.contents, forced_by, strict=True) if not forced
    )
    total, there = sum(flops), sum(flops[step] for steps in placed for step in steps)
    share = min(there / total, 1.0) if total else float(not all(forced_by))
    return replace(partition, placement=Placement(forced_by, share))


def _inseparable(analysis: Analysis, order: Sequence[int]) -> list[list[int]]:
    """Return groups of steps that no cut may part, in an order in which they can run."""
    flow = analysis.flow
    if not (pairs := list(_tied_pairs(flow, analysis))):
        return [[step] for step in order]
    graph = nx.DiGraph((source, step) for step in order for source in flow.sources[step])
    graph.add_nodes_from(order)
    graph.add_edges_from((reader, producer) for producer, reader in pairs)
    grouped, place = nx.condensation(graph), {step: index for index, step in enumerate(order)}
    members = {k: sorted(grouped.nodes[k]["members"], key=place.__getitem__) for k in grouped}
    in_order = nx.lexicographical_topological_sort(grouped, lambda k: place[members[k][0]])
    return [members[k] for k in in_order]


def _tied_pairs(flow: Flow, analysis: Analysis) -> Iterator[tuple[int, int]]:
    """A quantised operator stays with its (de)quantisers, and a value of no known type inside."""
    for reader in flow.steps:
        for name in (name for name in flow.reads[reader] if name not in flow.constants):
            if (producer := flow.producer.get(name)) is not None and (
                flow.ops[producer] == "DequantizeLinear"
                or flow.ops[reader] == "QuantizeLinear"
                or name not in analysis.types
            ):
                yield producer, reader


def _tensors(analysis: Analysis, group_of: dict[int, int]) -> Iterator[Tensor]:
    flow = analysis.flow
    for step, group in group_of.items():
        for name in flow.writes[step]:
            if readers := {group_of[reader] for reader in flow.readers.get(name, ())} - {group}:
                yield Tensor(analysis.sizes.get(name, 0) + 1, group, sorted(readers))
