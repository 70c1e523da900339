"""Balancing by time, in a loop that plans, measures the parts and plans again.

The profiler times nodes as written, but parts run fused. So each plan's real parts are timed, the
times of their nodes are scaled to match, and the model is planned again. The most even of the
measured plans wins.
"""

import os
import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..arguments import option
from ..cuts.partition import Partition
from ..errors import InfeasibleError, RunError
from ..folder.publish import check_writable
from ..model.model import Model
from ..model.write import encode_mapped, with_weights_in_files
from ..ort.devices import CPU
from ..ort.feeds import Feeds
from ..ort.library import NO_MEMORY
from ..ort.sessions import InMemoryModel, Settings
from ..ort.stage import Call, Stage
from ..parts.build import build_parts
from ..parts.describe import describe, encode_parts
from ..probe.host_memory import check_free, is_best_run_in_file_order, loaded_size
from ..probe.profile import load_profile, profile_nodes, save_profile
from ..probe.workload import Workload
from ..progress import note, phase
from ..runtime.routing import Router
from ..runtime.timing import time_alternately
from ..units import format_seconds
from .candidate import Candidate
from .loads import heaviest_stage

_ROUNDS, _PROFILED_RUNS = 8, 4
_EVEN_ENOUGH = 1.02
_BYTES_AT_ONCE = 2**30
_SECONDS_A_PART = 0.5


def balance_by_time(candidate: Candidate, workload: Workload) -> Candidate:
    """Plan a candidate again by its nodes' times, from a saved profile or else measured."""
    flow, profile = candidate.analysis.flow, candidate.goal.profile
    if profile and profile.exists():
        note(f"the times are those saved in {str(profile)!r}")
        return candidate.with_costs(load_profile(profile, flow))
    if profile:
        check_writable(profile)
    roles = candidate.analysis.roles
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
        time_parts = partial(_time_parts, model, feeds, workload, settings)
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
    time_parts: Callable[[Candidate], Sequence[float]],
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
            seconds = _corrected(seconds, candidate.partition, times)
            slowest = heaviest_stage(candidate.partition, candidate.goal, times)
            # Relative to the total time, so that a busy spell on the machine cancels out.
            unevenness = slowest * sum(speeds) / sum(times)
            timed[key] = unevenness, replace(candidate, costs=seconds)
            advance(1)
            if unevenness <= _EVEN_ENOUGH:
                break
    return min(timed.values(), key=lambda entry: entry[0])[1]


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
    return _corrected(candidate.costs or (), candidate.partition, times)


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
    resident.update(name for cache in manifest.caches for name in (cache.input, cache.output))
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


def _corrected(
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
