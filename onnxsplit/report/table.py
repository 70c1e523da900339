"""A plan's figures, and laying them out as text: its parts, its cuts and remarks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress

from ..split.plan.goal import Balance
from ..units import first_few, format_flops, format_seconds, format_shapes, format_size, plural
from .text import columns, printable, shortened, wrapped

_MOST_LISTED, _NAME_WIDTH, _NAMES_WIDTH, _PLACE_WIDTH = 6, 74, 48, 60
_MOST_FILES = 30
_RUNS_ON = "runs on"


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


def plan_table(plan: PlanFigures, every_tensor: bool = False) -> str:
    """Return a plan as text. With `every_tensor`, each cut lists all the tensors that cross it."""
    rows = part_rows(plan)
    alignment = "".join("<" if heading == _RUNS_ON else ">" for heading in rows[0])
    lines = [headline(plan), "", *columns(rows, alignment), ""]
    if plan.boundaries:
        lines += [*columns(_cut_rows(plan, every_tensor), ">><<<"), ""]
    said = remarks(plan)
    if plan.left_behind:  # for the terminal only, since a page may be passed on
        said.append(f"Left behind: {first_few(list(map(repr, plan.left_behind)), _MOST_FILES)}.")
    return "\n".join([*lines, *(line for remark in said for line in wrapped(remark))])


def _cut_rows(plan: PlanFigures, every_tensor: bool) -> list[list[str]]:
    rows = [["cut", "crosses", "kind", "place", "tensors"]]
    for index, (cut, boundary) in enumerate(zip(plan.cuts, plan.boundaries, strict=True)):
        first, *others = (every_tensor and list(map(printable, boundary))) or [_names(boundary)]
        crosses, place = (
            format_size(plan.parts[index].crossing_bytes),
            shortened(cut.place, _PLACE_WIDTH),
        )
        rows.append([f"{index}|{index + 1}", crosses, cut.kind, place, first])
        rows += [["", "", "", "", name] for name in others]
    return rows


def headline(plan: PlanFigures) -> str:
    """Return a line with the model's name and size, the number of parts and what was balanced."""
    parts = plural(len(plan.parts), "part")
    aim = f"balanced by {plan.balance}" if plan.accelerator_share is None else "for an accelerator"
    return f"{printable(plan.model)}: {format_size(plan.size)} in {parts}, {aim}"


def part_rows(plan: PlanFigures) -> list[list[str]]:
    """Return a heading and then a row for each part, less the columns that do not apply."""
    size, cost = (sum(getattr(part, key) for part in plan.parts) or 1 for key in ("size", "cost"))
    rows = [
        ["part", "nodes", "size", "share", "memory", "cost", "share", "speed", "links", _RUNS_ON]
    ]
    rows += [
        [
            str(index),
            f"{part.nodes:,}",
            format_size(part.size),
            f"{part.size / size:.1%}",
            format_size(part.memory),
            cost_format(plan)(part.cost),
            f"{part.cost / cost:.1%}",
            f"{part.speed:g}",
            cost_format(plan)(part.link_cost),
            f"CPU: {printable(', '.join(part.forced_by))}" if part.cpu_only else "accelerator",
        ]
        for index, part in enumerate(plan.parts)
    ]
    unused = {"speed": all(p.speed == 1 for p in plan.parts), "links": not _has_links(plan)}
    unused[_RUNS_ON] = plan.accelerator_share is None
    shown = [not unused.get(heading) for heading in rows[0]]
    return [list(compress(row, shown)) for row in rows]


def remarks(plan: PlanFigures) -> list[str]:
    """Return the sentences below a plan's tables: balance, speed-up, memory, rewrites and notes."""
    amount = load_format(plan)
    per_speed = " over its speed" if any(part.speed != 1 for part in plan.parts) else ""
    links = ", with its links" if _has_links(plan) else ""
    cause = f"held up by {plan.held_by}" if plan.held_by else "which is an even share"
    at = f", at {format_shapes(plan.input_shapes)}" if plan.input_shapes else ""
    placed = plural(sum(not part.cpu_only for part in plan.parts), "part")
    return [
        f"Heaviest part{per_speed}{links}: {amount(plan.heaviest)}, {plan.gap:.1%} above the "
        f"lower bound of {amount(plan.lower_bound)}, {cause}."
        if plan.accelerator_share is None
        else f"The accelerator runs {plan.accelerator_share:.1%} of the FLOPs, in {placed}.",
        *(["It is proven the best plan over all orders of the nodes."] if plan.proven_best else []),
        f"Predicted speed-up as a pipeline: {plan.speedup:.2f}x{at}.",
        _memory(plan),
        *([f"Rewrites: {first_few(plan.rewrites, _MOST_LISTED, '; ')}."] if plan.rewrites else []),
        *([f"Copied with the parts: {', '.join(plan.companions)}."] if plan.companions else []),
        *plan.notes,
    ]


def _has_links(plan: PlanFigures) -> bool:
    return any(part.link_cost for part in plan.parts)


def _memory(plan: PlanFigures) -> str:
    """Say which device memory is estimated for and how a decoder's grows with its context."""
    estimated = f"Memory is estimated for {'CUDA' if plan.estimate_for == 'cuda' else 'the CPU'}"
    if plan.context is None:
        return f"{estimated}."
    added = [part.memory_per_token for part in plan.parts]
    return (
        f"{estimated}, at a context of {plural(plan.context, 'token')}. Each further token adds "
        f"{format_size(sum(added))} of caches, at most {format_size(max(added))} to a part."
    )


def cost_format(plan: PlanFigures) -> Callable[[float], str]:
    """Return the function that formats a plan's costs, as seconds or as FLOPs."""
    return format_seconds if plan.balance == "time" else format_flops


def load_format(plan: PlanFigures) -> Callable[[float], str]:
    """Return the function that formats a plan's loads, as bytes or else like its costs."""
    return format_size if plan.balance == "size" else cost_format(plan)


def _names(boundary: Sequence[str]) -> str:
    """List as many of a boundary's names as fit in a cell, and count the rest."""
    names = [shortened(name, _NAME_WIDTH) for name in boundary]
    fitting = sum(width <= _NAMES_WIDTH for width in accumulate(len(name) + 2 for name in names))
    return first_few(names, max(fitting, 1)) or "none"
