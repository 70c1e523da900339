"""Choosing the partition of a model as it stands, or explaining why none meets the goal."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain, pairwise

import numpy as np
from onnx import TensorProto

from ...arguments import option
from ...errors import InfeasibleError
from ...model.graph.flow import port_of
from ...model.graph.operators import SHAPE_READERS
from ...progress import note, phase
from ...units import format_shapes, format_size, plural, round_up_size
from ..balance.balancer import Limit, any_plan, least_max_load
from ..balance.loads import Load
from ..cuts.analysis import Analysis
from ..cuts.memory import CUDA_CONTEXT
from ..cuts.named import cut_at
from ..cuts.ordering import Ordering, Orderings, Partition, with_both_ends
from ..cuts.unsupported import Unsupported
from ..parts.writer import build_parts, encode_parts
from .accelerator import alternating_turns, with_placement
from .bound import culprit
from .goal import Costs, Goal
from .search import Search

_IDS_AND_MASKS = TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL
_ROUNDS = 48
"""How often to search again, when a plan's real files turn out to be over the cap."""


def choose_partition(
    orderings: Orderings, goal: Goal, costs: Costs, rough: bool = False
) -> Partition:
    """Return the partition that best meets the goal, or raise InfeasibleError with the reason.

    A `rough` search is quicker. It does not interleave parallel branches, and although it keeps to
    a cap on the files, it may not use that cap to the last byte.
    """
    with phase("choose cuts"):
        partition = _best(orderings, goal, costs, rough)
        return partition if rough else _with_shapes_sent(partition, goal)


def _best(orderings: Orderings, goal: Goal, costs: Costs, rough: bool) -> Partition:
    search = Search(orderings, goal, interleaves=not rough)
    tasks = orderings.analysis.flow.tasks
    if goal.named_cuts is None and (goal.n_parts or 1) > max(len(tasks), 1):
        raise refusal(search)
    if goal.unsupported:
        return with_placement(_around(goal.unsupported, search, costs), goal.unsupported)
    if goal.named_cuts is None and tasks:
        if rough and goal.max_size:
            with suppress(InfeasibleError):
                return _searched(search, costs, exact_rounds=0)
        return _searched(search, costs, _ROUNDS)
    return _at_named_cuts(orderings, goal)


def _with_shapes_sent(partition: Partition, goal: Goal) -> Partition:
    """Measure a model's input in an earlier part that reads it, where a later one only measures it.

    The shape then crosses the cut, so that the later part can run without that input. Token ids
    and masks are as cheap to feed as their shape, which Triton could not batch nor tract return.
    """
    ordering, flow = partition.ordering, partition.ordering.analysis.flow
    groups = [list(ordering.order[start:stop]) for start, stop in partition.spans]
    part_of = {task: part for part, tasks in enumerate(groups) for task in tasks}
    types = ordering.analysis.types
    bulky = [n for n in flow.inputs if n in types and types[n].element not in _IDS_AND_MASKS]
    for name in bulky if goal.strategy != "single" else ():
        readers = [task for task in flow.readers.get(name, ()) if task in part_of]
        with_data = {part_of[task] for task in readers if flow.ops[task] not in SHAPE_READERS}
        for task in (task for task in readers if part_of[task] not in with_data):
            own = groups[part_of[task]]
            earlier = max((part for part in with_data if part < part_of[task]), default=None)
            is_forced = flow.ops[task] in partition.forced_by(part_of[task])
            if earlier is not None and len(flow.live.intersection(own)) > 1 and not is_forced:
                own.remove(task)
                groups[earlier].append(task)
    if all(part_of[task] == part for part, tasks in enumerate(groups) for task in tasks):
        return partition
    moved = Ordering(ordering.analysis, list(chain(*groups)), goal.relay)
    sent = replace(partition, ordering=moved, positions=[0, *accumulate(map(len, groups))])
    return partition if goal.max_size and max(_file_sizes(sent, goal)) > goal.max_size else sent


def _around(unsupported: Unsupported, search: Search, costs: Costs) -> Partition:
    """Return a partition that alternates between the accelerator and the CPU.

    Turns are cut further to meet the caps or a number of parts. Where that makes too many parts,
    fewer turns are tried.
    """
    goal, first = search.goal, search.orderings.first
    if not len(first):
        return Partition(first, [0, 0])
    most_turns = most_parts = goal.n_parts or goal.max_parts
    while True:
        turns = alternating_turns(first.analysis, unsupported, first.order, most_turns)
        orderings = Orderings(first.analysis, goal.relay, list(chain(*turns)))
        positions = [0, *accumulate(map(len, turns))]
        if not (goal.max_size or goal.max_memory) and goal.n_parts in (None, len(turns)):
            return Partition(orderings.first, positions)
        within = Search(orderings, goal, required=positions[1:-1], interleaves=False)
        needed = within.fewest_parts() or 0
        if most_parts is None or needed <= most_parts or len(turns) == 1:
            partition = _searched(within, costs, _ROUNDS)
            if (needed := len(partition.spans)) <= (most_parts or needed):
                return partition
        if len(turns) == 1:
            raise InfeasibleError(
                f"the caps need {needed} parts, even with all on the CPU. Raise them, or "
                f"{option('max_parts')}."
            )
        most_turns = max(len(turns) - max((needed - (most_parts or 0)) // 2, 1), 1)


def _searched(search: Search, costs: Costs, exact_rounds: int) -> Partition:
    """Return the search's best partition whose real files are within the cap, or raise a refusal.

    The balancer's sizes leave out each part's declarations, which depend on both its cuts. So the
    spans that turn out too large are excluded, and the search is repeated. After `exact_rounds` of
    that, the cap is also lowered by the most that was left out.
    """
    goal, overhead = search.goal, 0
    for attempt in range(exact_rounds + _ROUNDS):
        n_parts = goal.n_parts or search.fewest_parts()
        partition = search.best(n_parts, costs) if n_parts else None
        if partition is None:
            break
        if goal.max_size is None:
            return partition
        sizes = dict(zip(partition.spans, _file_sizes(partition, goal), strict=True))
        oversized = [span for span, size in sizes.items() if size > goal.max_size]
        if not oversized:
            return partition
        note("a part's files are over the cap with their declarations, so other cuts are tried")
        search = search.excluding(partition.ordering, oversized)
        estimate = partition.ordering.file_size
        overhead = max(
            overhead, *(sizes[span] - int(estimate.between(*span)) for span in oversized)
        )
        if attempt >= exact_rounds:
            search = replace(search, goal=replace(goal, max_size=max(goal.max_size - overhead, 1)))
    if goal.max_size and not overhead:
        overhead = _overhead(search.orderings.first, goal)
    raise refusal(replace(search, goal=goal), overhead)


def _file_sizes(partition: Partition, goal: Goal) -> list[int]:
    return [files.size for files in encode_parts(build_parts(partition), goal.external_data)]


def _overhead(ordering: Ordering, goal: Goal) -> int:
    """Return an allowance for a part's declarations and padding: twice the whole model's."""
    (size,) = _file_sizes(Partition(ordering, [0, len(ordering)]), goal)
    return 2 * (size - int(ordering.file_size.between(0, len(ordering))))


def _at_named_cuts(orderings: Orderings, goal: Goal) -> Partition:
    """Return the partition at the named cuts, after checking its boundaries and its caps."""
    analysis, order = orderings.analysis, orderings.first.order
    groups, named = cut_at(analysis, order, goal.named_cuts or ())
    ordering = Ordering(analysis, list(chain(*groups)), goal.relay)
    partition = Partition(ordering, [0, *accumulate(map(len, groups))], named)
    for names, contents in zip(named, partition.contents, strict=False):
        _check_boundary(analysis, goal, names[0], contents.boundary)
    if goal.max_size:
        _check_caps("max_size", _file_sizes(partition, goal), [goal.max_size] * len(groups))
    if goal.max_memory:
        needs = [ordering.memory.between(*span) for span in partition.spans]
        _check_caps("max_memory", needs, goal.memory_for(len(groups)), assumptions(analysis))
    return partition


def _check_boundary(analysis: Analysis, goal: Goal, cut: str, boundary: Sequence[str]) -> None:
    """Raise InfeasibleError if a boundary has an untyped value, or is too wide for the strategy."""
    if untyped := [name for name in boundary if name not in analysis.types]:
        raise InfeasibleError(
            f"cannot cut at {cut!r}: the type of {untyped[0]!r}, which crosses there, is unknown. "
            f"To cut there, {analysis.advice_on_type(untyped[0])}."
        )
    if goal.strategy == "single" and len(boundary) > 1:
        raise InfeasibleError(
            f"cannot cut at {cut!r} with one tensor: {boundary[1]!r} crosses there too. "
            f"Leave out {option('strategy', 'single')}."
        )


def _check_caps(name: str, needs: Sequence[float], caps: Sequence[int], assumed: str = "") -> None:
    for part, (need, cap) in enumerate(zip(needs, caps, strict=True)):
        if need > cap:
            raise InfeasibleError(
                f"with these cuts, part {part} needs {format_size(need)}. "
                f"Raise {option(name)} to {round_up_size(need)}, or move the cuts.{assumed}"
            )


def refusal(search: Search, overhead: int = 0) -> InfeasibleError:
    """Return the error that explains why a search finds no plan.

    `overhead` is the bytes that a part's files need beyond its nodes and weights.
    """
    goal = replace(search.goal, n_parts=search.goal.n_parts or search.goal.devices)
    search = replace(search, goal=goal, orders={})
    name, most = search.orderings.analysis.model.name, search.most_parts()
    if goal.n_parts and goal.n_parts > most:
        return InfeasibleError(
            f"cannot split {name!r} into {goal.n_parts:,} parts: it allows at most {most:,}"
            + _why_so_few(search, most)
        )
    by_size = replace(goal, max_memory=())
    if goal.max_size and not (goal.max_memory and _fits(replace(search, goal=by_size))):
        return _over_cap(replace(search, goal=by_size, oversized={}), "max_size", overhead)
    return _over_cap(replace(search, oversized={}), "max_memory", 0)


def _why_so_few(search: Search, most: int) -> str:
    """Return the end of the sentence that says a model allows only `most` parts, with advice."""
    wider = replace(search, goal=replace(search.goal, strategy="best"))
    if search.goal.strategy == "single" and wider.most_parts() > most:
        return (
            f" with one tensor per boundary. Ask for fewer, or pass {option('strategy', 'best')}."
        )
    analysis = search.orderings.analysis
    flow = analysis.flow
    for task in flow.tasks:
        for name in (n for n in flow.writes[task] if n in flow.readers and n not in analysis.types):
            return (
                f", since the type of what {flow.label(task)} gives is unknown. Ask for fewer, or "
                f"{analysis.advice_on_type(name)}."
            )
    return ". Ask for fewer."


def _fits(search: Search) -> bool:
    fewest, asked = search.fewest_parts(), search.goal.n_parts
    return fewest is not None and (asked is None or fewest <= asked)


def _over_cap(search: Search, cap_name: str, overhead: int) -> InfeasibleError:
    """Return the error for a cap that cannot be met, with the value to raise that cap to."""
    goal, analysis, by_size = search.goal, search.orderings.analysis, cap_name == "max_size"
    caps = [goal.max_size or 0] if by_size else list(goal.max_memory)
    others = replace(goal, max_size=None) if by_size else replace(goal, max_memory=())

    def capped_load(ordering: Ordering) -> Load:
        return ordering.file_size if by_size else ordering.memory

    def least_caps(ordering: Ordering) -> list[float]:
        """Return the caps of the plan that overshoots the given ones by the least fraction."""
        positions = with_both_ends(search.offered(ordering))
        load = capped_load(ordering).merged(positions)
        if goal.n_parts is None:
            return [float(load.alone.max())]
        each = caps * goal.n_parts if len(caps) == 1 else caps
        limits = replace(search, goal=others).limits(ordering, positions, goal.n_parts)
        scale = least_max_load(load, each, limits)
        chosen = scale and any_plan([*limits, Limit(load, [cap * scale + 1 for cap in each])])
        needs = [load.between(*span) for span in pairwise(chosen or ())] or [np.inf]
        return [max(needs)] if len(caps) == 1 else needs

    needs = {ordering: least_caps(ordering) for ordering in search.orderings}
    ordering = min(needs, key=lambda ordering: sum(needs[ordering]))
    raised = [max(need + overhead, cap) for need, cap in zip(needs[ordering], caps, strict=False)]
    nearest = ",".join(map(round_up_size, raised)) if np.inf not in raised else "more"
    wanted = "parts" if goal.n_parts is None else plural(goal.n_parts, "part")
    text = (
        f"cannot fit {analysis.model.name!r} in {wanted} of "
        f"{', '.join(map(format_size, caps))}{'' if by_size else ' of memory'}: "
    )
    alone, assumed = capped_load(ordering).alone, "" if by_size else assumptions(analysis)
    if alone.max() > max(caps):
        blocker = culprit(analysis, ordering.order[int(alone.argmax())])
        return InfeasibleError(
            f"{text}the {blocker} alone needs {format_size(alone.max())}. "
            f"Raise {option(cap_name)} to {nearest}.{assumed}"
        )
    total = format_size(capped_load(ordering).between(0, len(ordering)))
    enough = search.fewest_parts() if len(caps) == 1 else None
    more = f", or ask for {enough} parts" if enough and enough > (goal.n_parts or enough) else ""
    return InfeasibleError(
        f"{text}it needs {total} in all, and no cuts divide that finely enough. "
        f"Raise {option(cap_name)} to {nearest}{more}.{assumed}"
    )


def assumptions(analysis: Analysis) -> str:
    """Return the sentences, to follow a refusal, on what the estimate of memory assumed."""
    device = "the CPU"
    if analysis.is_for_cuda:
        instead = option("estimate_for", "cpu")
        device = f"CUDA, with {format_size(CUDA_CONTEXT)} for its context ({instead} has none)"
    declared = (port_of(analysis.flow.declared_inputs[name]) for name in analysis.flow.inputs)
    open_inputs = [
        p.name for p in declared if not all(isinstance(d, int) for d in p.shape or [None])
    ]
    shapes = {name: shape for name, shape in analysis.input_shapes.items() if name in open_inputs}
    if not shapes:
        return f" Memory is estimated for {device}."
    return (
        f" Memory is estimated for {device}, at {format_shapes(shapes)}. Give the sizes that you "
        f"will feed with {option('dims')}."
    )
