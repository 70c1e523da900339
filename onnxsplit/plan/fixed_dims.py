"""What `fix_dims` asks for: the sizes that the inputs get."""

from collections.abc import Mapping

from ..arguments import option
from ..cuts.analysis import Analysis
from ..errors import InputError
from ..inputs.roles import CACHE, MASK
from ..probe.dims import given_shapes
from ..probe.workload import Workload
from ..rewrite.fix_dims import FixDims
from ..rewrite.request import Rewrite
from ..roles.carried import extends_in_place


def fixing_of(analysis: Analysis, workload: Workload) -> Rewrite:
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
    """A mask covers the past and the new tokens, unless the caches have room to spare."""
    roles = analysis.roles
    caches = [role for role in roles.of_kind(CACHE) if not extends_in_place(analysis.flow, role)]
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
