"""Plan, measure, plan: balancing by time.

The profiler times nodes as written, but parts run fused. So each plan's real parts are timed, the
nodes of each are scaled to match, and the model is planned again. The best measured plan wins.
"""

import os
import statistics
from collections.abc import Sequence
from contextlib import closing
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
_EVEN_ENOUGH = 1.03
_SECONDS_A_PART = 0.4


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
    """Time one part after another, so that only one is in memory."""
    values, times = dict(feeds), []
    for index, part in enumerate(build_parts(layout.analysis, layout.shares)):
        source = InMemoryModel(*encode_mapped(part.model))
        names = [value.name for value in part.model.header.graph.input]
        inputs = {name: values[name] for name in names if name in values}
        with closing(Stage(source, f"part {index}", workload.device, settings)) as stage:
            values.update((name, stage.fetch(value)) for name, value in stage.run(inputs).items())
            (taken,) = time_in_turn([partial(stage.run, inputs)], _SECONDS_A_PART)
        times.append(statistics.quantiles(taken, n=4)[0])  # noise only ever adds time
    return times


def _corrected(seconds: Sequence[float], layout: Layout, times: Sequence[float]) -> list[float]:
    corrected = list(seconds)
    for share, measured in zip(layout.shares, times, strict=True):
        predicted = sum(seconds[step] for step in share.steps)
        for step in share.steps:
            weight = seconds[step] / predicted if predicted else 1 / len(share.steps)
            corrected[step] = weight * measured
    return corrected
