"""Summarising the chosen candidate as the `Plan` that callers see."""

import re
from collections.abc import Iterator
from itertools import pairwise

from onnx import NodeProto

from ..balance.load import THE_BEST, Load
from ..cuts.analysis import Analysis
from ..cuts.partition import Partition
from ..inputs.roles import CACHE
from ..model.folder import ModelFolder
from ..model.tensors import byte_size
from ..plan.bound import lower_bound
from ..plan.branches import is_the_best
from ..plan.candidate import Candidate
from ..plan.loads import heaviest_stage, link_loads
from ..progress import phase
from .caveats import caveats
from .figures import Outline, PlannedCut, PlannedPart
from .plan import Plan

_OUTLINE_POINTS = 600


def summarise(candidate: Candidate, origin: ModelFolder | None = None) -> Plan:
    """Return a candidate's `Plan`, with its figures, its lower bound and its notes."""
    with phase("summarise"):
        analysis, partition, costs = candidate.analysis, candidate.partition, candidate.costs
        cost = partition.ordering.cost(analysis.flops if costs is None else costs)
        parts = tuple(_planned_parts(candidate, cost))
        slowest = heaviest_stage(partition, candidate.goal, [part.cost for part in parts])
        largest = max(part.size / part.speed for part in parts)
        divided = (applied for applied in candidate.rewrites if applied.rewrite.divide_at)
        pieces = [piece for applied in divided for piece in applied.pieces]
        bound = lower_bound(analysis, candidate.goal, len(parts), costs, pieces)
        return Plan(
            model=analysis.model.name,
            size=analysis.task_constants.total_size,
            balance=candidate.goal.balance,
            parts=parts,
            boundaries=tuple(tuple(contents.boundary) for contents in partition.contents[:-1]),
            heaviest=largest if costs is None else slowest,
            lower_bound=bound.value,
            held_by=bound.held_by,
            speedup=cost.totals[-1] / slowest if slowest else 1.0,
            input_shapes=dict(analysis.input_shapes),
            rewrites=tuple(applied.summary for applied in candidate.rewrites),
            notes=(*candidate.notes, *caveats(candidate)),
            outline=_outline(partition, cost),
            cuts=tuple(_planned_cuts(candidate)),
            context=_context_length(analysis),
            proven_best=not pieces and _is_proven_best(candidate, bound.value),
            accelerator_share=partition.placement.share if partition.placement else None,
            estimate_for="cuda" if analysis.is_for_cuda else "cpu",
            companions=tuple(origin.companions.taken) if origin else (),
            left_behind=tuple(origin.left_behind(analysis.model.files)) if origin else (),
        )


def _is_proven_best(candidate: Candidate, bound: float) -> bool:
    """Tell whether the plan is proven to be the lightest, or nearly so, over all orderings.

    That is never claimed for a single part, named cuts, filled devices, an accelerator or this
    machine's free memory.
    """
    goal, partition, heaviest = candidate.goal, candidate.partition, candidate.max_load
    is_free = goal.named_cuts is None and not (goal.fill or goal.unsupported or goal.machine)
    if not is_free or len(partition.spans) == 1:
        return False
    return heaviest <= THE_BEST * bound or is_the_best(partition, goal, candidate.costs, heaviest)


def _planned_parts(candidate: Candidate, cost: Load) -> Iterator[PlannedPart]:
    partition, ordering = candidate.partition, candidate.partition.ordering
    paid, per_token = link_loads(partition, candidate.goal), _bytes_per_token(ordering.analysis)
    stages = zip(partition.contents, partition.spans, candidate.speeds, paid, strict=True)
    for index, (contents, span, speed, link_cost) in enumerate(stages):
        size = sum(item.size for item in contents.items)
        yield PlannedPart(
            nodes=sum(isinstance(item.proto, NodeProto) for item in contents.items),
            size=size,
            memory=max(int(ordering.memory.between(*span)) if len(ordering) else 0, size),
            cost=cost.between(*span),
            speed=speed,
            inputs=tuple(contents.inputs),
            outputs=tuple(contents.outputs),
            crossing_bytes=sum(ordering.analysis.sizes.get(name, 0) for name in contents.boundary),
            link_cost=link_cost,
            memory_per_token=sum(per_token.get(name, 0) for name in contents.outputs),
            cpu_only=bool(partition.forced_by(index)),
            forced_by=tuple(partition.forced_by(index)),
        )


def _planned_cuts(candidate: Candidate) -> Iterator[PlannedCut]:
    partition, ordering = candidate.partition, candidate.partition.ordering
    for position, contents in zip(partition.positions[1:-1], partition.contents, strict=False):
        main = next(iter(contents.boundary), None) or ordering.analysis.flow.label(
            contents.tasks[-1]
        )
        place = ordering.place_of(position) or f"after {main}"
        if piece := re.fullmatch(r"(.+)/channels_\d+_(\d+)", main):  # as slicing names them
            scope = piece[1].replace("/", ".").rpartition(".")[0].strip(".")
            place = f"in {scope or piece[1]}, at channel {piece[2]}"
        yield PlannedCut(bool(ordering.at_articulation_point[position]), place)


def _outline(partition: Partition, cost: Load) -> Outline:
    """Sample the running totals and the crossing bytes at evenly spaced positions."""
    ordering = partition.ordering
    positions = sorted({len(ordering) * k // _OUTLINE_POINTS for k in range(_OUTLINE_POINTS + 1)})
    spans = [ordering.crossing_bytes[start:stop] for start, stop in pairwise(positions)]
    return Outline(
        positions,
        [ordering.size.between(0, position) for position in positions],
        [cost.totals[position] for position in positions],
        [(float(span.min()), float(span.max())) for span in spans],
        partition.positions,
    )


def _context_length(analysis: Analysis) -> int | None:
    """Return a decoder's cached plus new tokens at the estimated shapes, if any cache grows."""
    lengths = [shape[axis] for shape, axis in _growing_caches(analysis).values()]
    return max(lengths, default=None)


def _bytes_per_token(analysis: Analysis) -> dict[str, int]:
    """Return the bytes that a further token adds to each growing cache, by its output's name.

    A token counts twice, since a step holds a cache both as past and as present.
    """
    return {
        name: 2 * byte_size(analysis.types[name].element, (*shape[:axis], *shape[axis + 1 :]))
        for name, (shape, axis) in _growing_caches(analysis).items()
    }


def _growing_caches(analysis: Analysis) -> dict[str, tuple[tuple[int, ...], int]]:
    """Return each growing cache's output, with its shape and the axis along which it grows."""
    return {
        cache.output: (shape, cache.past)
        for cache in analysis.roles.of_kind(CACHE)
        if cache.past is not None and cache.output and cache.output in analysis.types
        if len(shape := analysis.shapes.get(cache.output, ())) > cache.past
    }
