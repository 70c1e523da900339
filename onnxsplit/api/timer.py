"""Timing a model's nodes and parts for the planner, which itself runs nothing."""

import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..arguments import option
from ..errors import InfeasibleError, RunError
from ..model.files.model import Model, copy_of
from ..model.files.read import make_item
from ..model.files.write import encode_mapped, with_weights_in_files
from ..ort.devices import CPU
from ..ort.feeds import Feeds
from ..ort.library import NO_MEMORY
from ..ort.sessions import InMemoryModel, Settings
from ..ort.stage import Call, Stage
from ..progress import phase
from ..run.chain import Router
from ..split.parts.writer import build_parts, describe, encode_parts
from ..split.plan.candidate import Candidate
from ..split.plan.timing_loop import TimeParts, scaled_to_match
from ..split.probe.host_memory import check_free, is_best_run_in_file_order, loaded_size
from ..split.probe.workload import Workload

LEAST_RUNS = 5

_PREFIX = "onnxsplit_task_"
_PROFILED_RUNS = 4
_BYTES_AT_ONCE = 2**30
_SECONDS_A_PART = 0.5


def time_alternately(calls: Sequence[Callable[[], object]], seconds: float) -> list[list[float]]:
    """Time the calls repeatedly for about `seconds`, and return the times of each.

    They alternate, after one warm-up each, so that a slow spell affects them alike.
    """
    times: list[list[float]] = [[] for _ in calls]
    for call in calls:
        call()
    deadline = time.perf_counter() + seconds
    while len(times[0]) < LEAST_RUNS or time.perf_counter() < deadline:
        for call, taken in zip(calls, times, strict=True):
            began = time.perf_counter()
            call()
            taken.append(time.perf_counter() - began)
    return times


@contextmanager
def timer(workload: Workload, candidate: Candidate) -> Iterator[tuple[Sequence[float], TimeParts]]:
    """Yield a first estimate of each node's seconds, and a function that times a plan's parts."""
    flow, roles = candidate.analysis.flow, candidate.analysis.roles
    threads = max((os.cpu_count() or 1) // len(candidate.partition.spans), 1)
    sessions = len(candidate.partition.spans) if workload.device.is_cpu else 0
    settings = Settings(threads=threads, custom_ops=workload.custom_ops)
    with tempfile.TemporaryDirectory(prefix="onnxsplit-", ignore_cleanup_errors=True) as scratch:
        model = with_weights_in_files(flow.model, Path(scratch))
        with phase("profile"):
            first_estimate = _profiled if workload.device.is_cpu else _from_flops
            feeds, seconds = workload.sampler(flow, roles, sessions).first_accepted(
                partial(first_estimate, candidate, model, workload, settings)
            )
        yield seconds, partial(_time_parts, model, feeds, workload, settings)


def _profiled(
    candidate: Candidate, model: Model, workload: Workload, settings: Settings, feeds: Feeds
) -> Sequence[float]:
    flow = candidate.analysis.flow
    settings = replace(settings, in_file_order=is_best_run_in_file_order(flow))
    return profile_nodes(model, flow.tasks, partial(_trace, feeds, workload, settings))


def _from_flops(
    candidate: Candidate, model: Model, workload: Workload, settings: Settings, feeds: Feeds
) -> Sequence[float]:
    """Estimate each node's seconds by timing the parts, and sharing each time out by FLOPs.

    On a GPU the profiler times only the launches, and the whole model may not fit.
    """
    try:
        times = _time_parts(model, feeds, workload, settings, candidate)
    except RunError as error:
        if NO_MEMORY not in str(error):
            raise
        raise InfeasibleError(
            f"a part of even FLOPs does not fit: {error}. Give the device's memory with "
            f"{option('max_memory')}."
        ) from error
    return scaled_to_match(candidate.costs or (), candidate.partition, times)


def _trace(
    feeds: Feeds, workload: Workload, settings: Settings, model: InMemoryModel, folder: Path
) -> Path:
    """Run a model under onnxruntime's profiler, and return the path of the trace.

    Optimisations are off, since only then do the profiler's names match the model's.
    """
    settings = replace(settings, exact=True, profile_prefix=str(folder / "profile"))
    with closing(Stage(model, "the model", workload.device, settings)) as stage:
        try:
            for _ in range(_PROFILED_RUNS):
                stage.run(feeds)
        finally:
            trace = Path(stage.ask("end_profiling"))  # Windows cannot remove it while it is open
        return trace


def _time_parts(
    whole: Model, feeds: Feeds, workload: Workload, settings: Settings, candidate: Candidate
) -> list[float]:
    """Build the candidate's parts, and return the median seconds that each takes.

    On the CPU, as many parts as memory allows are timed in turn, so that a busy spell slows them
    alike. On another device, one part is loaded at a time.
    """
    parts = build_parts(candidate.partition)
    manifest = describe(candidate.partition, parts, encode_parts(parts, "auto"), ())
    router = Router(manifest)
    # What a pipeline leaves on the devices is not copied to or from the host here either.
    resident = {name for contents in candidate.partition.contents for name in contents.boundary}
    resident.update(
        name for role in candidate.analysis.roles.carried for name in (role.name, role.output or "")
    )
    request = router.request(None, feeds)
    at_once = max(_BYTES_AT_ONCE // max(part.model.size or 1 for part in parts), 1)
    at_once = at_once if workload.device.is_cpu else 1
    times: list[float] = []
    for first in range(0, len(parts), at_once):
        with ExitStack() as stages:
            calls = []
            for index, part in enumerate(parts[first : first + at_once], first):
                mapped = replace(part.model, store=whole.store, data_files=whole.data_files)
                if workload.device.is_cpu:
                    check_free(loaded_size(part.model), f"timing part {index}")
                stage = Stage(
                    encode_mapped(mapped),
                    f"part {index}",
                    CPU if manifest.parts[index].cpu_only else workload.device,
                    manifest.parts[index].settings(settings),
                    manifest.parts[index].shape_only_inputs,
                )
                stages.callback(stage.close)
                inputs = router.inputs(index, request)
                inputs |= {name: stage.upload(inputs[name]) for name in resident & inputs.keys()}
                calls.append(partial(stage.run, inputs, Call(stay=resident)))
                router.advance(index, request, stage.run_to_host)
            times += map(statistics.median, time_alternately(calls, _SECONDS_A_PART * len(calls)))
            del calls, inputs
    return times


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
