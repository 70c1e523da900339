"""A plan as a table that can be read at a glance."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING

from ..units import format_flops, format_seconds, format_size, plural
from .text import columns, printable, shortened, wrapped

if TYPE_CHECKING:
    from .plan import Plan

_MOST_LISTED, _NAMES_WIDTH = 6, 74


def plan_table(plan: "Plan", every_tensor: bool = False) -> str:
    rows = part_rows(plan)
    lines = [headline(plan), "", *columns(rows, ">" * len(rows[0])), ""]
    if plan.boundaries:
        cuts = [
            ["", "", names]
            if row
            else [f"{cut}|{cut + 1}", format_size(part.crossing_bytes), names]
            for cut, (part, boundary) in enumerate(zip(plan.parts, plan.boundaries, strict=False))
            for row, names in enumerate(
                map(printable, boundary) if every_tensor else [_names(boundary)]
            )
        ]
        lines += [*columns([["cut", "crosses", "tensors"], *cuts], ">><"), ""]
    return "\n".join([*lines, *(line for remark in remarks(plan) for line in wrapped(remark))])


def headline(plan: "Plan") -> str:
    parts = plural(len(plan.parts), "part")
    return (
        f"{printable(plan.model)}: {format_size(plan.size)} in {parts}, balanced by {plan.balance}"
    )


def part_rows(plan: "Plan") -> list[list[str]]:
    """Return a heading, then a row for each part."""
    size, cost = (sum(getattr(part, key) for part in plan.parts) or 1 for key in ("size", "cost"))
    rows = [["part", "nodes", "size", "share", "memory", "cost", "share", "speed"]]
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
        ]
        for index, part in enumerate(plan.parts)
    ]
    return rows if any(part.speed != 1 for part in plan.parts) else [row[:-1] for row in rows]


def remarks(plan: "Plan") -> list[str]:
    amount = load_format(plan)
    per_speed = " over its speed" if any(part.speed != 1 for part in plan.parts) else ""
    cause = f"held up by {plan.held_by}" if plan.held_by else "which is an even share"
    shapes = [f"{name} {list(shape)}" for name, shape in plan.input_shapes.items()]
    at = f", at {_few(shapes, 2, ', ')}" if shapes else ""
    return [
        f"Heaviest part{per_speed}: {amount(plan.heaviest)}, {plan.gap:.1%} above the lower bound "
        f"of {amount(plan.lower_bound)}, {cause}.",
        f"Predicted speed-up as a pipeline: {plan.speedup:.2f}x{at}.",
        *([f"Rewrites: {_few(plan.rewrites, _MOST_LISTED, '; ')}."] if plan.rewrites else []),
        *plan.notes,
    ]


def cost_format(plan: "Plan") -> Callable[[float], str]:
    return format_seconds if plan.balance == "time" else format_flops


def load_format(plan: "Plan") -> Callable[[float], str]:
    return format_size if plan.balance == "size" else cost_format(plan)


def _names(boundary: Sequence[str]) -> str:
    names = [shortened(name, _NAMES_WIDTH) for name in boundary]
    fitting = sum(width <= _NAMES_WIDTH for width in accumulate(len(name) + 2 for name in names))
    return _few(names, max(fitting, 1), ", ") or "none"


def _few(items: Sequence[str], most: int, separator: str) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return separator.join(items[:most]) + more
