"""The notes on what a plan assumed, and on where it gives less than its options might suggest."""

from collections.abc import Iterator

from ..arguments import option
from ..plan.candidate import Candidate
from ..plan.goal import ASSUMED_FLOPS
from ..units import first_few, format_flops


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
        yield (
            f"To weigh the links, a device of speed 1 is assumed to do "
            f"{format_flops(ASSUMED_FLOPS)}/s. Give each device's multiple with {option('speeds')}."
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
