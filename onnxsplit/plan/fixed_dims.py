"""What `fix_dims` asks for: the sizes that the inputs get."""

from collections.abc import Mapping

from ..arguments import option
from ..cuts.analysis import Analysis
from ..errors import InputError
from ..probe.dims import given_shapes
from ..probe.workload import Workload
from ..rewrite.fix_dims import FixDims
from ..rewrite.request import Rewrite


def fixing_of(analysis: Analysis, workload: Workload) -> Rewrite:
    flow, types = analysis.flow, analysis.types
    shapes: Mapping[str, tuple[int | None, ...]] = analysis.input_shapes
    if workload.feeds is None:
        shapes = given_shapes(flow, workload.dims)
        if not workload.dims and (open_ones := [n for n, s in shapes.items() if None in s]):
            raise InputError(
                f"{option('fix_dims', True)} needs sizes for {open_ones[0]!r}. Give them with "
                f"{option('dims')} or {option('inputs')}."
            )
        shapes = {
            name: shape for name, shape in shapes.items() if name in types and types[name].ranked
        }
    fixed = {
        name: (types[name].element, shapes[name])
        for name in flow.inputs
        if name in shapes and name in types and types[name].element
    }
    return Rewrite(FixDims.kind, types=fixed)
