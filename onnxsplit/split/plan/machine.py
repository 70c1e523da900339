"""Fitting a plan to this machine: to its GPUs, by the memory that is free on each now."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from onnx import TensorProto

from ...arguments import option, worded
from ...errors import InfeasibleError, InputError
from ...model.files.model import weight_type
from ...ort.devices import DeviceSpec, count_gpus, cuda_works, free_on_gpu, is_a_cpu, parse_device
from ...units import format_size, plural
from ..cuts.analysis import Analysis
from ..cuts.memory import CUDA_CONTEXT
from ..probe.host_memory import check_free, free_memory, loaded_size
from .candidate import Candidate
from .choose import assumptions
from .goal import Goal

Planner = Callable[[Goal], Candidate]

_SHARE_OF_A_CPU = 1e-6
"""A CPU's share of the load beside other devices: so small that it gets only what is left."""
_NO_CAP = 2**60


class _Device(NamedTuple):
    """A device that is to run some parts."""

    spec: DeviceSpec
    gpu: int | None = None
    """The number of its GPU, if it is on CUDA."""
    free: int = _NO_CAP


_CPU = _Device("cpu")


def fit_to_machine(plan: Planner, goal: Goal, analysis: Analysis) -> Candidate:
    """Return a plan with a device for each part, or raise InfeasibleError with what is lacking.

    If the caller names no device, GPUs are left out, the fullest first, until there is a plan.
    """
    if goal.machine or not (analysis.is_for_cuda and cuda_works()):
        return _fitted(plan, goal, [_measured(spec) for spec in goal.machine or ["cpu"]])
    gpus = [_measured(f"cuda:{gpu}") for gpu in range(count_gpus())]
    with_room = sum(gpu.free > CUDA_CONTEXT for gpu in gpus)
    most = min(with_room, goal.n_parts or goal.devices or len(analysis.flow.tasks))
    emptiest_first, refusals = sorted(gpus, key=lambda gpu: -gpu.free), []
    for count in range(max(most, 1), 0, -1):
        try:
            return _fitted(plan, goal, [gpu for gpu in gpus if gpu in emptiest_first[:count]])
        except InfeasibleError as error:
            refusals.append(error)
    raise refusals[0]


def _measured(spec: DeviceSpec) -> _Device:
    device = parse_device(spec)
    return (
        _Device(spec, device.index, free_on_gpu(device))
        if device.memory == "cuda"
        else _Device(spec)
    )


def _fitted(plan: Planner, goal: Goal, devices: Sequence[_Device]) -> Candidate:
    """Return a plan in which each of the devices has a part."""
    if goal.is_for_an_accelerator:
        chosen, places = _around_the_cpu(plan, goal, devices)
    elif goal.n_parts is None and (goal.max_memory or goal.max_size) and len(devices) == 1:
        chosen = plan(goal)  # the caller's cap decides how many parts share the device
        places = list(devices) * len(chosen.partition.spans)
    else:
        places = _dealt(devices, goal.n_parts or goal.devices or len(devices))
        chosen = _by_free_memory(plan, goal, places)
    places = places[: len(chosen.partition.spans)]
    if lacking := _lacking(chosen, places):
        raise _refusal(chosen.analysis, lacking, places)
    return replace(
        chosen,
        goal=replace(chosen.goal, speeds=goal.speeds, machine=tuple(each.spec for each in places)),
        maps_weights=_must_map_weights(chosen, places),
        notes=(*chosen.notes, f"The parts are for {', '.join(map(_described, places))}."),
    )


def _dealt(devices: Sequence[_Device], parts: int) -> list[_Device]:
    """Return each part's device. Neighbours may have to share one."""
    if parts < len(devices):
        raise InputError(
            f"{plural(len(devices), 'device')} given for {plural(parts, 'part')}. Give one for "
            "each part, or fewer for them to share."
        )
    return [devices[part * len(devices) // parts] for part in range(parts)]


def _by_free_memory(plan: Planner, goal: Goal, places: Sequence[_Device]) -> Candidate:
    """Plan a part for each of the `places`.

    Sizes follow the free memory, so that every GPU has the same share left for its KV cache.
    """
    if goal.named_cuts is not None:
        return plan(goal)
    sharing = Counter(place.gpu for place in places)
    rooms = [max(place.free - CUDA_CONTEXT, 1) / sharing[place.gpu] for place in places]
    are_gpus = all(place.gpu is not None or is_a_cpu(place.spec) for place in places)
    by_room = are_gpus and goal.balance == "size" and not goal.max_memory
    most = max(
        (room for room, place in zip(rooms, places, strict=True) if place.gpu is not None),
        default=0,
    )
    shares = [
        _SHARE_OF_A_CPU if is_a_cpu(place.spec) else room / most if by_room else 1.0
        for room, place in zip(rooms, places, strict=True)
    ]
    speeds = goal.speeds or (tuple(shares) if len(set(shares)) > 1 else ())
    may_leave_some_out = goal.fill and not goal.machine
    goal = replace(goal, n_parts=None if may_leave_some_out else len(places), speeds=speeds)
    if goal.max_memory:
        return plan(goal)
    uncapped = plan(replace(goal, n_parts=len(places), fill=False))
    if goal.fill or _lacking(uncapped, places):
        with suppress(InfeasibleError):  # the plan without caps shows how much is lacking
            return plan(replace(goal, max_memory=tuple(int(room + CUDA_CONTEXT) for room in rooms)))
    return uncapped


def _around_the_cpu(
    plan: Planner, goal: Goal, devices: Sequence[_Device]
) -> tuple[Candidate, list[_Device]]:
    """Plan around the unsupported operators, in enough parts for each device to get one."""
    accelerators = [device for device in devices if not is_a_cpu(device.spec)] or devices
    while True:
        chosen = plan(goal)
        count = len(chosen.partition.spans)
        placed = [part for part in range(count) if not chosen.partition.forced_by(part)]
        if (goal.n_parts == count and goal.speeds) or not 0 < len(placed) < len(accelerators):
            break
        goal = replace(goal, n_parts=count + len(accelerators) - len(placed))
    dealt = dict(zip(placed, _dealt(accelerators, len(placed)) if placed else (), strict=True))
    return chosen, [dealt.get(part, _CPU) for part in range(count)]


def _lacking(chosen: Candidate, places: Sequence[_Device]) -> float:
    """Return the bytes by which the GPUs' parts exceed their free memory. Each has one context."""
    partition, left = chosen.partition, {place.gpu: place.free - CUDA_CONTEXT for place in places}
    context = CUDA_CONTEXT if chosen.analysis.is_for_cuda else 0
    for place, span in zip(places, partition.spans, strict=True):
        if place.gpu is not None and len(partition.ordering):
            left[place.gpu] -= partition.ordering.memory.between(*span) - context
    return -sum(each for each in left.values() if each < 0)


def _must_map_weights(chosen: Candidate, places: Sequence[_Device]) -> bool:
    """Tell whether the CPU's parts are too large for default sessions, which copy their weights.

    Raise InfeasibleError if they are too large even so: only float32 weights stay in their files.
    """
    model, partition = chosen.analysis.model, chosen.partition
    on_the_cpu = (
        own for own, at in zip(partition.contents, places, strict=True) if is_a_cpu(at.spec)
    )
    held = {item for contents in on_the_cpu for item in contents.items}
    weights = [item for item in model.weights if item in held]
    if loaded_size(replace(model, weights=weights)) <= free_memory():
        return False
    copied = [item for item in weights if weight_type(item.proto) != TensorProto.FLOAT]
    run = worded("run_folder", "onnxsplit run")
    advice = f"Free some, use GPUs, or split the model and run a part at a time with `{run}`."
    check_free(loaded_size(replace(model, weights=copied)), f"{model.name!r} on the CPU", advice)
    return True


def _described(device: _Device) -> str:
    name = parse_device(device.spec).name
    return name if device.gpu is None else f"{name} ({format_size(device.free)} free)"


def _refusal(analysis: Analysis, lacking: float, places: Sequence[_Device]) -> InfeasibleError:
    listed = ", ".join(dict.fromkeys(map(_described, places)))
    more = worded(
        f'name more {option("devices")}, of which a "cpu" takes what is left', "add a GPU"
    )
    return InfeasibleError(
        f"cannot fit {analysis.model.name!r} on {listed}: it needs {format_size(lacking)} more. "
        f"Free that much, or {more}. If one weight is too large for a GPU, pass "
        f"{option('slice', True)}.{assumptions(analysis)}"
    )
