"""The `Plan` that callers see, and summarising the chosen candidate as one."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

from onnx import NodeProto

from ..arguments import option
from ..inputs.roles import CACHE
from ..model.files.companions import ModelFolder
from ..model.files.store import byte_size
from ..progress import phase
from ..split.balance.loads import THE_BEST, Load
from ..split.cuts.analysis import Analysis
from ..split.cuts.ordering import Partition
from ..split.plan.bound import lower_bound
from ..split.plan.branches import is_the_best
from ..split.plan.candidate import Candidate
from ..split.plan.goal import ASSUMED_FLOPS, heaviest_stage, link_loads
from ..units import first_few, format_flops
from .page import plan_html, plan_page
from .table import Outline, PlanFigures, PlannedCut, PlannedPart, headline, plan_table
from .text import html_text

_OUTLINE_POINTS = 600


@dataclass(frozen=True, repr=False)
class Plan(PlanFigures):
    """The chosen cuts. It prints as a table, and shows as a picture in a notebook.

    Attributes:
        model: The model's name.
        size: The bytes of the model's nodes and weights.
        balance: What was evened out: ``"size"``, ``"flops"`` or ``"time"``.
        parts: A `PlannedPart` for each part, in running order.
        boundaries: For each cut, the names of the tensors that cross it, the main one first.
        heaviest: The heaviest part's load, over its speed and with its links. It is in bytes, FLOPs
            or seconds, as `balance` says.
        lower_bound: A load that the heaviest part reaches in every plan of as many parts.
        held_by: The node or weight that keeps the lower bound above an even share, or None.
        speedup: The predicted throughput of the pipeline, over the model's on a device of speed 1.
        input_shapes: The shapes at which costs and memory were estimated.
        rewrites: A sentence for each change that was made to the model's nodes.
        notes: Sentences on what the plan assumed, and on what would improve it.
        outline: The running totals that the picture draws. Its layout may change.
        cuts: A `PlannedCut` for each cut.
        context: For a decoder, the tokens at which memory was estimated. Otherwise None.
        proven_best: Whether no order of the same nodes has a plan that is over 0.1% lighter.
        accelerator_share: In a plan for an accelerator, the share of the FLOPs that it runs.
            Otherwise None.
        estimate_for: The device that memory was estimated for: ``"cpu"`` or ``"cuda"``.
        companions: The tokenizer, config and licence files that are copied with the parts.
        left_behind: The other files and subfolders in the model's folder.
    """

    def to_dict(self) -> dict[str, Any]:
        """Convert the plan to what JSON can hold.

        Returns:
            The attributes and `gap`, but not the `outline`.
        """
        content = asdict(self) | {"gap": self.gap}
        del content["outline"]
        return content

    def to_html(self, verification: object = None) -> str:
        """Draw the plan in a page that needs no other file.

        Args:
            verification: A `Verification`, or any text, to show as the verdict.

        Returns:
            The page's HTML.
        """
        return plan_page(self, "NOT VERIFIED" if verification is None else str(verification))

    def __str__(self) -> str:
        return plan_table(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return f"<div><b>{html_text(headline(self))}</b>{plan_html(self)}</div>"


def caveats(candidate: Candidate) -> Iterator[str]:
    """Yield a note for the user on each assumption or shortfall of the chosen plan."""
    goal, types, parts = candidate.goal, candidate.analysis.types, candidate.partition.contents
    crossing = [name for contents in parts for name in contents.boundary if name in types]
    if unranked := next((name for name in crossing if not types[name].ranked), None):
        yield (
            f"The rank of {unranked!r} is not known for every feed, so it is left undeclared. "
            "onnxruntime accepts that; onnx.checker does not."
        )
    if len(parts) > 1 and (operators := candidate.analysis.inferred.taken_on_trust):
        yield (
            f"Nothing here can infer or run {first_few(operators, 3)}, so the shapes after it are "
            "taken from the file: ranks always, and sizes if the model's inputs are static."
        )
    if goal.unsupported:
        yield from goal.unsupported.notes
    if goal.is_as_marked:
        yield f"The cuts follow the file's own pipeline stages. {option('n_parts')} chooses others."
    if goal.fix_dims:
        yield from _left_open(candidate, crossing)
    if goal.slice and goal.named_cuts is not None:
        yield (
            f"{option('slice', True)} divided nothing: named cuts fall between whole nodes. To "
            f"slice, give {option('n_parts')} or a cap, and no {option('cut_points')}."
        )
    if goal.bandwidths and goal.balance == "flops":
        advice = "" if goal.speeds else f" Give each device's multiple with {option('speeds')}."
        yield (
            "The links' time is shown as FLOPs, for which a device of speed 1 is assumed to do "
            f"{format_flops(ASSUMED_FLOPS)}/s.{advice}"
        )
    if goal.fill and len(parts) < (goal.devices or 0):
        yield f"The model fits on the first {len(parts)} of the {goal.devices} devices."
    if goal.max_memory and goal.external_data == "never":
        yield (
            "Embedded weights take up to twice their size while they load, beyond the estimated "
            f"memory. Leave out {option('external_data', 'never')} to keep to the cap."
        )


def _left_open(candidate: Candidate, crossing: list[str]) -> Iterator[str]:
    """Yield a note if an input, output or boundary tensor stays dynamic despite `fix_dims`."""
    flow, types = candidate.analysis.flow, candidate.analysis.types
    names = [n for n in (*flow.inputs, *crossing, *flow.declared_outputs) if n in types]
    dynamic = list(dict.fromkeys(n for n in names if types[n].element and not types[n].is_static))
    if dynamic and dynamic[0] in flow.inputs:
        axes = [
            dim.dim_param for dim in flow.declared_inputs[dynamic[0]].type.tensor_type.shape.dim
        ]
        missing = " or ".join(map(repr, filter(None, axes))) or "its free axes"
        yield (
            f"{dynamic[0]!r} stays open, since no size was given for {missing}. Give all sizes "
            f"with {option('dims')}, or pass {option('inputs')}."
        )
    elif dynamic:
        shown = first_few([repr(name) for name in dynamic], 1)
        yield (
            f"The shape of {shown} stays open: it depends on the data, on the branch "
            "that an If takes, or on an operator whose sizes are not known."
        )


def summarise(candidate: Candidate, origin: ModelFolder | None = None) -> Plan:
    """Return a candidate's `Plan`, with its figures, its lower bound and its notes."""
    with phase("summarise"):
        analysis, partition, costs = candidate.analysis, candidate.partition, candidate.costs
        cost = partition.ordering.cost(analysis.flops if costs is None else costs)
        parts = tuple(_planned_parts(candidate, cost))
        slowest = heaviest_stage(partition, candidate.goal, [part.cost for part in parts])
        largest = max(part.size / part.speed for part in parts)
        divided = (applied for applied in candidate.rewrites if applied.rewrite.divide_at)
        pieces = [piece for applied in divided for piece in applied.pieces]
        bound = lower_bound(analysis, candidate.goal, len(parts), costs, pieces)
        return Plan(
            model=analysis.model.name,
            size=analysis.task_constants.total_size,
            balance=candidate.goal.balance,
            parts=parts,
            boundaries=tuple(tuple(contents.boundary) for contents in partition.contents[:-1]),
            heaviest=largest if costs is None else slowest,
            lower_bound=bound.value,
            held_by=bound.held_by,
            speedup=cost.totals[-1] / slowest if slowest else 1.0,
            input_shapes=dict(analysis.input_shapes),
            rewrites=tuple(applied.summary for applied in candidate.rewrites),
            notes=(*candidate.notes, *caveats(candidate)),
            outline=_outline(partition, cost),
            cuts=tuple(_planned_cuts(candidate)),
            context=_context_length(analysis),
            proven_best=not pieces and _is_proven_best(candidate, bound.value),
            accelerator_share=partition.placement.share if partition.placement else None,
            estimate_for="cuda" if analysis.is_for_cuda else "cpu",
            companions=tuple(origin.companions.taken) if origin else (),
            left_behind=tuple(origin.left_behind(analysis.model.files)) if origin else (),
        )


def _is_proven_best(candidate: Candidate, bound: float) -> bool:
    """Tell whether the plan is proven to be the lightest, or nearly so, over all orderings.

    That is never claimed for a single part, named cuts, filled devices, an accelerator or this
    machine's free memory.
    """
    goal, partition, heaviest = candidate.goal, candidate.partition, candidate.max_load
    is_free = goal.named_cuts is None and not (goal.fill or goal.unsupported or goal.machine)
    if not is_free or len(partition.spans) == 1:
        return False
    return heaviest <= THE_BEST * bound or is_the_best(partition, goal, candidate.costs, heaviest)


def _planned_parts(candidate: Candidate, cost: Load) -> Iterator[PlannedPart]:
    partition, ordering = candidate.partition, candidate.partition.ordering
    paid, per_token = link_loads(partition, candidate.goal), _bytes_per_token(ordering.analysis)
    stages = zip(partition.contents, partition.spans, candidate.speeds, paid, strict=True)
    for index, (contents, span, speed, link_cost) in enumerate(stages):
        size = sum(item.size for item in contents.items)
        yield PlannedPart(
            nodes=sum(isinstance(item.proto, NodeProto) for item in contents.items),
            size=size,
            memory=max(int(ordering.memory.between(*span)) if len(ordering) else 0, size),
            cost=cost.between(*span),
            speed=speed,
            inputs=tuple(contents.inputs),
            outputs=tuple(contents.outputs),
            crossing_bytes=sum(ordering.analysis.sizes.get(name, 0) for name in contents.boundary),
            link_cost=link_cost,
            memory_per_token=sum(per_token.get(name, 0) for name in contents.outputs),
            cpu_only=bool(partition.forced_by(index)),
            forced_by=tuple(partition.forced_by(index)),
        )


def _planned_cuts(candidate: Candidate) -> Iterator[PlannedCut]:
    partition, ordering = candidate.partition, candidate.partition.ordering
    for position, contents in zip(partition.positions[1:-1], partition.contents, strict=False):
        main = next(iter(contents.boundary), None) or ordering.analysis.flow.label(
            contents.tasks[-1]
        )
        place = ordering.place_of(position) or f"after {main}"
        if piece := re.fullmatch(r"(.+)/channels_\d+_(\d+)", main):  # as slicing names them
            scope = piece[1].replace("/", ".").rpartition(".")[0].strip(".")
            place = f"in {scope or piece[1]}, at channel {piece[2]}"
        yield PlannedCut(bool(ordering.at_articulation_point[position]), place)


def _outline(partition: Partition, cost: Load) -> Outline:
    """Sample the running totals and the crossing bytes at evenly spaced positions."""
    ordering = partition.ordering
    positions = sorted({len(ordering) * k // _OUTLINE_POINTS for k in range(_OUTLINE_POINTS + 1)})
    spans = [ordering.crossing_bytes[start:stop] for start, stop in pairwise(positions)]
    return Outline(
        positions,
        [ordering.size.between(0, position) for position in positions],
        [cost.totals[position] for position in positions],
        [(float(span.min()), float(span.max())) for span in spans],
        partition.positions,
    )


def _context_length(analysis: Analysis) -> int | None:
    """Return a decoder's cached plus new tokens at the estimated shapes, if any cache grows."""
    lengths = [shape[axis] for shape, axis in _growing_caches(analysis).values()]
    return max(lengths, default=None)


def _bytes_per_token(analysis: Analysis) -> dict[str, int]:
    """Return the bytes that a further token adds to each growing cache, by its output's name.

    A token counts twice, since a step holds a cache both as past and as present.
    """
    return {
        name: 2 * byte_size(analysis.types[name].element, (*shape[:axis], *shape[axis + 1 :]))
        for name, (shape, axis) in _growing_caches(analysis).items()
    }


def _growing_caches(analysis: Analysis) -> dict[str, tuple[tuple[int, ...], int]]:
    """Return each growing cache's output, with its shape and the axis along which it grows."""
    return {
        cache.output: (shape, cache.past)
        for cache in analysis.roles.of_kind(CACHE)
        if cache.past is not None and cache.output and cache.output in analysis.types
        if len(shape := analysis.shapes.get(cache.output, ())) > cache.past
    }
