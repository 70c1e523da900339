"""`bench_folder`: timing a pipeline beside the whole model, and users who generate tokens."""

import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..arguments import option, whole_number
from ..errors import MAX_THREADS, InfeasibleError, InputError, RunError
from ..folder.manifest import FolderPath, source_of
from ..inputs.made_up import MadeUpText
from ..model.files.model import Model
from ..model.files.read import ModelSource, read_model
from ..model.files.write import encode_mapped
from ..model.graph.flow import Flow
from ..ort.devices import Device, Devices, parse_device
from ..ort.feeds import Feeds, FeedSource
from ..ort.sessions import Libraries, Settings
from ..ort.stage import Stage
from ..ort.values import Values
from ..progress import note, phase, showing_progress
from ..run.chain import Chain
from ..run.jobs import through
from ..run.placement import Threads, is_on_cpus, one_for_each_part, threads_for_each_part
from ..run.scheduler import Scheduler
from ..split.probe.host_memory import check_free, loaded_size
from ..split.probe.workload import Workload
from ..verify.static_parts import as_it_was_split
from .opening import open_to_run
from .pipeline import Pipeline
from .timer import LEAST_RUNS, time_alternately

_NEW_TOKENS = 32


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


class Generation(NamedTuple):
    """The tokens a second of all users together, and the seconds that a user waits for a token."""

    tokens_per_second: float
    time_to_first_token: float
    median_between_tokens: float
    p99_between_tokens: float


def time_generation(
    pipe: Pipeline, example: Values, users: int, chunk: int | None, seconds: float
) -> Generation:
    """Time `users` concurrent users who generate tokens for about `seconds`.

    The prompts have from half of the example's tokens to all. A user who is done starts anew.
    """
    roles = pipe._proofs.roles
    text = MadeUpText(roles, example, 1 if roles.has_rows else None)
    longest = roles.tokens_in(example) or 1
    prompts = [longest - longest * user // (2 * users) for user in range(users)]
    steps = {length: _steps(text, length) for length in set(prompts)}
    presents = roles.presents
    names = [role.name for role in roles.outputs if role.name not in presents]
    stopped = threading.Event()

    def answer(feeds: Sequence[Values]) -> list[float]:
        """Run one sequence, and return the time of its start and of each token."""
        moments = [time.perf_counter()]
        with pipe.sequence(chunk=chunk) as sequence:
            for step in (step for step in feeds if not stopped.is_set()):
                sequence.run(names, step)
                moments.append(time.perf_counter())
        return moments

    def user(prompt: int) -> list[list[float]]:
        answers = [answer(steps[prompt])]
        while time.perf_counter() < began + seconds and not stopped.is_set():
            answers.append(answer(steps[prompt]))
        return answers

    answer(steps[longest][:2])  # a warm-up, so that no trial is timed
    with ThreadPoolExecutor(users) as pool:
        began = time.perf_counter()
        try:
            answers = [each for own in pool.map(user, prompts) for each in own]
        finally:
            stopped.set()
    gaps = [later - earlier for each in answers for earlier, later in pairwise(each[1:])] or [0.0]
    return Generation(
        sum(len(each) - 1 for each in answers) / (max(each[-1] for each in answers) - began),
        float(np.median([each[1] - each[0] for each in answers])),
        float(np.median(gaps)),
        float(np.percentile(gaps, 99)),
    )


def _steps(text: MadeUpText, prompt: int) -> list[Values]:
    """Return the feeds of each step: a prompt of `prompt` tokens, and then the new tokens."""
    each = text.roles.fixed_tokens or 1
    stops = [(text.roles.fixed_tokens or prompt) + each * k for k in range(_NEW_TOKENS)]
    first, *later = pairwise([0, *stops])
    tokens = (text.step(*span) for span in later if text.has_room(*span))
    return [text.step(*first) | text.empty_caches(), *tokens]


def bench_folder(
    folder: FolderPath,
    model: ModelSource | None = None,
    *,
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    devices: Devices | None = None,
    threads: Threads | None = None,
    custom_ops: Libraries | None = None,
    ray: str | None = None,
    seconds: float = 3.0,
    micro_batch: int | None = None,
    chunk: int | None = None,
    sequences: int | None = None,
    max_batch: int | None = None,
    progress: bool = False,
) -> Benchmark:
    """Measure the latency and the throughput of a pipeline, beside those of the whole model.

    The model runs on the first stage's device, with as many threads as that stage, if it fits
    there.

    Args:
        folder: The parts folder.
        model: The whole model. The default is the file that was split.
        inputs: The feeds to time, as for `plan_split`. By default they are made up.
        dims: Instead of `inputs`, sizes for named dimensions.
        devices: Where the parts run, as for `Pipeline`.
        threads: The threads of all stages, or of each.
        custom_ops: The paths of libraries of custom operators.
        ray: The address of a Ray cluster to run on. The whole model is then not timed.
        seconds: How long each measurement takes.
        micro_batch: Divide the batch whose latency is measured into this many rows at a time.
        chunk: Divide the prompt whose latency is measured into this many tokens at a time.
        sequences: Also have this many users of a decoder generate at once.
        max_batch: Join those users' steps into batches of at most this many rows.
        progress: Show each phase on stderr.

    Returns:
        The measurements.

    Raises:
        InputError: The folder cannot be read, or there is neither a model nor `inputs`.
        InfeasibleError: The parts, or a sample, do not fit in the free memory.
        DeviceError: A device is not there.
        RunError: A part cannot be loaded or run.
    """
    with showing_progress(progress):
        if sequences is not None:
            whole_number(option("sequences"), sequences, most=MAX_THREADS)
        elif max_batch is not None:
            raise InputError(
                f"{option('max_batch')} batches sequences. Pass {option('sequences')} too."
            )
        if not (isinstance(seconds, Real) and 0 <= seconds < math.inf):
            raise InputError(f"{option('seconds')} is a number from 0 on, not {seconds!r}.")
        folder, manifest = parts = open_to_run(folder)
        workload = Workload.of(manifest.inputs, inputs, dims, None, custom_ops)
        model = source_of(folder, manifest) if model is None else model
        if model is None and workload.inputs is None:
            raise InputError(
                f"the model is not where it was. Pass {option('model')}, or {option('inputs')} to "
                "do without."
            )
        flow = None if model is None else Flow(read_model(model))
        if flow and ray is None and is_on_cpus(manifest, devices) and not manifest.parts[0].lean:
            check_free(loaded_size(flow.model), "a pipeline of all parts")
        pipe = Pipeline(
            parts,
            devices,
            threads,
            micro_batch=micro_batch,
            custom_ops=custom_ops,
            ray=ray,
            max_batch=max_batch,
        )
        with pipe, ExitStack() as stack, phase("benchmark"):
            roles = pipe._proofs.roles
            if sequences and not (roles.carried and roles.has_tokens):
                raise InputError(
                    "only a model with caches or states, and an axis for its tokens, generates. "
                    f"Leave out {option('sequences')}."
                )
            feeds, whole = workload.feeds(roles) or {}, None
            if flow:
                fixed, workload = as_it_was_split(flow, manifest, workload)
                is_here = ray is None and is_on_cpus(manifest, devices)
                sampler = workload.sampler(fixed, roles, (len(manifest.parts) + 1) * is_here)
                feeds, _ = sampler.first_accepted(partial(pipe.run, None))
            if flow and ray is None:
                first = next(iter(manifest.placed_parts), 0)
                device = parse_device(one_for_each_part(manifest, devices)[first])
                count = threads_for_each_part(manifest, threads)[first]
                settings = Settings(
                    cuda_kernels=manifest.cuda_kernels,
                    threads=count,
                    custom_ops=workload.custom_ops,
                )
                if stage := _open_beside(pipe, flow.model, device, settings, feeds):
                    whole = partial(stack.enter_context(closing(stage)).run, feeds)
            found = benchmark(pipe, feeds, whole, seconds, chunk)
            if sequences:
                generation = time_generation(pipe, dict(feeds), sequences, chunk, seconds)
                found = replace(found, **generation._asdict())
            return found


def _open_beside(
    pipe: Pipeline, model: Model, device: Device, settings: Settings, feeds: Feeds
) -> Stage | None:
    """Open the whole model, or return None if it and the pipeline do not run side by side."""
    try:
        if device.is_cpu:
            check_free(loaded_size(model), "the model")
        with ExitStack() as on_failure:
            stage = Stage(model.path or encode_mapped(model), "the model", device, settings)
            on_failure.callback(stage.close)
            stage.run(feeds)
            pipe.run(None, feeds)
            on_failure.pop_all()
    except (RunError, InfeasibleError) as error:
        note(f"the whole model is not timed: {error}")
        return None
    return stage
