"""A plan as plain numbers and names, from which its table, picture and page are made."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..plan.options import Balance


@dataclass(frozen=True)
class PlannedPart:
    """One part of a plan.

    Attributes:
        nodes: The number of its nodes.
        size: The bytes of its nodes and weights.
        memory: The estimated bytes of its weights, caches and live activations.
        cost: Its seconds when the balance is by time, and otherwise its estimated FLOPs.
        speed: The relative speed of its device.
        inputs: The names of its inputs.
        outputs: The names of its outputs.
        crossing_bytes: The estimated bytes that cross the cut after it.
        link_cost: What it pays to receive and to send tensors, in the unit of `cost`.
        memory_per_token: The bytes that each further token adds to a decoder's caches in it.
        cpu_only: Whether it holds an operator or a node that the accelerator lacks.
        forced_by: The operator types that keep it on the CPU.
    """

    nodes: int
    size: int
    memory: int
    cost: float
    speed: float
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    crossing_bytes: int
    link_cost: float = 0.0
    memory_per_token: int = 0
    cpu_only: bool = False
    forced_by: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlannedCut:
    """The cut between two parts of a plan.

    Attributes:
        articulation_point: Whether it is at an articulation point. Otherwise it is a wider cut.
        place: Where it is, in the model's own words, such as ``after layers.15``.
    """

    articulation_point: bool
    place: str

    @property
    def kind(self) -> str:
        """The words ``articulation point`` or ``wider cut``."""
        return "articulation point" if self.articulation_point else "wider cut"


@dataclass(frozen=True)
class Outline:
    """The model's size, cost and crossing bytes, sampled at few enough positions to draw."""

    positions: list[int]
    size: list[float]
    """The running total of bytes at each position."""
    cost: list[float]
    """The running total of FLOPs or seconds at each position."""
    crossing: list[tuple[float, float]]
    """The fewest and the most bytes that cross, from each position to the next."""
    cuts: list[int]
    """The positions of the cuts, with the model's start and end."""


@dataclass(frozen=True, repr=False)
class PlanFigures:
    """The fields of a `Plan`, which are documented there."""

    model: str
    size: int
    balance: Balance
    parts: tuple[PlannedPart, ...]
    boundaries: tuple[tuple[str, ...], ...]
    heaviest: float
    lower_bound: float
    held_by: str | None
    speedup: float
    input_shapes: Mapping[str, tuple[int, ...]]
    rewrites: tuple[str, ...]
    notes: tuple[str, ...]
    outline: Outline = field(compare=False)
    cuts: tuple[PlannedCut, ...] = ()
    context: int | None = None
    proven_best: bool = False
    accelerator_share: float | None = None
    estimate_for: str = "cpu"
    companions: tuple[str, ...] = ()
    left_behind: tuple[str, ...] = ()

    @property
    def gap(self) -> float:
        """How far the heaviest part is above the lower bound, as a fraction of the bound."""
        return max(self.heaviest / self.lower_bound - 1, 0.0) if self.lower_bound else 0.0
