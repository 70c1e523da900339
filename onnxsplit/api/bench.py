"""`bench_folder`."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ..arguments import option, whole_number
from ..errors import InputError, RunError
from ..folder.manifest import FolderPath, open_folder, source_of
from ..graph.flow import Flow
from ..limits import MAX_THREADS
from ..model.read import ModelSource, read_model
from ..model.write import encode_mapped
from ..ort.devices import parse_device
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries, Settings
from ..ort.stage import Stage
from ..probe.workload import Workload
from ..progress import note, phase
from ..runtime.generation import time_generation
from ..runtime.pipeline import Pipeline
from ..runtime.placement import Devices, Threads, one_for_each_part, threads_for_each_part
from ..runtime.timing import Benchmark, benchmark
from ..verify.fixed_dims import as_it_was_split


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
) -> Benchmark:
    """Measure a pipeline's latency and throughput, for `seconds` each.

    The model, which defaults to the file that was split, runs in the same call on the first
    stage's device, with as many threads as that stage, if it fits there. `micro_batch` and `chunk`
    divide the request whose latency is measured. With `sequences`, that many users of a decoder
    then generate at once, in a pipeline that has `max_batch`.
    """
    if sequences is not None:
        whole_number(option("sequences"), sequences, most=MAX_THREADS)
    elif max_batch is not None:
        raise InputError(f"{option('max_batch')} joins sequences. Pass {option('sequences')} too.")
    folder, manifest = open_folder(folder)
    workload = Workload.of(manifest.inputs, inputs, dims, None, custom_ops)
    model = source_of(folder, manifest) if model is None else model
    if model is None and workload.inputs is None:
        raise InputError(
            f"the model is not where it was. Pass {option('model')}, or {option('inputs')} to do "
            "without."
        )
    flow = None if model is None else Flow(read_model(model))
    pipe = Pipeline(
        folder,
        devices,
        threads,
        micro_batch=micro_batch,
        custom_ops=custom_ops,
        ray=ray,
        max_batch=max_batch,
    )
    with pipe, ExitStack() as stack, phase("benchmark"):
        roles = pipe._divisions.roles
        if sequences and not (roles.carried and roles.has_tokens):
            raise InputError(
                "only a model with caches or states, and an axis for its tokens, generates. "
                f"Leave out {option('sequences')}."
            )
        feeds, whole = workload.feeds(roles) or {}, None
        if flow:
            fixed, workload = as_it_was_split(flow, manifest, workload)
            feeds, _ = workload.first_accepted(fixed, roles, partial(pipe.run, None))
        if flow and ray is None:
            first = next(iter(manifest.placed_parts), 0)
            device = parse_device(one_for_each_part(manifest, devices)[first])
            settings = Settings(
                threads=threads_for_each_part(manifest, threads)[first],
                custom_ops=workload.custom_ops,
            )
            try:
                with ExitStack() as on_failure:
                    stage = Stage(
                        flow.model.path or encode_mapped(flow.model), "the model", device, settings
                    )
                    on_failure.callback(stage.close)
                    stage.run(feeds)
                    pipe.run(None, feeds)  # the two must fit side by side
                    stack.push(on_failure.pop_all())
                whole = partial(stage.run, feeds)
            except RunError as error:
                note(str(error))
        found = benchmark(pipe, feeds, whole, seconds, chunk)
        if sequences:
            generation = time_generation(pipe, dict(feeds), sequences, chunk, seconds)
            found = replace(found, **generation._asdict())
        return found
