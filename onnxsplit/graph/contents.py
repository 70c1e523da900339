"""What each part holds, reads and emits, once every task has been given to a part.

Nothing is chosen here. A value crosses a cut just if it is made before it and needed after it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..model.model import Item
from .flow import Flow
from .task_constants import TaskConstants

_CALLER = -1
"""Stands for a part as the origin of the model's inputs. Any part can be fed those directly."""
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
    """Return the contents of the parts whose tasks are the `groups`.

    With `relay`, a value passes through every part between its origin and its readers. `named` has
    the tensors that the caller asked for at each cut, and `depth` how far along the trunk each task
    is. Those two only decide the order within a boundary.
    """
    items = [task_constants.items_of(tasks) for tasks in groups]
    items[-1].update(task_constants.leftovers)
    origin = _origins(flow, groups)
    returned = _returned(flow, origin, len(groups), relay)
    needs = _needs(flow, groups, origin, returned, relay)
    if relay:  # only the first part is fed by the caller
        origin |= dict.fromkeys([*flow.inputs, *_relay_defaults(flow, items, needs)], 0)
    input_index = {name: index for index, name in enumerate(flow.declared_inputs)}

    def prominence(cut: int, name: str) -> tuple[object, ...]:
        """Rank the values that cross a cut. The highest is the boundary's main tensor."""
        asked = list(named[cut]) if cut < len(named) else []
        return (
            len(asked) - asked.index(name) if name in asked else 0,
            origin[name] == cut,  # made just before the cut
            name in needs[cut + 1],  # read just after it
            depth.get(flow.producer[name], (0, 0)) if name in flow.producer else (0, 0),
            -input_index.get(name, 0),
        )

    parts: list[PartContents] = []
    for part, crossing in enumerate(_crossings(origin, needs)):
        boundary = sorted(sorted(crossing), key=partial(prominence, part), reverse=True)
        arriving = parts[-1].boundary if parts else []
        from_parts = [name for name in arriving if relay or name in needs[part]]
        from_caller = sorted(needs[part].difference(from_parts), key=input_index.__getitem__)
        emitted = [name for name in boundary if relay or origin[name] == part]
        outputs = list(dict.fromkeys(emitted + returned[part]))
        parts.append(
            PartContents(groups[part], items[part], from_parts + from_caller, outputs, boundary)
        )
    return parts


def _origins(flow: Flow, groups: Sequence[Sequence[int]]) -> dict[str, int]:
    """Return the part that makes each value. A constant has no origin: its readers each hold it."""
    origin = dict.fromkeys(flow.inputs, _CALLER)
    for part, tasks in enumerate(groups):
        origin.update((name, part) for task in tasks for name in flow.writes[task])
    return origin


def _returned(flow: Flow, origin: Mapping[str, int], n_parts: int, relay: bool) -> list[list[str]]:
    """Return the model's outputs that each part gives back to the caller.

    That is the part which makes an output. The last part gives those that none makes, and with
    `relay` all of them.
    """
    returned: list[list[str]] = [[] for _ in range(n_parts)]
    for name in flow.declared_outputs:
        maker = origin.get(name, _CALLER)
        returned[-1 if relay or maker == _CALLER else maker].append(name)
    return returned


def _needs(
    flow: Flow,
    groups: Sequence[Sequence[int]],
    origin: Mapping[str, int],
    returned: Sequence[Sequence[str]],
    relay: bool,
) -> list[set[str]]:
    """Return the values that each part reads or gives back, and that come from elsewhere."""
    needs = []
    for part, tasks in enumerate(groups):
        used = {name for task in tasks for name in flow.reads[task]}.union(returned[part])
        needs.append({name for name in used if origin.get(name, part) != part})
    # An input that nothing reads is still required, so the first part takes it.
    needs[0].update(flow.inputs if relay else set(flow.inputs).difference(*needs))
    return needs


def _crossings(origin: Mapping[str, int], needs: Sequence[set[str]]) -> list[list[str]]:
    """Return the values that cross the cut after each part, on the way to their last reader."""
    last_reader = {name: part for part, names in enumerate(needs) for name in names}
    crossing: list[list[str]] = [[] for _ in needs]
    for name, last in last_reader.items():
        if origin[name] != _CALLER:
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
