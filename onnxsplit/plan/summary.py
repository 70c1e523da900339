"""A plan as plain numbers and names, for people and programs to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from onnx import NodeProto

from .bound import lower_bound
from .flops import estimate_flops
from .goal import Balance, Goal
from .planner import Layout

_OUTLINE_POINTS = 600


@dataclass(frozen=True)
class PlannedPart:
    """One part of a plan."""

    nodes: int
    size: int
    """Bytes of nodes and weights."""
    memory: int
    """Estimated bytes of weights, caches and live activations."""
    cost: float
    """Seconds when the balance is by time, and otherwise estimated floating-point operations."""
    speed: float
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    crossing_bytes: int
    """Estimated bytes that cross the cut after this part."""


@dataclass(frozen=True)
class Outline:
    """The model from start to end, at few enough positions to draw."""

    positions: list[int]
    size: list[float]
    cost: list[float]
    """Like `size`, the running total at each position."""
    crossing: list[tuple[float, float]]
    """The fewest and the most bytes that cross, from each position to the next."""
    cuts: list[int]


@dataclass(frozen=True)
class Summary:
    model: str
    size: int
    balance: Balance
    parts: tuple[PlannedPart, ...]
    boundaries: tuple[tuple[str, ...], ...]
    """For each cut, the names of the tensors that cross it, the main one first."""
    heaviest: float
    """The heaviest part's load over its speed, in the unit of `balance`."""
    lower_bound: float
    """No plan of as many parts has a lighter heaviest part."""
    held_by: str | None
    """The node or weight that keeps the lower bound above an even share."""
    speedup: float
    """The predicted throughput of the pipeline over that of the model on a device of speed 1."""
    input_shapes: Mapping[str, tuple[int, ...]]
    rewrites: tuple[str, ...]
    notes: tuple[str, ...]
    outline: Outline = field(repr=False, compare=False)

    @property
    def gap(self) -> float:
        """How far the heaviest part is above the lower bound, as a share of the bound."""
        return max(self.heaviest / self.lower_bound - 1, 0.0) if self.lower_bound else 0.0


def summarise(
    layout: Layout, goal: Goal, rewrites: Sequence[str], pieces: Sequence[str], notes: Sequence[str]
) -> Summary:
    analysis, line, shares = layout.analysis, layout.choice.line, layout.shares
    speeds = goal.speeds_for(len(shares))
    cost = line.cost(estimate_flops(analysis) if layout.costs is None else layout.costs)
    parts = tuple(
        PlannedPart(
            nodes=sum(isinstance(item.proto, NodeProto) for item in share.items),
            size=(size := sum(item.size for item in share.items)),
            memory=max(int(line.memory.between(*run)) if len(line) else 0, size),
            cost=cost.between(*run),
            speed=speed,
            inputs=tuple(share.inputs),
            outputs=tuple(share.outputs),
            crossing_bytes=sum(analysis.sizes.get(name, 0) for name in share.boundary),
        )
        for share, run, speed in zip(shares, pairwise(layout.choice.cuts), speeds, strict=True)
    )
    slowest = max(part.cost / part.speed for part in parts)
    largest = max(part.size / part.speed for part in parts)

    bound = lower_bound(analysis, speeds, layout.costs, pieces)
    positions = sorted({len(line) * k // _OUTLINE_POINTS for k in range(_OUTLINE_POINTS + 1)})
    spans = [line.crossing_bytes[start:stop] for start, stop in pairwise(positions)]
    outline = Outline(
        positions,
        [line.size.between(0, position) for position in positions],
        [cost.totals[position] for position in positions],
        [(float(span.min()), float(span.max())) for span in spans],
        layout.choice.cuts,
    )
    return Summary(
        model=analysis.model.name,
        size=analysis.luggage.total,
        balance=goal.balance,
        parts=parts,
        boundaries=tuple(tuple(share.boundary) for share in shares[:-1]),
        heaviest=largest if layout.costs is None else slowest,
        lower_bound=bound.value,
        held_by=bound.held_by,
        speedup=cost.totals[-1] / slowest if slowest else 1.0,
        input_shapes=dict(analysis.input_shapes),
        rewrites=tuple(rewrites),
        notes=(*notes, *_caveats(layout)),
        outline=outline,
    )


def _caveats(layout: Layout) -> list[str]:
    types = layout.analysis.types
    crossing = (name for share in layout.shares for name in share.boundary)
    if unranked := next((n for n in crossing if n in types and not types[n].ranked), None):
        return [
            f"The rank of {unranked!r} is not known for every feed, so it is left undeclared. "
            "onnxruntime accepts that; onnx.checker does not."
        ]
    return []
