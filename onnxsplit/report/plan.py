"""A plan as plain numbers and names, for people and programs to read."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ..plan.goal import Balance
from .page import plan_fragment, plan_page
from .table import headline, plan_table
from .text import html_text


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
    link_cost: float = 0.0
    """What it pays to receive and to send, in the unit of `cost`."""
    memory_per_token: int = 0
    """What each further token adds to a decoder's caches here."""
    cpu_only: bool = False
    """Whether it holds an operator or a node that the accelerator lacks."""
    forced_by: tuple[str, ...] = ()
    """The types of those."""


@dataclass(frozen=True)
class PlannedCut:
    """What kind of cut lies between two parts, and where."""

    articulation_point: bool
    """False for a wider cut."""
    place: str
    """In the model's own words, such as `after layers.15`."""

    @property
    def kind(self) -> str:
        return "articulation point" if self.articulation_point else "wider cut"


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


@dataclass(frozen=True, repr=False)
class Plan:
    """The chosen cuts. It prints as a table, and shows as a picture in a notebook."""

    model: str
    size: int
    balance: Balance
    parts: tuple[PlannedPart, ...]
    boundaries: tuple[tuple[str, ...], ...]
    """For each cut, the names of the tensors that cross it, the main one first."""
    heaviest: float
    """The heaviest part's load over its speed and with its links, in the unit of `balance`."""
    lower_bound: float
    """No plan of as many parts has a lighter heaviest part."""
    held_by: str | None
    """The node or weight that keeps the lower bound above an even load."""
    speedup: float
    """The predicted throughput of the pipeline over that of the model on a device of speed 1."""
    input_shapes: Mapping[str, tuple[int, ...]]
    rewrites: tuple[str, ...]
    notes: tuple[str, ...]
    outline: Outline = field(compare=False)
    cuts: tuple[PlannedCut, ...] = ()
    context: int | None = None
    """For a decoder, the tokens, cached and new, at which memory was estimated."""
    proven_best: bool = False
    """Whether no order of the same nodes has a plan that is over 0.1% lighter."""
    accelerator_share: float | None = None
    """With `unsupported` or `supported`, the share of the FLOPs that the accelerator runs."""

    @property
    def gap(self) -> float:
        """How far the heaviest part is above the lower bound, as a fraction of the bound."""
        return max(self.heaviest / self.lower_bound - 1, 0.0) if self.lower_bound else 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the plan as JSON would hold it."""
        content = asdict(self) | {"gap": self.gap}
        del content["outline"]
        return content

    def to_html(self, verification: object = None) -> str:
        """Return a self-contained page."""
        return plan_page(self, "NOT VERIFIED" if verification is None else str(verification))

    def __str__(self) -> str:
        return plan_table(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<div><b>{html_text(headline(self))}</b>{plan_fragment(self)}</div>"
