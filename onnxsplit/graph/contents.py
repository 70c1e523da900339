"""From an assignment of tasks to parts, what each part holds, reads and emits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..model.model import Item
from .flow import Flow
from .task_constants import TaskConstants

_MODEL = -1
_MOST_RELAYED_DEFAULTS = 0.1  # as a fraction of the model's bytes


@dataclass(frozen=True)
class PartContents:
    """What one part holds, reads and emits."""

    tasks: Sequence[int]
    items: set[Item[Any]]
    """Its nodes, weights and functions."""
    inputs: list[str]
    outputs: list[str]
    boundary: list[str]
    """The values that cross the cut after it, the main one first."""


def part_contents(
    flow: Flow,
    task_constants: TaskConstants,
    groups: Sequence[Sequence[int]],
    depth: Mapping[int, tuple[int, int]],
    relay: bool,
    named: Sequence[Sequence[str]],
) -> list[PartContents]:
    """Derive the boundaries from uses. A boundary leads with its `named` or its deepest tensor."""
    items = [task_constants.items_of(tasks) for tasks in groups]
    items[-1].update(task_constants.leftovers)
    origin = dict.fromkeys(flow.inputs, _MODEL)
    origin |= {name: k for k, tasks in enumerate(groups) for s in tasks for name in flow.writes[s]}
    needs = [
        {name for task in tasks for name in flow.reads[task] if origin.get(name, k) != k}
        for k, tasks in enumerate(groups)
    ]
    last = len(groups) - 1
    returned: list[list[str]] = [[] for _ in groups]
    for name in flow.declared_outputs:
        made_in = origin.get(name, last)
        emitter = last if relay or made_in == _MODEL else made_in
        returned[emitter].append(name)
        needs[emitter].update([name] if made_in != emitter else [])
    # Inputs that nothing reads are still required.
    needs[0].update(flow.inputs if relay else set(flow.inputs).difference(*needs))
    if relay:
        origin |= dict.fromkeys([*flow.inputs, *_relay_defaults(flow, items, needs)], 0)

    place = {name: index for index, name in enumerate(flow.declared_inputs)}
    parts: list[PartContents] = []
    for k, crossing in enumerate(_crossings(origin, needs)):

        def prominence(name: str, k: int = k) -> tuple[object, ...]:
            chosen = k < len(named) and name in named[k] and len(named[k]) - named[k].index(name)
            deep = depth.get(flow.producer.get(name, _MODEL), (0, 0))
            return chosen, origin[name] == k, name in needs[k + 1], deep, -place.get(name, 0)

        boundary = sorted(sorted(crossing), key=prominence, reverse=True)
        incoming = [n for n in (parts[-1].boundary if k else []) if relay or n in needs[k]]
        inputs = incoming + sorted(needs[k].difference(incoming), key=place.__getitem__)
        outputs = [name for name in boundary if relay or origin[name] == k] + returned[k]
        parts.append(
            PartContents(groups[k], items[k], inputs, list(dict.fromkeys(outputs)), boundary)
        )
    return parts


def _crossings(origin: Mapping[str, int], needs: Sequence[set[str]]) -> list[list[str]]:
    last_need = {name: k for k, names in enumerate(needs) for name in names}
    crossing: list[list[str]] = [[] for _ in needs]
    for name, last in last_need.items():
        if origin[name] != _MODEL:
            for cut in range(origin[name], last):
                crossing[cut].append(name)
    return crossing


def _relay_defaults(flow: Flow, items: list[set[Item[Any]]], needs: list[set[str]]) -> set[str]:
    """Move overridable weights to the first part, which alone sees the feeds, and return them.

    Some exporters list every weight as an input. Those stay with their readers, or there would be
    nothing left to split.
    """
    total = sum(flow.weights[name].size for name in flow.overridable)
    if total > _MOST_RELAYED_DEFAULTS * flow.model.size:
        return set()
    for name in flow.overridable:
        weight = flow.weights[name]
        for held, needed in zip(items[1:], needs[1:], strict=True):
            if weight in held:
                held.remove(weight)
                needed.add(name)
        items[0].add(weight)
    return flow.overridable
