"""`inspect_model`."""

import heapq
from collections.abc import Mapping
from contextlib import suppress

from ..arguments import check_choice
from ..errors import InfeasibleError
from ..graph.interface import input_ports, output_ports
from ..graph.task_constants import item_name
from ..model.read import ModelSource, read_model
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..plan.candidate import Candidate
from ..plan.goal import Balance, Goal
from ..plan.rewrite_loop import divide_heavy_nodes
from ..plan.search import Search
from ..probe.workload import Workload
from ..report.inspection import CutPoint, Inspection
from ..report.summary import summarise
from ..rewrite.duplicates import DuplicateFinder

_COUNTS = (1, 2, 3, 4, 6, 8)
_HEAVIEST = 5


def inspect_model(
    model: ModelSource,
    *,
    balance: Balance = "size",
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    custom_ops: Libraries | None = None,
    roles: Mapping[str, str] | None = None,
) -> Inspection:
    """Return a model's roles, cut points and heaviest weights, and plans for some part counts."""
    check_choice("balance", balance, ("size", "flops"))
    source = read_model(model)
    workload = Workload.of(input_ports(source), inputs, dims, None, custom_ops, roles)
    analysis = workload.analyse(source)
    whole = Candidate.of(analysis, Goal(n_parts=1, balance=balance), DuplicateFinder(source.store))
    plans = {}
    for count in _COUNTS:
        with suppress(InfeasibleError):
            plans[count] = summarise(divide_heavy_nodes(whole.in_parts(count)))
    ordering, size = whole.orderings.first, analysis.task_constants.total_size
    cut_points, places = [], {}
    for point in ordering.articulation_points:
        position = ordering.articulation_spans[point].start
        crossing = sum(analysis.sizes.get(name, 0) for name in point)
        cut_points.append(CutPoint(point[0], ordering.size.between(0, position) / size, crossing))
        if place := ordering.place_of(position):
            places[point[0]] = place
    items = heapq.nlargest(_HEAVIEST, [*source.weights, *source.nodes], key=lambda item: item.size)
    return Inspection(
        model=source.name,
        size=size,
        nodes=len(source.nodes),
        inputs=input_ports(source),
        outputs=output_ports(source),
        cut_points=cut_points,
        heaviest={item_name(item): item.size for item in items},
        most_parts=Search(whole.orderings, whole.goal).most_parts(),
        plans=plans,
        places=places,
        roles=analysis.roles,
    )
