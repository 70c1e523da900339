"""`bench_folder`."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial

from ..arguments import option
from ..errors import InputError, RunError
from ..folder.manifest import FolderPath, open_folder, source_of
from ..graph.flow import Flow
from ..model.read import ModelSource, read_model
from ..model.write import encode_mapped
from ..ort.devices import parse_device
from ..ort.feeds import FeedSource
from ..ort.sessions import Libraries, Settings
from ..ort.stage import Stage
from ..probe.workload import Workload
from ..progress import note, phase
from ..runtime.placement import Devices, one_for_each_part, open_chain
from ..runtime.timing import Benchmark, benchmark


def bench_folder(
    folder: FolderPath,
    model: ModelSource | None = None,
    *,
    inputs: FeedSource | None = None,
    dims: Mapping[str, int] | None = None,
    devices: Devices | None = None,
    threads: int | None = None,
    custom_ops: Libraries | None = None,
    ray: str | None = None,
    seconds: float = 3.0,
) -> Benchmark:
    """Measure a pipeline's latency and throughput, for `seconds` each.

    The model, which defaults to the file that was split, runs in the same call on the first
    stage's device, with as many threads as one stage, if it fits there.
    """
    folder, manifest = open_folder(folder)
    workload = Workload.of(manifest.inputs, inputs, dims, None, custom_ops)
    model = source_of(folder, manifest) if model is None else model
    if model is None and workload.feeds is None:
        raise InputError(
            f"the model is not where it was. Pass {option('model')}, or {option('inputs')} to do "
            "without."
        )
    flow = None if model is None else Flow(read_model(model))
    chain = open_chain(folder, devices, threads, custom_ops, ray)
    with ExitStack() as stack, phase("benchmark"):
        stack.callback(chain.close)
        feeds, whole = workload.feeds or {}, None
        if flow:
            feeds, _ = workload.first_accepted(flow, lambda f: chain.run(chain.request(None, f)))
        if flow and ray is None:
            device = parse_device(one_for_each_part(manifest, devices)[0])
            settings = Settings(threads=threads, custom_ops=workload.custom_ops)
            try:
                stage = Stage(
                    flow.model.path or encode_mapped(flow.model), "the model", device, settings
                )
                whole = partial(stack.enter_context(closing(stage)).run, feeds)
            except RunError as error:
                note(str(error))
        return benchmark(chain, feeds, whole, seconds)
