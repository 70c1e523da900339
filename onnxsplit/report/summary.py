"""From the chosen candidate to the `Plan` that callers see."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from onnx import NodeProto

from ..balance.load import Load
from ..cuts.partition import Partition
from ..plan.bound import lower_bound
from ..plan.candidate import Candidate
from ..plan.flops import estimate_flops
from ..progress import phase
from .plan import Outline, Plan, PlannedPart

_OUTLINE_POINTS = 600


def summarise(candidate: Candidate) -> Plan:
    with phase("summarise"):
        analysis, partition, costs = candidate.analysis, candidate.partition, candidate.costs
        cost = partition.schedule.cost(estimate_flops(analysis) if costs is None else costs)
        parts = tuple(_planned_parts(partition, cost, candidate.speeds))
        slowest = max(part.cost / part.speed for part in parts)
        largest = max(part.size / part.speed for part in parts)
        divided = (applied for applied in candidate.rewrites if applied.request.divide_at)
        pieces = [piece for applied in divided for piece in applied.pieces]
        bound = lower_bound(analysis, candidate.speeds, costs, pieces)
        return Plan(
            model=analysis.model.name,
            size=analysis.step_constants.total_size,
            balance=candidate.goal.balance,
            parts=parts,
            boundaries=tuple(tuple(contents.boundary) for contents in partition.contents[:-1]),
            heaviest=largest if costs is None else slowest,
            lower_bound=bound.value,
            held_by=bound.held_by,
            speedup=cost.totals[-1] / slowest if slowest else 1.0,
            input_shapes=dict(analysis.input_shapes),
            rewrites=tuple(applied.summary for applied in candidate.rewrites),
            notes=(*candidate.notes, *_caveats(partition)),
            outline=_outline(partition, cost),
        )


def _planned_parts(
    partition: Partition, cost: Load, speeds: Sequence[float]
) -> Iterator[PlannedPart]:
    schedule = partition.schedule
    for contents, run, speed in zip(partition.contents, partition.runs, speeds, strict=True):
        size = sum(item.size for item in contents.items)
        yield PlannedPart(
            nodes=sum(isinstance(item.proto, NodeProto) for item in contents.items),
            size=size,
            memory=max(int(schedule.memory.between(*run)) if len(schedule) else 0, size),
            cost=cost.between(*run),
            speed=speed,
            inputs=tuple(contents.inputs),
            outputs=tuple(contents.outputs),
            crossing_bytes=sum(schedule.analysis.sizes.get(name, 0) for name in contents.boundary),
        )


def _outline(partition: Partition, cost: Load) -> Outline:
    schedule = partition.schedule
    positions = sorted({len(schedule) * k // _OUTLINE_POINTS for k in range(_OUTLINE_POINTS + 1)})
    spans = [schedule.crossing_bytes[start:stop] for start, stop in pairwise(positions)]
    return Outline(
        positions,
        [schedule.size.between(0, position) for position in positions],
        [cost.totals[position] for position in positions],
        [(float(span.min()), float(span.max())) for span in spans],
        partition.positions,
    )


def _caveats(partition: Partition) -> list[str]:
    types = partition.schedule.analysis.types
    crossing = (name for contents in partition.contents for name in contents.boundary)
    if unranked := next((n for n in crossing if n in types and not types[n].ranked), None):
        return [
            f"The rank of {unranked!r} is not known for every feed, so it is left undeclared. "
            "onnxruntime accepts that; onnx.checker does not."
        ]
    return []
