"""Cuts that the caller names: at a tensor, or after a node or a scope; and a file's own."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from ...arguments import option, worded
from ...errors import InputError, suggest
from ...model.files.model import Model, all_nodes
from ...model.graph.flow import Flow
from ...model.graph.operators import SHAPE_READERS
from .analysis import Analysis

Names = Sequence[str]


class _Cut(NamedTuple):
    """One cut, as it was asked for."""

    names: Names
    before: set[int]
    """The nodes that are named, and all that they need."""
    leading: list[str]
    """The named tensors and the named nodes' outputs, which come first in the boundary."""


def cut_at(
    analysis: Analysis, order: Sequence[int], named_cuts: Sequence[Names]
) -> tuple[list[list[int]], list[Names]]:
    """Return each part's tasks, and the leading tensors of each cut, in the order of the cuts."""
    flow = analysis.flow
    cuts = _in_order(flow, [_resolve(analysis, names) for names in named_cuts])
    part_of = _parts(analysis, order, cuts, twigs_stay=True)
    if not any(part == len(cuts) and task in flow.live for task, part in part_of.items()):
        part_of = _parts(analysis, order, cuts, twigs_stay=False)  # the last part is a light head
    groups: list[list[int]] = [[] for _ in range(len(cuts) + 1)]
    for task in order:
        groups[part_of[task]].append(task)
    for part, cut in enumerate(cuts):
        _check(flow, cut, part, part_of, groups)
    return groups, [cut.leading or cut.names for cut in cuts]


def marked_cuts(model: Model) -> list[list[str]] | None:
    """Return the tensors that leave each of a file's own pipeline stages but the last, or None.

    The stages are those of the first device configuration that has several. A node with no stage
    goes with the first that needs it.
    """
    flow = Flow(model) if model.header.configuration else None
    for configuration in model.header.configuration:
        assert flow
        stage_of = {
            task: placed.pipeline_stage
            for task in flow.tasks
            for placed in flow.nodes[task].device_configurations
            if placed.configuration_id == configuration.name and placed.HasField("pipeline_stage")
            if task in flow.live
        }
        if len(stages := sorted(set(stage_of.values()))) > 1:
            return [_leaving(flow, stage_of, stage) for stage in stages[:-1]]
    return None


def _leaving(flow: Flow, stage_of: dict[int, int], stage: int) -> list[str]:
    """Return the tensors of a stage that later ones read. Raise InputError if it needs a later."""

    def up_to(last: int) -> set[int]:
        return flow.ancestors(n for k, s in stage_of.items() if s <= last for n in flow.writes[k])

    before = up_to(stage)
    if late := [task for task in before if stage_of.get(task, stage) > stage]:
        raise InputError(
            f"the model's pipeline stage {stage} needs {flow.label(min(late))}, of a later stage. "
            f"Give {option('n_parts')} or {option('cut_points')} to cut elsewhere."
        )
    made = (name for task in sorted(before - up_to(stage - 1)) for name in flow.writes[task])
    return [
        name
        for name in made
        if name not in flow.constants
        if name in flow.declared_outputs
        or flow.live.intersection(flow.readers.get(name, ())) - before
    ]


def separated(flow: Flow, names: Names) -> Names:
    """Return the distinct names of one cut, with a lone `a,b` divided at its commas.

    The command line passes `a,b` whole, since a tensor's or node's name may itself hold a comma.
    Such a name is not divided.
    """
    if (
        len(names) > 1
        or "," not in names[0]
        or names[0] in flow.readers
        or named_exactly(flow, names[0])
    ):
        return list(dict.fromkeys(names))
    words = (word if word in flow.producer else word.strip() for word in names[0].split(","))
    return list(dict.fromkeys(filter(None, words))) or names


def named_exactly(flow: Flow, name: str) -> list[int]:
    """Return the node that makes the tensor of this name, or else the nodes of this name."""
    if name in flow.producer:
        return [flow.producer[name]]
    return [index for index, node in enumerate(flow.nodes) if name and node.name == name]


def in_scope(analysis: Analysis, name: str) -> list[int]:
    """Return the tasks of the scope with this name, or none if there is no such scope.

    A scope that is known only by its weights lacks the tasks without any. So it also gets the task
    that makes the next articulation point, unless another task with weights lies on the way.
    """
    scopes, trunk = analysis.scopes, analysis.trunk
    members = scopes.members(name)
    if members is None or not members.by_weights:
        return members.tasks if members else []
    flow, tasks = analysis.flow, set(members.tasks)
    needed = flow.ancestors(value for task in tasks for value in flow.writes[task])
    for point in trunk.articulation_points:
        end = flow.producer[point[0]]
        if end not in needed:
            between = flow.ancestors(point) - needed
            if not any(
                trunk.has_weights(task) or scopes.has_named_weight(task) for task in between
            ):
                tasks.add(end)
            break
    return sorted(tasks)


def _resolve(analysis: Analysis, names: Names) -> _Cut:
    """Find the nodes that the names of one cut stand for, or raise InputError."""
    flow, ends = analysis.flow, set()
    leading: list[str] = []
    names = separated(flow, names)
    for name in names:
        if name in flow.inputs or name in flow.constants:
            what = "a constant" if name in flow.constants else "an input of the model"
            raise InputError(f"cannot cut at {name!r}: it is {what}. {_hint()}")
        if nodes := named_exactly(flow, name):
            leading += [name] if name in flow.producer else flow.writes[nodes[0]]
        ends.update(nodes or in_scope(analysis, name) or _refuse_unknown(flow, name))
    return _Cut(names, ends | flow.ancestors(n for end in ends for n in flow.reads[end]), leading)


def _in_order(flow: Flow, cuts: Sequence[_Cut]) -> list[_Cut]:
    """Sort the cuts into an order in which all can be met, if there is one.

    A cut can come last if it needs a node that no other cut does, and each of its tensors, apart
    from the model's outputs, has a reader that no cut needs. Taking such a cut away only helps the
    others, so any will do.
    """
    left, ordered = sorted(cuts, key=lambda cut: len(cut.before)), []
    needing = Counter(node for cut in cuts for node in cut.before)

    def can_be_last(cut: _Cut) -> bool:
        inner = (n for n in cut.names if n in flow.producer and n not in flow.declared_outputs)
        return any(needing[node] == 1 for node in cut.before) and not any(
            all(needing[reader] for reader in flow.readers.get(name, ())) for name in inner
        )

    while left:
        last = next((k for k in reversed(range(len(left))) if can_be_last(left[k])), -1)
        ordered.append(left.pop(last))
        needing.subtract(ordered[-1].before)
    return ordered[::-1]


def _refuse_unknown(flow: Flow, name: str) -> NoReturn:
    """Raise InputError for a name that the main graph lacks, with advice on what to name."""
    for task in sorted(flow.control_flow):
        if any(name == node.name or name in node.output for node in all_nodes([flow.nodes[task]])):
            raise InputError(
                f"cannot cut at {name!r}: it lies within {flow.label(task)}, in a subgraph that "
                f"stays whole. Cut at {flow.writes[task][0]!r} instead."
            )
    near = suggest(name, flow.producer) or suggest(name, (node.name for node in flow.nodes))
    raise InputError(f"{flow.model.name!r} has no tensor, node or scope {name!r}.{near} {_hint()}")


def _parts(
    analysis: Analysis, order: Sequence[int], cuts: Sequence[_Cut], twigs_stay: bool
) -> dict[int, int]:
    """Return the part of each task.

    A part holds what its cut needs. Dead nodes, readers of shapes and, with `twigs_stay`, twigs go
    in the first part that has all that they read. A live one that reads a named tensor still comes
    after that tensor's cut.
    """
    flow, trunk = analysis.flow, analysis.trunk
    leading = {name: k + 1 for k, cut in enumerate(cuts) for name in cut.leading}
    part_of: dict[int, int] = {}
    for task in order:
        part = next((k for k, cut in enumerate(cuts) if task in cut.before), len(cuts))
        is_twig = (
            twigs_stay and part == len(cuts) and task in trunk.tasks and task not in trunk.core
        )
        measures = flow.ops[task] in SHAPE_READERS and leading.keys().isdisjoint(flow.reads[task])
        if task not in flow.live or (flow.sources[task] and (is_twig or measures)):
            earliest = max((part_of[source] for source in flow.sources[task]), default=0)
            after_ends = [leading.get(name, 0) for name in flow.reads[task] if task in flow.live]
            part = min(part, max([earliest, *after_ends]))
        part_of[task] = part
    return part_of


def _check(
    flow: Flow, cut: _Cut, part: int, part_of: dict[int, int], groups: list[list[int]]
) -> None:
    """Raise InputError if a named tensor does not cross its cut, or a part computes nothing."""
    names = cut.names
    for name in (name for name in names if name in flow.producer):
        ends_a_head = name in flow.declared_outputs and groups[-1]
        read_later = any(part_of[reader] > part for reader in flow.readers.get(name, ()))
        if not (ends_a_head or read_later):
            if flow.live.intersection(flow.readers.get(name, ())) - cut.before:
                raise InputError(
                    f"cannot cut at {name!r}: another cut, which cannot come after this one, needs "
                    "all that reads it. Name cuts that do not cross each other."
                )
            several = worded(
                "A list within `cut_points` is one cut.", "Repeat --cut to ask for several cuts."
            )
            advice = several if len(names) > 1 else _hint()
            raise InputError(f"cannot cut at {name!r}: no node after the cut reads it. {advice}")
    if not all(flow.live.intersection(tasks) for tasks in groups[part : part + 2]):
        raise InputError(
            f"the cut at {', '.join(map(repr, names))} leaves a part with nothing to compute. "
            "Name each cut once, and none at the model's end."
        )


def _hint() -> str:
    return f"`{worded('inspect_model', 'onnxsplit inspect')}` lists the cut points."
