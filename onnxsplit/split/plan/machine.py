"""Fitting a plan to this machine: to its GPUs, by the memory that is free on each now."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, starmap
from typing import NamedTuple

from onnx import TensorProto

from ...arguments import option, worded
from ...errors import InfeasibleError, InputError
from ...model.files.model import weight_type
from ...ort.devices import DeviceSpec, count_gpus, cuda_works, free_on_gpu, is_a_cpu, parse_device
from ...units import format_size, plural
from ..balance.balancer import Limit, best_cuts
from ..balance.loads import Load
from ..cuts.memory import CUDA_CONTEXT
from ..probe.host_memory import check_free, free_memory, loaded_size
from .candidate import Candidate
from .choose import assumptions
from .goal import Goal

Planner = Callable[[Goal], Candidate]

_SHARE_OF_A_CPU = 1e-6
"""A CPU's share of the load beside other devices: so small that it gets only what is left."""
_NO_CAP = 2**60
_MOST_MORE_PARTS = 8
"""For each device, the parts that may be added to those that unsupported operators make."""


class _Device(NamedTuple):
    """A device that is to run some parts."""

    spec: DeviceSpec
    gpu: int | None = None
    """The number of its GPU, if it is on CUDA."""
    free: int = _NO_CAP


_CPU = _Device("cpu")


class _NoRoom(InfeasibleError):
    """The refusal of a plan whose parts need more memory than is free."""


def fit_to_machine(plan: Planner, goal: Goal) -> Candidate:
    """Return a plan with a device for each part, or raise InfeasibleError with what is lacking.

    If the caller names no device, GPUs are left out, the fullest first, until there is a plan.
    """
    if goal.machine or not cuda_works():
        named = [_measured(spec) for spec in goal.machine or ["cpu"]]
        return _fitted(plan, goal, named, named)
    gpus = [_measured(f"cuda:{gpu}") for gpu in range(count_gpus())]
    with_room = sum(gpu.free > CUDA_CONTEXT for gpu in gpus)
    most = min(with_room, goal.n_parts or goal.devices or with_room)
    emptiest_first, refusals = sorted(gpus, key=lambda gpu: -gpu.free), []
    for count in range(max(most, 1), 0, -1):
        try:
            return _fitted(plan, goal, [gpu for gpu in gpus if gpu in emptiest_first[:count]], gpus)
        except InfeasibleError as error:
            refusals.append(error)
    raise next((error for error in refusals if isinstance(error, _NoRoom)), refusals[-1])


def _measured(spec: DeviceSpec) -> _Device:
    if (device := parse_device(spec)).memory != "cuda":
        return _Device(spec)
    return _Device(spec, device.index, free_on_gpu(device))


def _fitted(
    plan: Planner, goal: Goal, devices: Sequence[_Device], looked_at: Sequence[_Device]
) -> Candidate:
    """Return a plan in which each of the `devices` has a part."""
    if goal.is_for_an_accelerator:
        chosen, places = _around_unsupported(plan, goal, devices)
    else:
        count = goal.n_parts or goal.devices
        if count is None and (goal.max_memory or goal.max_size):
            count = max(len(plan(goal).partition.spans), len(devices))
        places = _shared(devices, count or len(devices))
        chosen = _by_free_memory(plan, goal, places)
    places = places[: len(chosen.partition.spans)]
    if lacking := _lacking(chosen, places):
        raise _refusal(chosen, lacking, looked_at)
    return replace(
        chosen,
        goal=replace(chosen.goal, speeds=goal.speeds, machine=tuple(each.spec for each in places)),
        maps_weights=_must_map_weights(chosen, places),
        notes=(*chosen.notes, f"The parts are for {', '.join(map(_described, places))}."),
    )


def _shared(devices: Sequence[_Device], parts: int) -> list[_Device]:
    """Return each part's device. Neighbours may have to share one."""
    if parts < len(devices):
        raise InputError(
            f"{plural(len(devices), 'device')} given for {plural(parts, 'part')}. Give one for "
            "each part, or fewer for them to share."
        )
    return [devices[part * len(devices) // parts] for part in range(parts)]


def _rooms(places: Sequence[_Device]) -> list[float]:
    """Return the bytes for each place, beside its GPU's context. Places on one GPU share it."""
    sharing = Counter(place.gpu for place in places)
    return [max(place.free - CUDA_CONTEXT, 1) / sharing[place.gpu] for place in places]


def _shares(places: Sequence[_Device], by_room: bool) -> tuple[float, ...]:
    """Return each place's share of the load. With `by_room`, a GPU's follows its free memory."""
    rooms = list(zip(places, _rooms(places), strict=True))
    most = max((room for place, room in rooms if place.gpu is not None), default=0)

    def share(place: _Device, room: float) -> float:
        if is_a_cpu(place.spec):
            return _SHARE_OF_A_CPU
        return room / most if by_room and place.gpu is not None else 1.0

    return tuple(starmap(share, rooms))


def _by_free_memory(plan: Planner, goal: Goal, places: Sequence[_Device]) -> Candidate:
    """Plan a part for each of the `places`.

    Sizes follow the free memory, so that every GPU has the same share left for its KV cache.
    """
    has_a_gpu = any(place.gpu is not None for place in places)
    # On a machine with GPUs every part's estimate has a context, which a CPU does not need.
    context = [CUDA_CONTEXT * (has_a_gpu and is_a_cpu(place.spec)) for place in places]
    given = tuple(
        int(cap + more) for cap, more in zip(goal.memory_for(len(places)), context, strict=False)
    )
    goal = replace(goal, max_memory=given)
    if goal.named_cuts is not None:
        return plan(goal)
    shares = _shares(places, by_room=goal.balance == "size")
    speeds = goal.speeds or (shares if len(set(shares)) > 1 else ())
    even = replace(goal, n_parts=len(places), speeds=speeds, fill=False)
    fills = goal.fill and not (has_a_gpu and any(is_a_cpu(place.spec) for place in places[:-1]))
    chosen = plan(even)
    if fills or _lacking(chosen, places):
        free = [int(room + CUDA_CONTEXT) for room in _rooms(places)]
        capped = replace(even, max_memory=tuple(map(min, given or free, free)), fill=fills)
        with suppress(InfeasibleError):  # the plan without those caps shows how much is lacking
            return plan(replace(capped, n_parts=None) if fills and not goal.machine else capped)
    return chosen


def _around_unsupported(
    plan: Planner, goal: Goal, devices: Sequence[_Device]
) -> tuple[Candidate, list[_Device]]:
    """Plan around the unsupported operators, in more parts until those can be dealt out.

    A CPU has the parts that the accelerators cannot run, and if it is named, those that do not fit.
    """
    accelerators = [device for device in devices if not is_a_cpu(device.spec)] or list(devices)
    chosen = plan(goal)
    count = len(chosen.partition.spans)
    most = goal.n_parts or goal.devices or goal.max_parts or count + _MOST_MORE_PARTS * len(devices)
    while not (places := _dealt(chosen, accelerators) or _dealt(chosen, devices)) and count < most:
        count = min(count + max(count // 4, 1), most)
        try:
            chosen = plan(replace(goal, n_parts=count))
        except InfeasibleError:
            break
    if not (places := places or _dealt(chosen, accelerators, must_fit=False)):
        raise InfeasibleError(
            f"{chosen.analysis.model.name!r} has fewer parts for an accelerator than the "
            f"{len(accelerators)} devices. Name fewer, or allow more parts."
        )
    return chosen, places


def _dealt(chosen: Candidate, devices: Sequence[_Device], must_fit: bool = True) -> list[_Device]:
    """Give each device some neighbouring parts, by its free memory. Return [] if that fails."""
    needs, partition = _needs(chosen), chosen.partition
    placed = [part for part in range(len(needs)) if not partition.forced_by(part)]
    places = [_CPU] * len(needs)
    if placed:
        load = Load.of([needs[part] for part in placed])
        limits = [Limit(load, _rooms(devices))] * must_fit
        shares, penalties = _shares(devices, by_room=True), [0] * (len(placed) + 1)
        if len(placed) < len(devices) or not (cuts := best_cuts(load, shares, limits, penalties)):
            return []
        for device, (start, stop) in zip(devices, pairwise(cuts), strict=True):
            for part in placed[start:stop]:
                places[part] = device
    return places


def _needs(chosen: Candidate) -> list[float]:
    """Return each part's estimated memory, less the context, of which each GPU has only one."""
    ordering, context = chosen.partition.ordering, CUDA_CONTEXT * chosen.analysis.is_for_cuda
    spans = chosen.partition.spans
    return [ordering.memory.between(*span) - context if len(ordering) else 0 for span in spans]


def _lacking(chosen: Candidate, places: Sequence[_Device]) -> float:
    """Return the bytes by which the parts exceed the free memory of their GPUs."""
    left = {place.gpu: place.free - CUDA_CONTEXT for place in places}
    for place, need in zip(places, _needs(chosen), strict=True):
        left[place.gpu] -= need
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


def _refusal(chosen: Candidate, lacking: float, devices: Sequence[_Device]) -> _NoRoom:
    goal, analysis, remedies = chosen.goal, chosen.analysis, ["Free that much"]
    if goal.named_cuts is not None:
        remedies.append(f"move the {option('cut_points')}")
    elif not any(is_a_cpu(device.spec) for device in devices):
        cpu = f'name more {option("devices")}, of which a "cpu" takes what is left'
        remedies.append(worded(cpu, "add a GPU"))
    if goal.named_cuts is None and not goal.slice:
        remedies.append(f"pass {option('slice', True)} if one weight is too large for a GPU")
    return _NoRoom(
        f"cannot fit {analysis.model.name!r} on {', '.join(map(_described, devices))}: it needs "
        f"{format_size(lacking)} more. {', or '.join(remedies)}.{assumptions(analysis)}"
    )
