"""Cuts at tensors that the caller names."""

from collections.abc import Sequence

from ..arguments import worded
from ..errors import InputError, suggest
from ..graph.flow import Flow
from ..graph.operators import SHAPE_READERS
from .trunk import Trunk

Names = Sequence[str]


def cut_at(
    flow: Flow, trunk: Trunk, order: Sequence[int], named_cuts: Sequence[Names]
) -> tuple[list[list[int]], list[Names]]:
    """Return each part's steps, and the cuts in the order in which they fall.

    A part holds what its named tensors need, and the twigs and dead nodes that hang off that.
    """
    named_cuts = [_resolve(flow, names) for names in named_cuts]
    before = sorted(
        ((flow.ancestors(names), names) for names in named_cuts), key=lambda c: len(c[0])
    )
    named_cuts = [names for _, names in before]
    named = {name for names in named_cuts for name in names}
    part_of: dict[int, int] = {}
    for step in order:
        part = next((k for k, (steps, _) in enumerate(before) if step in steps), len(named_cuts))
        hangs = step not in flow.live or (step in trunk.steps and step not in trunk.core)
        measures = flow.ops[step] in SHAPE_READERS and named.isdisjoint(flow.reads[step])
        if step not in flow.live or (flow.sources[step] and (hangs or measures)):
            part = min(part, max((part_of[source] for source in flow.sources[step]), default=0))
        part_of[step] = part
    groups: list[list[int]] = [[] for _ in range(len(named_cuts) + 1)]
    for step in order:
        groups[part_of[step]].append(step)
    for part, names in enumerate(named_cuts):
        _check(flow, names, part, part_of, groups)
    return groups, named_cuts


def _resolve(flow: Flow, names: Names) -> Names:
    """The command line hands over `a,b` whole, since a name may itself hold a comma."""
    if len(names) == 1 and names[0] not in flow.producer and names[0] not in flow.readers:
        pieces = names[0].split(",")
        names = [p if p in flow.producer else p.strip() for p in pieces if p.strip()] or names
    for name in names:
        if name in flow.inputs or name in flow.constants:
            what = "a constant" if name in flow.constants else "an input of the model"
            raise InputError(f"cannot cut at {name!r}: it is {what}. {_hint()}")
        if name not in flow.producer:
            near = suggest(name, flow.producer)
            raise InputError(f"{flow.model.name!r} has no tensor {name!r}.{near} {_hint()}")
    return list(dict.fromkeys(names))


def _check(
    flow: Flow, names: Names, part: int, part_of: dict[int, int], groups: list[list[int]]
) -> None:
    for name in names:
        if not any(part_of[reader] > part for reader in flow.readers.get(name, ())):
            several = worded(
                "A list within `cut_points` is one cut.", "Repeat --cut to ask for several cuts."
            )
            advice = several if len(names) > 1 else _hint()
            raise InputError(f"cannot cut at {name!r}: no node after the cut reads it. {advice}")
    if not all(flow.live.intersection(steps) for steps in groups[part : part + 2]):
        raise InputError(
            f"the cut at {', '.join(map(repr, names))} leaves a part with nothing to compute. "
            "Name each cut once."
        )


def _hint() -> str:
    return f"`{worded('inspect_model', 'onnxsplit inspect')}` lists the cut points."
