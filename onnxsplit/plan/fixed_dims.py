"""Planning with `fix_dims`: the shapes that the inputs get, and the effect on named cuts."""

from collections.abc import Mapping
from dataclasses import replace

from ..arguments import option
from ..cuts.analysis import Analysis
from ..cuts.named import named_exactly, separated
from ..errors import InputError
from ..graph.flow import Flow
from ..inputs.roles import CACHE, MASK
from ..probe.dims import given_shapes
from ..probe.workload import Workload
from ..rewrite.fix_dims import FixDims
from ..rewrite.records import Rewrite
from .goal import Goal


def fixing_of(analysis: Analysis, workload: Workload) -> Rewrite:
    """Return the rewrite that fixes the inputs' shapes, at the workload's `inputs` or `dims`."""
    flow, types = analysis.flow, analysis.types
    shapes: Mapping[str, tuple[int | None, ...]] = analysis.input_shapes
    if workload.inputs is None:
        shapes = given_shapes(flow, analysis.roles, workload.dims)
        if not workload.dims and (open_ones := [n for n, s in shapes.items() if None in s]):
            raise InputError(
                f"{option('fix_dims', True)} needs sizes for {open_ones[0]!r}. Give them with "
                f"{option('dims')} or {option('inputs')}."
            )
        shapes = {
            name: shape for name, shape in shapes.items() if name in types and types[name].ranked
        }
        _check_lengths_agree(analysis, shapes)
    fixed = {
        name: (types[name].element, shapes[name])
        for name in flow.inputs
        if name in shapes and name in types and types[name].element
    }
    return Rewrite(FixDims.kind, types=fixed)


def _check_lengths_agree(analysis: Analysis, shapes: Mapping[str, tuple[int | None, ...]]) -> None:
    """Raise InputError if the mask's length is not that of the past plus the new tokens.

    Caches that are extended in place do not count, since they may have room to spare.
    """
    roles = analysis.roles
    caches = [role for role in roles.of_kind(CACHE) if not role.in_place]
    past, new, total = (
        next(
            (shapes[role.name][k] for role, k in places if k is not None and role.name in shapes),
            None,
        )
        for places in (
            [(role, role.past) for role in caches],
            [(role, role.tokens) for role in roles.fed],
            [(role, role.past) for role in roles.of_kind(MASK)],
        )
    )
    if past is not None and new is not None and total not in (None, past + new):
        raise InputError(
            f"{option('dims')} gives the mask {total} places, but it must cover {past} cached "
            f"tokens and {new} new ones. Give it {past + new}, or leave its size out."
        )


def without_new_constants(goal: Goal, dynamic: Flow, static: Flow) -> Goal:
    """Return the goal without the names in its cuts that fixing the shapes has made constants.

    A cut's other names still say where it is. Raise InputError if it has none left.
    """

    def has_become_constant(name: str) -> bool:
        made = [value for node in named_exactly(dynamic, name) for value in dynamic.writes[node]]
        was_computed = bool(made) and not dynamic.constants.issuperset(made)
        return was_computed and all(n in static.constants or n not in static.producer for n in made)

    cuts = []
    for names in (separated(dynamic, names) for names in goal.named_cuts or ()):
        cuts.append(tuple(name for name in names if not has_become_constant(name)))
        if not cuts[-1]:
            raise InputError(
                f"cannot cut at {names[0]!r}: {option('fix_dims', True)} has made it a constant, "
                "which never crosses a cut. Name a tensor that is computed from the inputs' values."
            )
    return goal if goal.named_cuts is None else replace(goal, named_cuts=tuple(cuts))
