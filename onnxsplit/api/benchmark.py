"""Timing a pipeline."""

import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ..ort.feeds import Feeds
from ..runtime.chain import Chain
from ..runtime.passage import through
from ..runtime.scheduler import Scheduler
from ..runtime.timing import LEAST_RUNS, time_alternately
from .pipeline import Pipeline


@dataclass(frozen=True)
class Benchmark:
    """What `bench_folder` measured. The last four are None unless it was given `sequences`.

    Attributes:
        latency: The median seconds of one request through the pipeline.
        throughput: The requests a second, while they overlap in the stages.
        busy: The share of that time in which each stage works.
        model_latency: The whole model's median seconds, or None if it was not run.
        model_throughput: The whole model's requests a second, or None if it was not run.
        tokens_per_second: The tokens of all sequences together, prompts included.
        time_to_first_token: The median seconds from a prompt to its first token.
        median_between_tokens: The median seconds between two tokens of one sequence.
        p99_between_tokens: The 99th percentile of those.
    """

    latency: float
    throughput: float
    busy: tuple[float, ...]
    model_latency: float | None
    model_throughput: float | None
    tokens_per_second: float | None = None
    time_to_first_token: float | None = None
    median_between_tokens: float | None = None
    p99_between_tokens: float | None = None


def benchmark(
    pipe: Pipeline,
    feeds: Feeds,
    whole: Callable[[], object] | None,
    seconds: float,
    chunk: int | None,
) -> Benchmark:
    """Measure a pipeline's latency and throughput, and those of `whole`, which runs the model."""

    def chained() -> object:
        if chunk is None:
            return pipe.run(None, feeds)
        with pipe.sequence(chunk=chunk) as sequence:
            return sequence.run(None, feeds)

    times = time_alternately([chained, whole] if whole else [chained], seconds)
    throughput, busy = _overlapped(pipe._engine.chain, feeds, seconds)
    return Benchmark(
        statistics.median(times[0]),
        throughput,
        busy,
        statistics.median(times[1]) if whole else None,
        1 / statistics.mean(times[1]) if whole else None,
    )


def _overlapped(chain: Chain, feeds: Feeds, seconds: float) -> tuple[float, tuple[float, ...]]:
    """Return the requests a second of a full pipeline, and each stage's busy share of the time."""
    scheduler = Scheduler(len(chain.stages))
    window = scheduler.requests.room

    def submit() -> Future[list[Any]]:
        return scheduler.submit(through(chain, chain.request(None, feeds)), scheduler.requests)

    pending = deque(submit() for _ in range(window))

    def turn() -> float:
        pending.popleft().result()
        pending.append(submit())
        return time.perf_counter()

    try:
        began = now = max(turn() for _ in range(window))
        before, done = list(chain.busy), 0
        while done < LEAST_RUNS or now < began + seconds:
            now, done = turn(), done + 1
        worked = [after - start for after, start in zip(chain.busy, before, strict=True)]
    finally:
        scheduler.close(cancel=True)
    return done / (now - began), tuple(min(each / (now - began), 1.0) for each in worked)
