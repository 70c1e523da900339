"""Choosing the partition of a model as it stands, with caps checked against the real files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, chain

from ..arguments import option
from ..cuts.analysis import Analysis
from ..cuts.named import cut_at
from ..cuts.ordering import Ordering, Orderings
from ..cuts.partition import Partition
from ..cuts.unsupported import Unsupported
from ..errors import InfeasibleError
from ..graph.operators import SHAPE_READERS
from ..parts.build import build_parts
from ..parts.describe import encode_parts
from ..progress import note, phase
from ..units import format_size, round_up_size
from .accelerator import alternating_turns, with_placement
from .goal import Goal
from .loads import Costs
from .refusal import assumptions, refusal
from .search import Search

_ROUNDS = 48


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

    The shape then crosses the cut, so that the later part can run without that input.
    """
    ordering, flow = partition.ordering, partition.ordering.analysis.flow
    groups = [list(ordering.order[start:stop]) for start, stop in partition.spans]
    part_of = {task: part for part, tasks in enumerate(groups) for task in tasks}
    for name in flow.inputs if goal.strategy != "single" else ():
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
