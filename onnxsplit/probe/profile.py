"""Measuring how long each node takes with onnxruntime's profiler, and saving those times."""

import json
import math
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import InputError
from ..folder.publish import whole_file
from ..graph.flow import Flow
from ..model.model import Model, copy_of
from ..model.read import make_item
from ..model.write import encode_mapped
from ..ort.devices import Device
from ..ort.sessions import InMemoryModel

_FORMAT = "onnxsplit-profile"
_PREFIX = "onnxsplit_task_"


def profile_nodes(
    model: Model, tasks: Iterable[int], trace: Callable[[InMemoryModel, Path], Path]
) -> list[float]:
    """Return each node's median seconds, with 0 for a node that is not among the `tasks`.

    `trace` runs a model, writes its profile in the given folder, and returns the file's path.
    """
    nodes = list(model.nodes)
    for task in tasks:
        node = copy_of(nodes[task].proto)
        node.name = f"{_PREFIX}{task}"
        nodes[task] = make_item(node, model.store)
    named = encode_mapped(replace(model, nodes=nodes))
    with tempfile.TemporaryDirectory() as scratch:
        events = json.loads(trace(named, Path(scratch)).read_bytes())
    microseconds = defaultdict(list)
    for event in events:
        name = event["name"].removesuffix("_kernel_time")
        if name != event["name"] and name.removeprefix(_PREFIX).isdecimal():
            microseconds[int(name.removeprefix(_PREFIX))].append(event["dur"])
    seconds = [0.0] * len(nodes)
    for task, times in microseconds.items():
        seconds[task] = statistics.median_low(times) * 1e-6
    return seconds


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
