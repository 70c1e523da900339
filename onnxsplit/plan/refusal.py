"""Explaining a goal that no plan meets: what blocks it, and the nearest goal that can be met."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from ..arguments import option
from ..balance.balancer import Limit, any_plan, least_max_load
from ..balance.load import Load
from ..cuts.analysis import Analysis
from ..cuts.memory import CUDA_CONTEXT
from ..cuts.ordering import Ordering
from ..cuts.preferences import with_both_ends
from ..errors import InfeasibleError
from ..graph.interface import port_of
from ..units import format_shapes, format_size, plural, round_up_size
from .bound import culprit
from .search import Search


def refusal(search: Search, overhead: int = 0) -> InfeasibleError:
    """Return the error that explains why a search finds no plan.

    `overhead` is the bytes that a part's files need beyond its nodes and weights.
    """
    goal = replace(search.goal, n_parts=search.goal.n_parts or search.goal.devices)
    search = replace(search, goal=goal, orders={})
    name, most = search.orderings.analysis.model.name, search.most_parts()
    if goal.n_parts and goal.n_parts > most:
        return InfeasibleError(
            f"cannot split {name!r} into {goal.n_parts:,} parts: it allows at most {most:,}"
            + _why_so_few(search, most)
        )
    by_size = replace(goal, max_memory=())
    if goal.max_size and not (goal.max_memory and _fits(replace(search, goal=by_size))):
        return _over_cap(replace(search, goal=by_size, oversized={}), "max_size", overhead)
    return _over_cap(replace(search, oversized={}), "max_memory", 0)


def _why_so_few(search: Search, most: int) -> str:
    """Return the end of the sentence that says a model allows only `most` parts, with advice."""
    wider = replace(search, goal=replace(search.goal, strategy="best"))
    if search.goal.strategy == "single" and wider.most_parts() > most:
        return (
            f" with one tensor per boundary. Ask for fewer, or pass {option('strategy', 'best')}."
        )
    analysis = search.orderings.analysis
    flow = analysis.flow
    for task in flow.tasks:
        for name in (n for n in flow.writes[task] if n in flow.readers and n not in analysis.types):
            return (
                f", since the type of what {flow.label(task)} gives is unknown. Ask for fewer, or "
                f"{analysis.advice_on_type(name)}."
            )
    return ". Ask for fewer."


def _fits(search: Search) -> bool:
    fewest, asked = search.fewest_parts(), search.goal.n_parts
    return fewest is not None and (asked is None or fewest <= asked)


def _over_cap(search: Search, cap_name: str, overhead: int) -> InfeasibleError:
    """Return the error for a cap that cannot be met, with the value to raise that cap to."""
    goal, analysis, by_size = search.goal, search.orderings.analysis, cap_name == "max_size"
    caps = [goal.max_size or 0] if by_size else list(goal.max_memory)
    others = replace(goal, max_size=None) if by_size else replace(goal, max_memory=())

    def capped_load(ordering: Ordering) -> Load:
        return ordering.file_size if by_size else ordering.memory

    def least_caps(ordering: Ordering) -> list[float]:
        """Return the caps of the plan that overshoots the given ones by the least fraction."""
        positions = with_both_ends(search.offered(ordering))
        load = capped_load(ordering).merged(positions)
        if goal.n_parts is None:
            return [float(load.alone.max())]
        each = caps * goal.n_parts if len(caps) == 1 else caps
        limits = replace(search, goal=others).limits(ordering, positions, goal.n_parts)
        scale = least_max_load(load, each, limits)
        chosen = scale and any_plan([*limits, Limit(load, [cap * scale + 1 for cap in each])])
        needs = [load.between(*span) for span in pairwise(chosen or ())] or [np.inf]
        return [max(needs)] if len(caps) == 1 else needs

    needs = {ordering: least_caps(ordering) for ordering in search.orderings}
    ordering = min(needs, key=lambda ordering: sum(needs[ordering]))
    raised = [max(need + overhead, cap) for need, cap in zip(needs[ordering], caps, strict=False)]
    nearest = ",".join(map(round_up_size, raised)) if np.inf not in raised else "more"
    wanted = "parts" if goal.n_parts is None else plural(goal.n_parts, "part")
    text = (
        f"cannot fit {analysis.model.name!r} in {wanted} of "
        f"{', '.join(map(format_size, caps))}{'' if by_size else ' of memory'}: "
    )
    alone, assumed = capped_load(ordering).alone, "" if by_size else assumptions(analysis)
    if alone.max() > max(caps):
        blocker = culprit(analysis, ordering.order[int(alone.argmax())])
        return InfeasibleError(
            f"{text}the {blocker} alone needs {format_size(alone.max())}. "
            f"Raise {option(cap_name)} to {nearest}.{assumed}"
        )
    total = format_size(capped_load(ordering).between(0, len(ordering)))
    enough = search.fewest_parts() if len(caps) == 1 else None
    more = f", or ask for {enough} parts" if enough and enough > (goal.n_parts or enough) else ""
    return InfeasibleError(
        f"{text}it needs {total} in all, and no cuts divide that finely enough. "
        f"Raise {option(cap_name)} to {nearest}{more}.{assumed}"
    )


def assumptions(analysis: Analysis) -> str:
    """Return the sentences, to follow a refusal, on what the estimate of memory assumed."""
    device = "the CPU"
    if analysis.is_for_cuda:
        instead = option("estimate_for", "cpu")
        device = f"CUDA, with {format_size(CUDA_CONTEXT)} for its context ({instead} has none)"
    declared = (port_of(analysis.flow.declared_inputs[name]) for name in analysis.flow.inputs)
    open_inputs = [
        p.name for p in declared if not all(isinstance(d, int) for d in p.shape or [None])
    ]
    shapes = {name: shape for name, shape in analysis.input_shapes.items() if name in open_inputs}
    if not shapes:
        return f" Memory is estimated for {device}."
    return (
        f" Memory is estimated for {device}, at {format_shapes(shapes)}. Give the sizes that you "
        f"will feed with {option('dims')}."
    )
