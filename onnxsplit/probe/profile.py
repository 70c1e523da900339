"""Measuring how long each node takes with onnxruntime's profiler, and saving those times."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..folder.publish import whole_file
from ..graph.flow import Flow
from ..ort.devices import Device

_FORMAT = "onnxsplit-profile"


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
