"""Looking at a model before splitting it."""

import heapq
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from .arguments import check_choice
from .devices import Libraries
from .draft import Draft
from .errors import InfeasibleError
from .feeds import FeedSource
from .graph.interface import input_ports, output_ports
from .graph.luggage import item_name
from .model.read import ModelSource
from .plan.goal import Balance, Goal
from .plan.refusal import most_parts
from .refine import refine
from .report.view import CutPoint, Inspection
from .rewrite.twins import Twins
from .split import Decision, load
from .workload import Workload

_COUNTS = (1, 2, 3, 4, 6, 8)
_HEAVIEST = 5


def inspect_model(
    model: ModelSource,
    *,
    balance: Balance = "size",
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    custom_ops: Libraries | None = None,
) -> Inspection:
    """Return a model's cut points, its heaviest weights, and plans for several part counts."""
    check_choice("balance", balance, ("size", "flops"))
    source = load(model)
    workload = Workload.of(input_ports(source), inputs, dims, None, custom_ops)
    analysis = workload.analyse(source)
    draft = Draft(analysis, Goal(balance=balance), "auto", Twins(source.store))
    plans = {}
    for count in _COUNTS:
        with suppress(InfeasibleError):
            best, notes = refine(
                replace(draft, goal=replace(draft.goal, n_parts=count)), False, False
            )
            plans[count] = Decision(analysis.flow, best, best.layout, workload, notes).plan()
    line = draft.search.first_line
    cut_points = [
        CutPoint(
            name,
            line.size.between(0, span[0]) / analysis.luggage.total,
            analysis.sizes.get(name, 0),
        )
        for name, span in line.articulations.items()
        if line.possible[span].any()
    ]
    items = heapq.nlargest(_HEAVIEST, [*source.weights, *source.nodes], key=lambda item: item.size)
    return Inspection(
        model=source.name,
        size=analysis.luggage.total,
        nodes=len(source.nodes),
        inputs=input_ports(source),
        outputs=output_ports(source),
        cut_points=cut_points,
        heaviest={item_name(item): item.size for item in items},
        most_parts=most_parts(draft.search, draft.goal),
        plans=plans,
    )
