"""Plan, measure, plan: balancing by time.

The profiler times nodes as written, but parts run fused. So each plan's real parts are timed, the
nodes of each are scaled to match, and the model is planned again. The best measured plan wins.
"""

import os
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from .devices import InMemoryModel, Settings
from .draft import Draft
from .errors import InputError
from .feeds import Feeds
from .model.write import encode_mapped
from .parts.build import build_parts
from .plan.planner import Layout
from .probe.profile import load_profile, profile_nodes, save_profile
from .progress import note, phase
from .runtime.stage import Stage
from .runtime.timing import time_in_turn
from .units import format_seconds
from .workload import Workload

_ROUNDS, _PROFILED_RUNS = 8, 4
_EVEN_ENOUGH = 1.02
_BYTES_AT_ONCE = 2**30
_SECONDS_A_PART = 0.5


def tune(draft: Draft, workload: Workload, profile: Path | None) -> Layout:
    flow = draft.analysis.flow
    if profile and profile.exists():
        return draft.lay_out(load_profile(profile, flow))
    if profile and not profile.parent.is_dir():
        raise InputError(f"cannot save {str(profile)!r}: its folder does not exist. Create it.")
    threads = max((os.cpu_count() or 1) // len(draft.layout.shares), 1)
    settings = Settings(threads=threads, custom_ops=workload.custom_ops)
    with phase("profile"):
        feeds, seconds = workload.first_accepted(
            flow, lambda feeds: profile_nodes(flow, partial(_trace, feeds, workload, settings))
        )
    measured: dict[object, tuple[float, Layout]] = {}
    with phase("time the parts", _ROUNDS, "plan") as advance:
        for _ in range(_ROUNDS):
            layout = draft.lay_out(seconds)
            if (key := (layout.choice.line, *layout.choice.cuts)) in measured:
                break
            times = _time_parts(layout, feeds, workload, settings)
            note(f"the parts took {', '.join(map(format_seconds, times))}")
            seconds = _corrected(seconds, layout, times)
            speeds = draft.goal.speeds_for(len(times))
            slowest = max(time / speed for time, speed in zip(times, speeds, strict=True))
            # As a share of the total, which a busy spell on the machine does not change.
            unevenness = slowest * sum(speeds) / sum(times)
            measured[key] = unevenness, replace(layout, costs=seconds)
            advance(1)
            if unevenness <= _EVEN_ENOUGH:
                break
    best = min(measured.values(), key=lambda entry: entry[0])[1]
    if profile:
        save_profile(profile, flow, best.costs or (), workload.device)
    return best


def _trace(
    feeds: Feeds, workload: Workload, settings: Settings, model: InMemoryModel, folder: Path
) -> Path:
    """The profiler's names match the model's only with optimisations off."""
    settings = replace(settings, exact=True, profile_prefix=str(folder / "profile"))
    with closing(Stage(model, "the model", workload.device, settings)) as stage:
        for _ in range(_PROFILED_RUNS):
            stage.run(feeds)
        return stage.end_profiling()


def _time_parts(
    layout: Layout, feeds: Feeds, workload: Workload, settings: Settings
) -> list[float]:
    """Time the parts in turn, so that a busy spell slows them alike, as far as memory allows."""
    parts = build_parts(layout.analysis, layout.shares)
    at_once = max(_BYTES_AT_ONCE // max(part.model.size or 1 for part in parts), 1)
    values = dict(feeds)
    times: list[float] = []
    for first in range(0, len(parts), at_once):
        with ExitStack() as stages:
            calls = []
            for index, part in enumerate(parts[first : first + at_once], first):
                source = InMemoryModel(*encode_mapped(part.model))
                stage = Stage(source, f"part {index}", workload.device, settings)
                stages.callback(stage.close)
                names = (value.name for value in part.model.header.graph.input)
                calls.append(partial(stage.run, {n: values[n] for n in names if n in values}))
                values.update((name, stage.fetch(value)) for name, value in calls[-1]().items())
            times += map(statistics.median, time_in_turn(calls, _SECONDS_A_PART * len(calls)))
    return times


def _corrected(seconds: Sequence[float], layout: Layout, times: Sequence[float]) -> list[float]:
    corrected = list(seconds)
    for share, measured in zip(layout.shares, times, strict=True):
        predicted = sum(seconds[step] for step in share.steps)
        for step in share.steps:
            weight = seconds[step] / predicted if predicted else 1 / len(share.steps)
            corrected[step] = weight * measured
    return corrected
