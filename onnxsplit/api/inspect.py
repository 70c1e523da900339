"""`inspect_model`: what a model is made of, and how well it would split."""

import heapq
from collections.abc import Mapping
from contextlib import suppress

from ..arguments import check_choice
from ..errors import InfeasibleError
from ..model.files.read import ModelSource, read_model
from ..model.graph.flow import input_ports, output_ports
from ..model.graph.part_contents import item_name
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries
from ..progress import showing_progress
from ..report.inspection import CutPoint, Inspection
from ..report.summary import summarise
from ..split.plan.candidate import Candidate
from ..split.plan.goal import Balance, Goal
from ..split.plan.planner import best_plan_of
from ..split.plan.search import Search
from ..split.probe.workload import Workload
from ..split.rewrite.rewriter import DuplicateFinder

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
    progress: bool = False,
) -> Inspection:
    """Describe a model, and what splitting it into 1, 2, 3, 4, 6 and 8 parts would give.

    Args:
        model: The path of an ``.onnx`` file or of a model's folder, or a ``ModelProto``.
        balance: What the plans even out: ``"size"`` or ``"flops"``.
        inputs: Feeds at whose shapes costs are estimated, as for `plan_split`.
        dims: Instead of `inputs`, sizes for named dimensions.
        custom_ops: The paths of libraries of custom operators.
        roles: What some inputs are, where the graph does not show it.
        progress: Show each phase on stderr.

    Returns:
        The inputs and outputs with their roles, the cut points, the heaviest weights and the plans.

    Raises:
        InputError: The model cannot be read, or an option cannot be used.

    Example:
        >>> import onnxsplit
        >>> found = onnxsplit.inspect_model(onnxsplit.demo_model())
        >>> [role.kind for role in found.roles.inputs]
        ['data', 'mask']
    """
    with showing_progress(progress):
        check_choice("balance", balance, ("size", "flops"))
        source = read_model(model)
        workload = Workload.of(input_ports(source), inputs, dims, None, custom_ops, roles)
        analysis = workload.analyse(source)
        whole = Candidate.of(
            analysis, Goal(n_parts=1, balance=balance), DuplicateFinder(source.store)
        )
        plans = {}
        for count in _COUNTS:
            with suppress(InfeasibleError):
                plans[count] = summarise(best_plan_of(whole.in_parts(count)))
        ordering, size = whole.orderings.first, analysis.task_constants.total_size
        cut_points, places = [], {}
        for point in ordering.articulation_points:
            position = ordering.articulation_spans[point].start
            crossing = sum(analysis.sizes.get(name, 0) for name in point)
            cut_points.append(
                CutPoint(point[0], ordering.size.between(0, position) / size, crossing)
            )
            if place := ordering.place_of(position):
                places[point[0]] = place
        items = heapq.nlargest(
            _HEAVIEST, [*source.weights, *source.nodes], key=lambda item: item.size
        )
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
