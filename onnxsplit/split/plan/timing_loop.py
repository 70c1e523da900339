"""Balancing by time, from a saved profile or in a loop that plans, measures and plans again.

The profiler times nodes as written, but parts run fused. So each plan's real parts are timed, the
times of their nodes are scaled to match, and the model is planned again. The most even of the
measured plans wins.
"""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ...folder.publish import check_writable, whole_file
from ...model.graph.flow import Flow
from ...ort.devices import Device
from ...progress import note, phase
from ...units import format_seconds
from ..balance.loads import AS_LIGHT
from ..cuts.ordering import Partition
from ..probe.workload import Workload
from .candidate import Candidate
from .goal import heaviest_stage

_FORMAT = "onnxsplit-profile"

TimeParts = Callable[[Candidate], Sequence[float]]
Timer = Callable[[Candidate], AbstractContextManager[tuple[Sequence[float], TimeParts]]]
"""What runs a model for the planner: it gives each node's seconds, and a way to time any parts."""

_ROUNDS = 8


def balance_by_time(candidate: Candidate, timer: Timer) -> Candidate:
    """Plan a candidate again by its nodes' times, from a saved profile or else measured."""
    flow, profile = candidate.analysis.flow, candidate.goal.profile
    if profile and profile.exists():
        note(f"the times are those saved in {str(profile)!r}")
        return candidate.with_costs(load_profile(profile, flow))
    if profile:
        check_writable(profile)
    with timer(candidate) as (seconds, time_parts):
        return correct_until_even(candidate, seconds, time_parts)


def save_new_profile(chosen: Candidate, workload: Workload) -> None:
    """Save the measured times, if the goal names a profile that does not exist yet.

    Call it last, once all else has worked.
    """
    if (profile := chosen.goal.profile) and not profile.exists():
        save_profile(profile, chosen.analysis.flow, chosen.costs or (), workload.device)


def correct_until_even(
    candidate: Candidate,
    seconds: Sequence[float],
    time_parts: TimeParts,
) -> Candidate:
    """Start from each node's profiled `seconds`, and return the most even plan that was timed."""
    timed: dict[object, tuple[float, Candidate]] = {}
    with phase("time the parts", _ROUNDS, "plan") as advance:
        for _ in range(_ROUNDS):
            candidate = candidate.with_costs(seconds)
            if (key := (candidate.partition.ordering, *candidate.partition.positions)) in timed:
                break
            times, speeds = time_parts(candidate), candidate.speeds
            note(f"the parts took {', '.join(map(format_seconds, times))}")
            seconds = scaled_to_match(seconds, candidate.partition, times)
            slowest = heaviest_stage(candidate.partition, candidate.goal, times)
            # Relative to the total time, so that a busy spell on the machine cancels out.
            unevenness = slowest * sum(speeds) / sum(times)
            timed[key] = unevenness, replace(candidate, costs=seconds)
            advance(1)
            if unevenness <= AS_LIGHT:
                break
    return min(timed.values(), key=lambda entry: entry[0])[1]


def scaled_to_match(
    seconds: Sequence[float], partition: Partition, times: Sequence[float]
) -> list[float]:
    """Scale the seconds of each part's tasks, so that they add up to the part's measured time."""
    corrected = list(seconds)
    for contents, measured in zip(partition.contents, times, strict=True):
        predicted = sum(seconds[task] for task in contents.tasks)
        for task in contents.tasks:
            fraction = seconds[task] / predicted if predicted else 1 / len(contents.tasks)
            corrected[task] = fraction * measured
    return corrected


def save_profile(path: Path, flow: Flow, seconds: Sequence[float], device: Device) -> None:
    """Write the tasks' seconds to a JSON file, each under the name of the task's first output."""
    timed = {flow.writes[task][0]: seconds[task] for task in flow.tasks if flow.writes[task]}
    profile = {"format": _FORMAT, "format_version": 1, "device": device.name, "seconds": timed}
    with whole_file(path) as file:
        file.write((json.dumps(profile, indent=1) + "\n").encode())


def load_profile(path: Path, flow: Flow) -> list[float]:
    """Return each node's seconds from a saved profile.

    Raise InputError if the file is not a profile, or has no time for some task.
    """
    try:
        profile = json.loads(path.read_bytes())
        if (profile["format"], profile["format_version"]) != (_FORMAT, 1):
            raise ValueError
        timed = {name: float(seconds) for name, seconds in profile["seconds"].items()}
        if not all(0 <= seconds < math.inf for seconds in timed.values()):
            raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{str(path)!r} is not a profile that this onnxsplit wrote. "
            "Name a file that does not exist yet, and one will be measured and saved."
        ) from error
    seconds = [0.0] * len(flow.nodes)
    for task in (task for task in flow.tasks if flow.writes[task]):
        if flow.writes[task][0] not in timed:
            raise InputError(
                f"the profile {str(path)!r} has no time for {flow.label(task)}: it comes from "
                "another model or other rewrites. Name a new file to measure again."
            )
        seconds[task] = timed[flow.writes[task][0]]
    return seconds
