"""The result of `inspect_model`, which shows itself as tables, a page or JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from ..arguments import worded
from ..inputs.roles import AXES, CARRIED, Role, Roles
from ..ort.values import Port
from ..units import format_size, plural
from .page import plan_page
from .summary import Plan
from .table import cost_format
from .text import columns, printable, shortened, wrapped

_MOST_PORTS, _MOST_CUT_POINTS = 8, 12


class CutPoint(NamedTuple):
    """An articulation point of a model: a place where its main data flow narrows to one tensor.

    Attributes:
        name: The tensor or, where the flow narrows to a node, the first that the node gives.
        share_before: The fraction of the model's bytes that comes before it.
        size: The estimated bytes of what crosses there.
    """

    name: str
    share_before: float
    size: int


@dataclass(frozen=True)
class Inspection:
    """What `inspect_model` found. It prints as the tables of ``onnxsplit inspect``.

    Attributes:
        model: The model's name.
        size: The bytes of its nodes and weights.
        nodes: The number of its nodes.
        inputs: The `Port` of each input.
        outputs: The `Port` of each output.
        cut_points: Each `CutPoint`, in order.
        heaviest: The bytes of the heaviest weights and nodes, by name.
        most_parts: The most parts that it allows, without opening or slicing any node.
        plans: A `Plan` for each of some numbers of parts.
        places: Where each cut point is among the model's scopes, if it has any.
        roles: What each input and output is.
    """

    model: str
    size: int
    nodes: int
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    cut_points: Sequence[CutPoint]
    heaviest: Mapping[str, int]
    most_parts: int
    plans: Mapping[int, Plan]
    places: Mapping[str, str] = field(default_factory=dict)
    roles: Roles = field(default_factory=Roles)

    def to_dict(self) -> dict[str, Any]:
        """Convert the inspection to what ``onnxsplit inspect --json`` prints.

        Returns:
            The attributes, as JSON can hold them.
        """
        return vars(self) | {
            "inputs": list(map(asdict, self.inputs)),
            "outputs": list(map(asdict, self.outputs)),
            "roles": asdict(self.roles),
            "cut_points": [point._asdict() for point in self.cut_points],
            "plans": {str(count): plan.to_dict() for count, plan in self.plans.items()},
        }

    def to_html(self) -> str:
        """Draw the plan of four parts, or of as many as the model allows, above the tables.

        Returns:
            A page of HTML that needs no other file.
        """
        plan = self.plans[max(count for count in self.plans if count <= 4)]
        return plan_page(plan, "NOT VERIFIED: this is an inspection.", self.to_text(every_cut=True))

    def to_text(self, every_cut: bool = False) -> str:
        """Lay out the tables.

        Args:
            every_cut: List all cut points, rather than a dozen of them.

        Returns:
            The text.
        """
        weights = [
            [format_size(size), f"{size / self.size:.1%}", shortened(name, 80)]
            for name, size in self.heaviest.items()
        ]
        notes = self.plans[4].notes if 4 in self.plans else ()
        sections = [
            [f"{printable(self.model)}: {format_size(self.size)}, {plural(self.nodes, 'node')}"],
            columns(
                [
                    *_port_rows("input", self.inputs, self.roles.inputs),
                    *_port_rows("output", self.outputs, self.roles.outputs),
                ],
                "<<<<",
            ),
            ["Heaviest weights and nodes", *columns(weights, ">><")],
            self._cut_point_lines(len(self.cut_points) if every_cut else _MOST_CUT_POINTS),
            [*self._plan_lines(), *(line for note in notes for line in wrapped(f"In 4: {note}"))],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections)

    __str__ = to_text

    def _cut_point_lines(self, most: int) -> list[str]:
        """Return a title and a table of at most `most` cut points, evenly spread over the list."""
        points = self.cut_points
        title = (
            f"{plural(len(points), 'cut point')}; with wider cuts, up to "
            f"{plural(self.most_parts, 'part')}"
        )
        if len(points) > most:
            points = [points[index * (len(points) - 1) // (most - 1)] for index in range(most)]
            title += f" ({most} shown; {worded('`cut_points`', '-v')} lists all)"
        rows = [["before", "size", "tensor", "place" if self.places else ""]]
        for name, share, size in points:
            place = printable(self.places.get(name, ""))
            rows.append([f"{share:.1%}", format_size(size), printable(name), place])
        return [title, *(columns(rows, ">><<") if points else [])]

    def _plan_lines(self) -> list[str]:
        rows = [["parts", "size", "memory", "cost", "over bound", "speed-up", "tensors"]]
        rows += [
            [
                str(count),
                format_size(max(part.size for part in plan.parts)),
                format_size(max(part.memory for part in plan.parts)),
                cost_format(plan)(max(part.cost for part in plan.parts)),
                f"{plan.gap:.1%}",
                f"{plan.speedup:.2f}x",
                str(max(map(len, plan.boundaries), default=0)),
            ]
            for count, plan in self.plans.items()
        ]
        return ["The largest part and the widest cut, by number of parts", *columns(rows, ">" * 7)]


def _port_rows(side: str, ports: Sequence[Port], roles: Sequence[Role]) -> list[list[str]]:
    """Return a row for each of the first few ports. Caches that are alike share a row."""
    described = {role.name: role for role in roles}
    alike: dict[object, list[Port]] = {}
    for port in ports:
        role = described.get(port.name, Role(port.name))
        is_carried = role.kind in CARRIED or role.output
        key = (_role_text(role), str(port.shape)) if is_carried else port.name
        alike.setdefault(key, []).append(port)
    rows = [
        [
            side,
            shortened(port.name, 40) + (f" and {len(others)} more" if others else ""),
            printable(f"{port.type} {port.shape or ''}").replace("'", ""),
            _role_text(described.get(port.name, Role(port.name))),
        ]
        for port, *others in list(alike.values())[:_MOST_PORTS]
    ]
    more = sum(map(len, list(alike.values())[_MOST_PORTS:]))
    return [*rows, ["", f"and {more} more", "", ""]] if more else rows


def _role_text(role: Role) -> str:
    """Spell a role in the syntax that a caller uses to correct it."""
    axes = [
        f"{name}={axis}" for name in (*AXES, "window") if (axis := getattr(role, name)) is not None
    ]
    return ":".join(filter(None, [role.kind, ",".join(axes)]))
