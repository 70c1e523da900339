"""`bench_folder`: timing a pipeline beside the whole model."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from numbers import Real

from ..api.benchmark import Benchmark, benchmark
from ..api.generation import time_generation
from ..api.pipeline import Pipeline
from ..arguments import option, whole_number
from ..errors import InfeasibleError, InputError, RunError
from ..folder.manifest import FolderPath, source_of
from ..graph.flow import Flow
from ..limits import MAX_THREADS
from ..model.model import Model
from ..model.read import ModelSource, read_model
from ..model.write import encode_mapped
from ..ort.devices import Device, Devices, parse_device
from ..ort.feeds import Feeds, FeedSource
from ..ort.sessions import Libraries, Settings
from ..ort.stage import Stage
from ..probe.host_memory import check_free, loaded_size
from ..probe.workload import Workload
from ..progress import note, phase, showing_progress
from ..runtime.placement import (
    Threads,
    is_on_cpus,
    one_for_each_part,
    threads_for_each_part,
)
from ..verify.fixed_dims import as_it_was_split
from .opening import open_to_run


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
